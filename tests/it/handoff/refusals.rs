//! Hand-offs that must not take place.

use std::net::TcpListener;

use baton_proto::link::{End, Terms};
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::{GatewayFrame, worker_frame};
use baton_tests::groups::{Direct, request};
use baton_tests::handoff::{Counts, computed, fresh, until_handing_off};
use baton_tests::models::{fixture, tiny};
use baton_tests::{Process, assert_contains, eventually};
use futures::{StreamExt, stream};

use super::tap::{Mode, Point, Tap};
use super::{begin_via, run_via, tiny_pools};

#[tokio::test]
async fn another_model_or_kv_type_is_refused_and_a_stranger_is_never_dialled() {
    let pools = tiny_pools("--served-model-name m").await;
    let other_model =
        pools.cluster.worker(fixture("mixtral"), "--role prefill --served-model-name m");
    let other_type = pools.worker("prefill", "--kv-cache-dtype bfloat16");
    let (other_model, other_type) = tokio::join!(other_model, other_type);
    let gateway = pools.gateway().await;
    assert!(!gateway.is_ready().await, "prefill workers alone serve nothing");
    let generation = pools.worker("generation", "").await;
    let stranger = TcpListener::bind("127.0.0.1:0").unwrap();

    for (seed, (address, reason)) in (0..).zip([
        (other_model.name(), "the workers' pages differ"),
        (other_type.name(), "kv-bf16"),
        (stranger.local_addr().unwrap().to_string(), "is not registered"),
        (generation.name(), "is not registered"),
    ]) {
        let (before, request) = (Counts::of(&generation).await, request(seed, 100, 8));
        let got = run_via(&generation, &address, &request).await;
        let want = Counts { fallback: 1, computed: 100, ..Counts::default() };
        assert_eq!(before.gained(&generation).await, want);
        assert_eq!(got, Direct::run(&generation, &request).await);
        assert_contains(generation.process.log().lines().last().unwrap(), reason);
    }
    stranger.set_nonblocking(true).unwrap();
    assert!(stranger.accept().is_err());

    // A gateway does not even ask.
    let before = Counts::of(&generation).await;
    let ask = async || gateway.grpc.generate(fresh(100, 2)).await.ok();
    eventually("the gateway answers", ask).await;
    assert_eq!(before.gained(&generation).await, Counts { computed: 100, ..Counts::default() });
    for worker in [other_model, other_type] {
        assert_eq!(worker.wait_until_idle().await.steps, 0);
    }
}

/// One hand-off is held with most of the small pool, so a second finds no room.
async fn check_full_pool(prefill_flags: &str, generation_flags: &str, reason: &str) {
    let (pools, tap) = (tiny_pools("").await, Tap::start());
    let (gateway, prefill, mut generation) = tokio::join!(
        pools.gateway(),
        tap.worker(&pools, prefill_flags),
        pools.worker("generation", generation_flags)
    );
    until_handing_off(&gateway, &[&generation]).await;
    let (before, requests) =
        (Counts::of(&generation).await, [998, 999].map(|seed| request(seed, 200, 20)));
    tap.set(Mode::Hold(Point::Pages));
    let first = begin_via(&generation, &tap.address, &requests[0]).await;
    let release = async {
        let is_refused = async || generation.process.log().contains(reason).then_some(());
        eventually("the second is refused", is_refused).await;
        tap.set(Mode::Open);
        first.finish().await.0
    };
    let got: [_; 2] =
        tokio::join!(release, run_via(&generation, &tap.address, &requests[1])).into();

    let counts = before.gained(&generation).await;
    assert_eq!((counts.ok, counts.fallback), (1, 1));
    prefill.wait_until_idle().await;
    for (got, request) in got.into_iter().zip(requests) {
        assert_eq!(got, Direct::run(&prefill, &request).await);
    }
    assert_eq!(generation.process.status(), None);
}

#[tokio::test]
async fn a_full_prefill_worker_refuses() {
    check_full_pool("--kv-cache-tokens 256", "", "the prefill worker has no room").await;
}

#[tokio::test]
async fn a_full_generation_worker_computes_the_prompt_when_it_can() {
    check_full_pool("", "--kv-cache-tokens 256", "KV pool has no room").await;
}

#[tokio::test]
async fn a_request_that_the_generation_worker_refuses_costs_the_prefill_worker_nothing() {
    let pools = tiny_pools("").await;
    let prefill = pools.worker("prefill", "").await;
    let generation = pools.worker("generation", "--max-model-len 128").await;
    let terms = Terms { prefill_worker: prefill.name(), ..Terms::default() };
    let frames = [GatewayFrame::open(), GatewayFrame::submit_on(1, request(1, 100, 100), terms)];
    let mut client = WorkerClient::new(generation.grpc.channel.clone());
    let link = client.link(stream::iter(frames).chain(stream::pending())).await;
    let mut link = link.unwrap().into_inner();
    let end = loop {
        if let Some(worker_frame::Kind::Update(mut update)) =
            link.message().await.unwrap().unwrap().kind
            && let Some(output) = update.outputs.pop()
        {
            break End::from(output.end.unwrap());
        }
    };
    assert_contains(end.unwrap_err().message(), "max_tokens");
    prefill.wait_until_idle().await;
    assert_eq!(computed(&prefill).await, 0);
}

#[tokio::test]
async fn workers_with_a_cluster_token_hand_off_and_nccl_needs_a_gpu() {
    let pools = tiny_pools("--cluster-token secret").await;
    let flags = "--remote-prefill-min-tokens 1 --cluster-token secret";
    let (gateway, _prefill, generation) = tokio::join!(
        pools.cluster.gateway(0, flags),
        pools.worker("prefill", ""),
        pools.worker("generation", "")
    );
    eventually("a hand-off works", async || {
        gateway.grpc.generate(fresh(100, 2)).await.ok()?;
        Some(Counts::of(&generation).await).filter(|counts| counts.ok > 0 && counts.grpc_bytes > 0)
    })
    .await;

    let flags = "--role prefill --kv-transport nccl";
    let mut process = Process::spawn(&mut pools.cluster.worker_command(tiny(), flags));
    assert!(!process.wait().await.success());
    assert_contains(&process.log(), "cannot use --kv-transport nccl");
}
