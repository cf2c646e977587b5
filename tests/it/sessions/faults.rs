//! Races, crashes, pauses and losses leave a turn wholly in or wholly out.

use std::time::{Duration, Instant};

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{self, GenerateRequest};
use baton_tests::models::{smol, tiny};
use baton_tests::{Cluster, Flow, Proxy, Server, assert_contains, eventually};
use futures::future::join_all;
use tonic::Code;

use super::{Running, SESSION, get, named, open, reset, settled_turns, turn};

/// Lasts for minutes.
const ENDLESS: u32 = 8000;

/// A worker with the real checkpoint, and two gateways with these flags and an open session.
async fn start(cluster: &Cluster, flags: [&str; 2]) -> (Server, Server, Server) {
    let [a, b] = flags.map(|flags| cluster.gateway(1, flags));
    let servers = tokio::join!(cluster.worker(smol(), ""), a, b);
    open(&servers.1, SESSION).await;
    servers
}

#[tokio::test]
async fn one_of_two_racing_turns_runs_until_a_reset_elsewhere_cancels_it() {
    let cluster = Cluster::start().await;
    let (_worker, a, b) = start(&cluster, ["", ""]).await;
    let race = |gateway| Running::start(gateway, named("racer", ENDLESS));
    let (running, refusal, loser) = match tokio::join!(race(&a), race(&b)) {
        (Ok(running), Err(refusal)) => (running, refusal, &b),
        (Err(refusal), Ok(running)) => (running, refusal, &a),
        (a, b) => panic!("not exactly one ran: {:?}, {:?}", a.err(), b.err()),
    };
    assert_eq!(refusal.code(), Code::Aborted);

    reset(loser).await;
    loser.grpc.generate(named("next", 2)).await.unwrap();
    assert_eq!(running.finish().await.unwrap_err().code(), Code::Cancelled);
    assert_eq!(settled_turns(&a).await, ["next"]);
    a.wait_until_idle().await;
}

#[tokio::test]
async fn a_gateway_that_is_frozen_past_its_lease_or_killed_adds_nothing() {
    let cluster = Cluster::start().await;
    let (_worker, a, b) = start(&cluster, ["", ""]).await;
    let first = a.grpc.generate(named("first", 2)).await.unwrap();

    let frozen = Running::start(&a, named("frozen", 60)).await.unwrap();
    a.process.signal("STOP");
    assert_eq!(settled_turns(&b).await, ["first"]);
    b.grpc.generate(named("meanwhile", 2)).await.unwrap();
    a.process.signal("CONT");
    assert_eq!(frozen.finish().await.unwrap_err().code(), Code::Aborted);
    assert_eq!(settled_turns(&a).await, ["first", "meanwhile"]);

    let retry = async || Running::start(&a, named("killed", ENDLESS)).await.ok();
    let killed = eventually("the thawed gateway has its worker back", retry).await;
    a.process.signal("KILL");
    let since = Instant::now();
    assert_eq!(settled_turns(&b).await, ["first", "meanwhile"]);
    assert!(since.elapsed() < Duration::from_secs(15), "{:?}", since.elapsed());

    // The client takes the broken turn up elsewhere, and a turn that was in stays in.
    let had = killed.answer.token_ids;
    let again = named("killed", had.len() as u32 + 2);
    let resumed = GenerateRequest { resume_token_ids: had.clone(), ..again.clone() };
    let rest = b.grpc.generate(resumed).await.unwrap();
    assert_eq!(b.grpc.generate(again).await.unwrap().token_ids, [had, rest.token_ids].concat());
    assert_eq!(b.grpc.generate(named("first", 2)).await.unwrap(), first);
    assert_eq!(settled_turns(&b).await, ["first", "meanwhile", "killed"]);
}

#[tokio::test]
async fn a_turn_whose_commit_reply_is_lost_succeeds_once() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::to(cluster.etcd.address()).await;
    let (_worker, a, b) = start(&cluster, [&format!("--session-store {}", proxy.url()), ""]).await;

    // The turn's id reaches etcd in its commit alone.
    proxy.stall_replies_after("unlucky");
    let lose_reply = async {
        let committed = async || get(&b, SESSION).await.ok().filter(|it| it.turn_count == 1);
        eventually("the commit has landed", committed).await;
        proxy.set(Flow::Cut);
        assert_eq!(get(&a, SESSION).await.unwrap_err().code(), Code::Unavailable);
        proxy.set(Flow::Open);
    };
    let (answer, ()) = tokio::join!(a.grpc.generate(named("unlucky", 2)), lose_reply);
    assert_eq!(answer.unwrap(), b.grpc.generate(named("unlucky", 2)).await.unwrap());
    assert_eq!(settled_turns(&a).await, ["unlucky"]);
}

