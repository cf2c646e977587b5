//! Faults that come while a worker is generating. The pauses are printed, not judged.

use std::time::{Duration, Instant};

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, GenerateResponse, Tokens};
use baton_router::{SILENCE_MAX, WATCHDOG_TICK};
use baton_tests::grpc::greedy;
use baton_tests::models::{Variant, smol};
use baton_tests::{Cluster, Flow, Port, Proxy, Server, eventually};
use futures::TryStreamExt;
use futures::future::join_all;
use tonic::Code;

use super::{Reader, SMALL_POOL, content, failovers, requests, story};

/// Seconds of output, so that a fault comes well before the end.
const LONG: u32 = 96;

async fn undisturbed(gateway: &Server, request: GenerateRequest) -> GenerateResponse {
    content(gateway.grpc.generate(request).await.unwrap())
}

/// Reads through the gateway's next failover, and returns the longest pause.
async fn read_past_failover(gateway: &Server, reader: &mut Reader, earlier: u32) -> Duration {
    let mut pause = Duration::ZERO;
    while failovers(gateway).await == earlier {
        pause = pause.max(reader.read(1).await);
    }
    pause.max(reader.read(2).await)
}

#[tokio::test]
async fn one_stream_outlives_a_terminated_a_killed_and_a_frozen_worker() {
    let cluster = Cluster::start().await;
    let mut workers = join_all([(); 4].map(|()| cluster.worker(smol(), SMALL_POOL))).await;
    let gateway = cluster.gateway(4, "").await;
    let want = undisturbed(&gateway, story(LONG)).await;

    let mut reader = Reader::open(&gateway, story(LONG)).await;
    println!("longest pause undisturbed: {:?}", reader.read(4).await);
    let mut terminated = None;
    for (earlier, signal) in (0..).zip(["TERM", "KILL", "STOP"]) {
        let name = requests(&gateway).await.remove(0).worker;
        let serving = workers.iter().position(|worker| worker.name() == name).unwrap();
        workers[serving].process.signal(signal);
        let tokens = reader.answer.token_ids.len();
        let pause = read_past_failover(&gateway, &mut reader, earlier).await;
        println!("pause for SIG{signal} after {tokens} tokens: {pause:?}");
        terminated.get_or_insert(serving);
    }
    assert_eq!(reader.finish().await, want);
    assert_eq!(failovers(&gateway).await, 3);
    assert!(workers[terminated.unwrap()].process.wait().await.success());
}

#[tokio::test]
async fn a_worker_that_is_cut_off_is_left_and_later_taken_back() {
    let cluster = Cluster::start().await;
    let behind_proxy = async |port: Port| {
        let proxy = Proxy::to(port.address()).await;
        let (port, host) = (port.address().port(), proxy.address);
        let flags = format!("{SMALL_POOL} --grpc-port {port} --advertise-host {host}");
        (cluster.worker(smol(), &flags).await, proxy)
    };
    let workers = join_all([Port::reserve(), Port::reserve()].map(behind_proxy)).await;
    let gateway = cluster.gateway(2, "").await;
    let want = undisturbed(&gateway, story(LONG)).await;

    let mut reader = Reader::open(&gateway, story(LONG)).await;
    let name = requests(&gateway).await.remove(0).worker;
    let (worker, proxy) = workers.iter().find(|(_, p)| p.address.to_string() == name).unwrap();
    proxy.set(Flow::Stalled);
    println!("pause for a partition: {:?}", read_past_failover(&gateway, &mut reader, 0).await);
    gateway.wait_for_workers(1).await;
    // What the worker has sent meanwhile now arrives.
    proxy.set(Flow::Open);
    assert_eq!(reader.finish().await, want);
    gateway.wait_for_workers(2).await;
    worker.wait_until_idle().await;
}

