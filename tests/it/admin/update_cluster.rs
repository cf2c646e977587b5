//! `/update_weights_from_disk` on a gateway, with workers that fail and come back.

use std::cell::{Cell, RefCell};

use baton_proto::v1::MemberState;
use baton_tests::crowd::Crowd;
use baton_tests::groups::{Device, Group};
use baton_tests::handoff::{Counts, Pools};
use baton_tests::models::{fixture, tiny};
use baton_tests::{Cluster, Server, eventually, merged};
use futures::future::join_all;
use serde_json::{Value, json};

use super::*;

const CLIENTS: u64 = 4;
const OUTDATED: &str = "baton_outdated_workers";

/// Clients that ask without a break, and whose every request has to succeed.
#[derive(Default)]
struct Load {
    /// Each with its client.
    answers: RefCell<Vec<(u64, [Value; 2])>>,
    is_over: Cell<bool>,
}

impl Load {
    /// One client asks for several answers at once.
    fn request(client: u64) -> Value {
        merged(request(client, 12), json!({"n": if client == 0 { 3 } else { 1 }}))
    }

    async fn during(&self, gateways: &[&Server], events: impl Future<Output = ()>) {
        let client = async |client: u64| {
            while !self.is_over.get() {
                let gateway = gateways[client as usize % gateways.len()];
                let answer = answer(gateway, &Self::request(client)).await;
                self.answers.borrow_mut().push((client, answer));
            }
        };
        let events = async {
            events.await;
            self.is_over.set(true);
        };
        tokio::join!(join_all((0..CLIENTS).map(client)), events);
    }

    /// Waits until the latest answer of each client has the fingerprint in `report`.
    async fn follows(&self, report: &Value) {
        let follows = |client| {
            let answers = self.answers.borrow();
            let latest = answers.iter().rfind(|(its, _)| *its == client);
            latest.is_some_and(|(_, [_, fingerprint])| *fingerprint == report["fingerprint"])
        };
        eventually("all have new weights", async || (0..CLIENTS).all(follows).then_some(())).await;
    }

    /// Each answer is that of a fresh start on one of `versions`, and no client ever goes back.
    async fn check(&self, versions: &[&Path]) {
        let servers = join_all(versions.iter().map(|it| Server::serve(it, "--threads 1"))).await;
        for client in 0..CLIENTS {
            let request = Self::request(client);
            let wants = join_all(servers.iter().map(|server| answer(server, &request))).await;
            let answers = self.answers.borrow();
            let own = answers.iter().filter(|(its, _)| *its == client);
            let version = |(_, got): &(u64, _)| wants.iter().position(|want| want == got).unwrap();
            assert!(own.map(version).is_sorted());
        }
    }
}

#[tokio::test]
async fn under_load_and_through_a_kill_each_answer_is_a_fresh_starts() {
    let (cluster, steps) = (Cluster::start().await, [1, 2, 3].map(|it| checkpoint(tiny(), it)));
    let (worker, gateway) = (|| cluster.worker(tiny(), SECRETS), || cluster.gateway(2, SECRETS));
    let (first, _second, one, other) = tokio::join!(worker(), worker(), gateway(), gateway());
    let load = Load::default();
    let events = async {
        for (gateway, folder) in [(&one, &steps[0]), (&other, &steps[1])] {
            let report = update(gateway, folder).await;
            assert_eq!(report["workers"].as_array().unwrap().len(), 2);
            load.follows(&report).await;
        }
        first.process.signal("KILL");
        let (_, report) = try_update(&one, &steps[2]).await;
        let mut workers = report["workers"].as_array().unwrap().iter();
        assert!(workers.all(|it| it["success"] == (it["worker"] != first.name())), "{report}");
        load.follows(&report).await;
    };
    load.during(&[&one, &other], events).await;
    load.check(&[&tiny(), steps[0].path(), steps[1].path(), steps[2].path()]).await;
}

#[tokio::test]
async fn an_answer_whose_worker_dies_during_an_update_ends_on_the_old_weights() {
    let (cluster, new, long) = (Cluster::start().await, checkpoint(tiny(), 1), request(1, LONG));
    let worker = || cluster.worker(tiny(), SECRETS);
    let (first, gateway, old) =
        tokio::join!(worker(), cluster.gateway(1, SECRETS), fresh_answer(tiny(), &long));
    let (crowd, running) = (Crowd::on(&gateway, None).await, Crowd::SIZE + 1);
    let events = async {
        first.wait_for_metric("baton_requests_running", running.into()).await;
        let second = worker().await;
        gateway.wait_for_workers(2).await;
        let kill = async {
            first.wait_for_metric(PAUSED, 1.0).await;
            second.wait_for_metric(PAUSED, 1.0).await;
            first.process.signal("KILL");
            gateway.wait_for_metric("baton_failovers_total", running.into()).await;
            drop(crowd);
        };
        let ((status, report), ()) = tokio::join!(try_update(&gateway, &new), kill);
        assert_eq!(status, 503, "{report}");
        second
    };
    let (got, _second) = tokio::join!(answer(&gateway, &long), events);
    assert!(got == old);
    assert_eq!(answer(&gateway, &request(1, 9)).await, fresh_answer(&new, &request(1, 9)).await);
}