#[tokio::test]
async fn a_spent_budget_refuses_turns_while_workers_still_register() {
    let cluster = Cluster::start().await;
    let (_worker, a, b) = start(&cluster, ["--session-budget 2KiB"; 2]).await;
    let mut taken = 0;
    for gateway in [&a, &b] {
        let refusal = loop {
            match gateway.grpc.generate(named("", 1)).await {
                Ok(_) => taken += 1,
                Err(refusal) => break refusal,
            }
        };
        assert_eq!(refusal.code(), Code::ResourceExhausted);
        assert_contains(refusal.message(), "--session-budget");
    }
    let session = get(&b, SESSION).await.unwrap();
    assert!(taken > 0 && session.turn_count == taken && session.stored_bytes <= 2048);

    let _newcomer = cluster.worker(tiny(), "").await;
    a.wait_for_workers(2).await;
    let stateless = GenerateRequest { session_id: String::new(), ..named("", 1) };
    let model = smol().to_str().unwrap().to_owned();
    a.grpc.generate(GenerateRequest { model: model.clone(), ..stateless }).await.unwrap();
    reset(&a).await;
    b.grpc.generate(GenerateRequest { model, ..named("", 1) }).await.unwrap();
}

#[tokio::test]
async fn a_turn_whose_worker_is_killed_is_answered_and_stored_whole() {
    let cluster = Cluster::start().await;
    let worker = || cluster.worker(smol(), "");
    let (one, other, gateway) = tokio::join!(worker(), worker(), cluster.gateway(2, ""));
    open(&gateway, SESSION).await;
    let running = Running::start(&gateway, named("", 40)).await.unwrap();
    let is_serving = one.grpc.describe_worker().await.load.unwrap().requests_running > 0;
    if is_serving { &one } else { &other }.process.signal("KILL");

    let stateless = GenerateRequest { session_id: String::new(), ..named("", 40) };
    let (got, want) = tokio::try_join!(running.finish(), gateway.grpc.generate(stateless)).unwrap();
    assert_eq!((&got.token_ids, &got.text), (&want.token_ids, &want.text));
    assert_eq!(get(&gateway, SESSION).await.unwrap().turns[0].answer, Some(got));
    assert!(gateway.http.metric("baton_failovers_total").await >= 1.0);
}

#[tokio::test]
async fn forks_of_a_thousand_turns_that_race_a_reset_are_whole_or_empty() {
    let cluster = Cluster::start().await;
    let (_worker, a, b) = start(&cluster, ["", ""]).await;
    let fork = async |turn_count| {
        let request =
            v1::ForkSessionRequest { session_id: SESSION.into(), turn_count, ..Default::default() };
        a.grpc.sessions().fork_session(request).await.unwrap().into_inner().session_id
    };
    let tokens = |ids| Input::Tokens(v1::Tokens { ids });
    // Each answer is resumed at its end, which spares the model a thousand steps.
    for id in (100..2100).step_by(2) {
        let request =
            GenerateRequest { resume_token_ids: vec![id + 1], ..turn(tokens(vec![id]), 1) };
        a.grpc.generate(request).await.unwrap();
    }
    let turns = get(&a, SESSION).await.unwrap().turns;
    assert_eq!(turns.len(), 1000);

    let (calm, early) = (fork(None).await, fork(Some(5)).await);
    let (copies, ()) = tokio::join!(join_all((0..8).map(|_| fork(None))), reset(&b));
    for copy in copies {
        let copied = get(&b, &copy).await.unwrap().turns;
        assert!(copied.is_empty() || copied == turns, "{} turns", copied.len());
    }
    assert!(get(&b, &calm).await.unwrap().turns == turns);
    assert_eq!(settled_turns(&a).await, [""; 0]);

    let ask = async |session_id, ids| {
        let request = GenerateRequest { session_id, ..turn(tokens(ids), 4) };
        b.grpc.generate(request).await.unwrap().token_ids
    };
    assert_eq!(ask(early, vec![110]).await, ask(String::new(), (100..=110).collect()).await);
}
