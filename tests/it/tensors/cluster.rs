//! `baton worker --model-repository`, behind gateways and a real etcd.

use std::process::Command;

use baton_tests::models::tiny;
use baton_tests::{Cluster, Process, Server, assert_contains, baton, eventually, run_client};
use futures::future::join_all;
use serde_json::{Value, json};

use super::Step::{End, Middle, Start};
use super::{add, affine, answer, assert_refused, repository_flags};

const SEQUENCES: &str = r#"baton_repository_sequences{model_name="accumulator"}"#;

async fn start(mut command: Command) -> Server {
    Server::ready(Process::spawn(&mut command)).await
}

#[tokio::test]
async fn a_lost_worker_takes_only_its_own_sequences_with_it() {
    let (cluster, flags) = (Cluster::start().await, repository_flags());
    let (doomed, survivor, one, other) = tokio::join!(
        start(cluster.command("worker", &flags)),
        cluster.worker(tiny(), &flags),
        cluster.gateway(1, ""),
        cluster.gateway(1, ""),
    );
    for gateway in [&one, &other] {
        gateway.wait_for_metric(r#"baton_model_workers{model_name="affine"}"#, 2.0).await;
    }
    let table = run_client(&mut baton(["status", "--url", &one.name()])).await;
    assert_contains(&table, "2 of 2 workers ready");
    assert_contains(&table, "repository  ready  accumulator,");
    one.http.complete(&json!({"prompt": "a", "max_tokens": 1})).await;

    // Each sequence goes through both gateways, and they start until each worker has two.
    let (mut on_doomed, mut on_survivor) = (Vec::new(), Vec::new());
    for id in 1..=14 {
        assert_eq!(answer(add(&one, id, Start, id.into())).await, Ok(id.into()));
        assert_eq!(answer(add(&other, id, Middle, 100.0)).await, Ok((id + 100).into()));
        let is_doomed = doomed.http.metric(SEQUENCES).await > on_doomed.len() as f64;
        if is_doomed { &mut on_doomed } else { &mut on_survivor }.push(id);
        if on_doomed.len().min(on_survivor.len()) == 2 {
            break;
        }
    }
    assert_eq!(survivor.http.metric(SEQUENCES).await, on_survivor.len() as f64);
    let statistics = one.http.get("/v2/models/accumulator/stats").send().await.unwrap();
    let rows = &statistics.json::<Value>().await.unwrap()["model_stats"][0]["inference_count"];
    assert_eq!(*rows, 2 * (on_doomed.len() + on_survivor.len()), "the sum over both workers");

    // The frozen worker gets some of these, and never answers.
    doomed.process.signal("STOP");
    let answers = join_all((0..32).map(|x| answer(affine(&one, x.into())))).await;
    assert_eq!(answers, Vec::from_iter((0..32).map(|x| Ok(x.into()))));
    assert!(one.http.metric(r#"baton_failovers_total{model_name="affine"}"#).await > 0.0);
    drop(doomed);

    for id in on_doomed {
        assert_refused(answer(add(&other, id, Middle, 1.0)).await, 409, "lost with its worker");
        assert_refused(answer(add(&one, id, Middle, 1.0)).await, 400, "START flag");
        assert_eq!(answer(add(&one, id, Start, 1.0)).await, Ok(1.0));
        assert_eq!(answer(add(&other, id, End, 1.0)).await, Ok(2.0));
    }
    for id in on_survivor {
        assert_eq!(answer(add(&one, id, End, 100.0)).await, Ok((id + 200).into()));
    }
    survivor.wait_for_metric(SEQUENCES, 0.0).await;
}

#[tokio::test]
async fn a_stopping_worker_finishes_its_sequences_and_a_new_one_takes_what_has_waited() {
    let cluster = Cluster::start().await;
    let worker = || start(cluster.command("worker", &repository_flags()));
    let (mut old, gateway) =
        tokio::join!(worker(), start(cluster.command("gateway", "--scale-from-zero-timeout 5m")));
    assert_eq!(answer(add(&gateway, 1, Start, 1.0)).await, Ok(1.0));

    old.process.signal("TERM");
    gateway.wait_for_metric(r#"baton_model_workers{model_name="affine"}"#, 0.0).await;
    assert_eq!(answer(add(&gateway, 1, Middle, 2.0)).await, Ok(3.0));
    assert_eq!(answer(add(&gateway, 1, End, 4.0)).await, Ok(7.0));
    assert!(old.process.wait().await.success());

    let replace = async {
        gateway.wait_for_metric("baton_requests_awaiting_worker", 2.0).await;
        worker().await
    };
    let (stateless, first, _new) =
        tokio::join!(answer(affine(&gateway, 5.0)), answer(add(&gateway, 1, Start, 6.0)), replace);
    assert_eq!((stateless, first), (Ok(5.0), Ok(6.0)));
    assert_eq!(answer(add(&gateway, 1, End, 1.0)).await, Ok(7.0));
}

#[tokio::test]
async fn without_etcd_sequences_pause_and_other_requests_go_on() {
    let mut cluster = Cluster::start().await;
    let (_worker, gateway) = tokio::join!(
        start(cluster.command("worker", &repository_flags())),
        start(cluster.command("gateway", ""))
    );
    assert_eq!(answer(add(&gateway, 1, Start, 1.0)).await, Ok(1.0));

    cluster.etcd.stop();
    assert_eq!(answer(affine(&gateway, 5.0)).await, Ok(5.0));
    assert_refused(answer(add(&gateway, 1, Middle, 10.0)).await, 503, "the sequence's worker");
    cluster.etcd.restart().await;
    let sum =
        eventually("it goes on", async || answer(add(&gateway, 1, End, 2.0)).await.ok()).await;
    assert_eq!(sum, 3.0, "the refused request has not run");
}