#[tokio::test]
async fn a_worker_that_restarts_with_the_old_weights_serves_nothing_until_it_is_updated() {
    let (cluster, new, request) = (Cluster::start().await, checkpoint(tiny(), 1), request(1, 9));
    let worker = || cluster.worker(tiny(), SECRETS);
    let (mut updated, gateway, want) =
        tokio::join!(worker(), cluster.gateway(1, SECRETS), fresh_answer(&new, &request));
    update(&gateway, &new).await;

    let mut late = worker().await;
    gateway.wait_for_metric(OUTDATED, 1.0).await;
    let workers = gateway.grpc.describe_cluster().await.workers;
    assert!(
        workers.iter().all(|it| (it.state() == MemberState::Outdated) == (it.name == late.name()))
    );
    let answers = join_all((0..8).map(|_| answer(&gateway, &request))).await;
    assert!(answers.iter().all(|got| *got == want));

    updated.process.signal("TERM");
    updated.process.wait().await;
    gateway.wait_for_workers(1).await;
    check_unavailable(&gateway, &request, "latest update").await;
    // The late worker is all that is left of the cluster, and it tells the next gateway.
    late.process.wait_for_line("has missed an update").await;
    drop(gateway);
    let gateway = cluster.gateway(1, SECRETS).await;
    check_unavailable(&gateway, &request, "latest update").await;
    assert!(gateway.is_ready().await, "an admin must be able to reach it");

    update(&gateway, &new).await;
    assert_eq!(answer(&gateway, &request).await, want);
    assert_eq!(gateway.http.metric(OUTDATED).await, 0.0);
}

#[tokio::test]
async fn a_deployment_of_other_weights_takes_over_when_the_updated_workers_have_gone() {
    let (cluster, request) = (Cluster::start().await, request(1, 9));
    let ([new, deployed], flags) =
        ([1, 2].map(|it| checkpoint(tiny(), it)), format!("{SECRETS} --served-model-name tiny"));
    let (updated, gateway) =
        tokio::join!(cluster.worker(tiny(), &flags), cluster.gateway(1, SECRETS));
    let report = update(&gateway, &new).await;
    let (_successor, want) =
        tokio::join!(cluster.worker(&deployed, &flags), fresh_answer(&deployed, &request));
    gateway.wait_for_workers(2).await;
    assert_eq!(answer(&gateway, &request).await[1], report["fingerprint"]);
    drop(updated);
    gateway.wait_for_workers(1).await;
    assert_eq!(answer(&gateway, &request).await, want);
}

#[tokio::test]
async fn if_one_worker_refuses_none_changes() {
    let (cluster, new) = (Cluster::start().await, checkpoint(tiny(), 1));
    let flags = format!("{SECRETS} --served-model-name tiny");
    let (fits, unfit, gateway) = tokio::join!(
        cluster.worker(tiny(), &flags),
        cluster.worker(fixture("qwen3"), &flags),
        cluster.gateway(2, SECRETS)
    );
    let (status, report) = try_update(&gateway, &new).await;
    assert_eq!(status, 400, "{report}");
    assert_contains(report["message"].as_str().unwrap(), &unfit.name());
    assert!(report["workers"].as_array().unwrap().iter().all(|it| it["success"] == false));
    assert_eq!(fits.http.metric("baton_weight_updates_total").await, 0.0);
    drop(unfit);
    gateway.wait_for_workers(1).await;
    assert_eq!(answer(&gateway, &request(1, 9)).await, fresh_answer(tiny(), &request(1, 9)).await);
}

#[tokio::test]
async fn prefill_and_generation_workers_change_together_under_load() {
    let (pools, new) = (Pools::new(Device::Cpu, tiny(), "").await, checkpoint(tiny(), 1));
    let flags = format!("{SECRETS} --remote-prefill-min-tokens 1");
    let (_prefill, generation, gateway) = tokio::join!(
        pools.worker("prefill", SECRETS),
        pools.worker("generation", SECRETS),
        pools.cluster.gateway(0, &flags)
    );
    let hands_off = async |seed| {
        let (seed, before) = (Cell::new(seed), Counts::of(&generation).await.ok);
        eventually("a prompt is handed off", async || {
            try_post(&gateway, COMPLETIONS, request(seed.replace(seed.get() + 1), 2)).await;
            (Counts::of(&generation).await.ok > before).then_some(())
        })
        .await;
    };
    hands_off(CLIENTS).await;
    let load = Load::default();
    let events = async {
        let report = update(&gateway, &new).await;
        assert_eq!(report["workers"].as_array().unwrap().len(), 2);
        load.follows(&report).await;
    };
    load.during(&[&gateway], events).await;
    load.check(&[&tiny(), new.path()]).await;

    hands_off(CLIENTS).await;
    let (before, request) = (Counts::of(&generation).await.ok, request(199, 9));
    assert_eq!(answer(&gateway, &request).await, fresh_answer(&new, &request).await);
    assert_eq!(Counts::of(&generation).await.ok, before + 1);
}

#[tokio::test]
async fn a_group_changes_under_load_and_restarts_as_a_whole_after_losing_a_rank() {
    let (model, group) = (fixture("mixtral"), Group::new(Device::Cpu, "mixtral", 2, SECRETS).await);
    let (new, mut ranks) = (checkpoint(&model, 1), group.form().await);
    let (gateway, load) = (group.cluster.gateway(2, SECRETS).await, Load::default());
    load.during(&[&gateway], async { load.follows(&update(&gateway, &new).await).await }).await;
    load.check(&[&model, new.path()]).await;

    ranks[1].process.signal("KILL");
    ranks[1] = group.rank(1, "").await;
    assert!(!ranks[0].process.wait().await.success());
    assert_contains(&ranks[0].process.log(), "restart it too");
    ranks[0] = group.rank(0, "").await;
    gateway.wait_for_metric(OUTDATED, 2.0).await;
    eventually("the update reaches only the living", async || {
        (try_update(&gateway, &new).await.0 == 200).then_some(())
    })
    .await;
    assert_eq!(answer(&gateway, &request(1, 9)).await, fresh_answer(&new, &request(1, 9)).await);
}