#[tokio::test]
async fn neither_a_long_prefill_nor_the_gateways_own_pause_is_taken_for_a_freeze() {
    let beyond_the_limit = SILENCE_MAX + 3 * WATCHDOG_TICK;
    let cluster = Cluster::start().await;
    let flags = format!("{SMALL_POOL} --max-num-batched-tokens 8192");
    let worker = cluster.worker(smol(), &flags).await;
    let gateway = cluster.gateway(1, "").await;

    let mut lengths = [1000, 2000, 4000, 8000].into_iter();
    loop {
        let len = lengths.next().expect("some prompt takes that long");
        let input = Some(Input::Tokens(Tokens { ids: vec![len; len as usize] }));
        let (steps, began) = (worker.grpc.describe_worker().await.steps, Instant::now());
        gateway.grpc.generate(GenerateRequest { input, ..greedy("", 1) }).await.unwrap();
        assert_eq!(worker.grpc.describe_worker().await.steps, steps + 1);
        if began.elapsed() > beyond_the_limit {
            println!("one step of {len} tokens took {:?}", began.elapsed());
            break;
        }
    }
    let reader = Reader::open(&gateway, story(32)).await;
    gateway.process.signal("STOP");
    tokio::time::sleep(beyond_the_limit).await;
    gateway.process.signal("CONT");
    assert_eq!(reader.finish().await, undisturbed(&gateway, story(32)).await);
    assert_eq!(failovers(&gateway).await, 0);
    assert!(!gateway.process.log().contains("silent"));
}

#[tokio::test]
async fn a_client_continues_through_another_gateway_and_its_deadline_reaches_the_worker() {
    let cluster = Cluster::start().await;
    let worker = cluster.worker(smol(), SMALL_POOL).await;
    let (doomed, other) = tokio::join!(cluster.gateway(1, ""), cluster.gateway(1, ""));

    let mut unseeded = story(4000);
    unseeded.sampling.as_mut().unwrap().seed = None;
    let mut reader = Reader::open(&doomed, unseeded).await;
    reader.read(6).await;
    doomed.process.signal("KILL");
    worker.wait_until_idle().await;

    let mut answer = reader.answer;
    let mut whole = story(answer.token_ids.len() as u32 + 12);
    whole.sampling.as_mut().unwrap().seed = answer.seed;
    let rest = GenerateRequest {
        resume_token_ids: answer.token_ids.clone(),
        fingerprint: answer.fingerprint.clone(),
        ..whole.clone()
    };
    baton_tests::grpc::append(&mut answer, other.grpc.generate(rest).await.unwrap());
    assert_eq!(content(answer), undisturbed(&other, whole).await);

    // This client applies a timeout only to the start of a call, so the error is the worker's.
    let mut hurried = tonic::Request::new(story(4000));
    hurried.set_timeout(Duration::from_secs(3));
    let stream = other.grpc.inference().generate(hurried).await.unwrap().into_inner();
    assert_eq!(stream.try_collect::<Vec<_>>().await.unwrap_err().code(), Code::DeadlineExceeded);
    worker.wait_until_idle().await;
}

#[tokio::test]
async fn a_worker_drops_the_requests_of_a_frozen_gateway_which_takes_them_up_again() {
    const TOKENS: u32 = 8000;
    let cluster = Cluster::start().await;
    let worker = cluster.worker(smol(), SMALL_POOL).await;
    let gateway = cluster.gateway(1, "").await;
    let mut reader = Reader::open(&gateway, story(TOKENS)).await;
    gateway.process.signal("STOP");
    assert!(worker.wait_until_idle().await.steps < TOKENS.into());

    gateway.process.signal("CONT");
    read_past_failover(&gateway, &mut reader, 0).await;
}

#[tokio::test]
async fn a_rolling_update_never_mixes_versions_in_a_stream() {
    let cluster = Cluster::start().await;
    let updated = Variant::of(smol());
    updated.edit("config.json", |config| config["rope_theta"] = 50_000.into());
    let flags = format!("{SMALL_POOL} --served-model-name smol");
    let (mut old, _new) =
        tokio::join!(cluster.worker(smol(), &flags), cluster.worker(&updated, &flags));
    let gateway = cluster.gateway(2, "").await;
    let fingerprint = old.grpc.describe_worker().await.fingerprint;
    let pinned = GenerateRequest { fingerprint: fingerprint.clone(), ..story(LONG) };
    let want = undisturbed(&gateway, pinned.clone()).await;

    let reader = Reader::open(&gateway, pinned.clone()).await;
    old.process.signal("TERM");
    eventually("the old version takes no more requests", async || {
        let short = GenerateRequest { max_tokens: Some(1), ..pinned.clone() };
        gateway.grpc.generate(short).await.err().filter(|error| error.code() == Code::Unavailable)
    })
    .await;
    assert_ne!(gateway.grpc.generate(story(2)).await.unwrap().fingerprint, fingerprint);
    assert_eq!(reader.finish().await, want);
    assert_eq!(failovers(&gateway).await, 0);
    assert!(old.process.wait().await.success());
}
