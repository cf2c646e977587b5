//! The same reports from every arrangement of workers.

use baton_proto::v1::GenerateRequest;
use baton_tests::groups::Device;
use baton_tests::handoff::{Counts, Pools, SMALL_STEPS};
use baton_tests::models::fixture;
use baton_tests::speculation::{ACCEPTED, Letters, pinned};
use baton_tests::{Cluster, Server};
use serde_json::json;
use tonic::Code;

use super::{BOTH, answer, routed};
use crate::failover::exact::tapped;
use crate::failover::{Reader, failovers};

#[tokio::test]
async fn they_are_the_same_on_shards_with_drafts_and_after_a_kill() {
    let (cluster, model) = (Cluster::start().await, fixture("qwen3-moe"));
    let plain = Server::serve(&model, BOTH).await;
    let mut request = routed(70, 90);
    let bias = Letters::of(&plain).await.0.map(|id| (id, 100.0));
    request.sampling.as_mut().unwrap().logit_bias = bias.into();
    let (want, _) = answer(&plain, &request).await;

    let flags = format!("{BOTH} {}", pinned(&json!({"method": "ngram", "prompt_lookup_min": 1})));
    let (worker, tap) = tapped(&cluster, &model, &flags).await;
    let gateway = cluster.gateway(1, "").await;
    tap.cut_after(40);
    let mut reader = Reader::open(&gateway, request).await;
    reader.read(30_usize.saturating_sub(reader.answer.token_ids.len())).await;
    let successor = cluster.worker(&model, &format!("{flags} --tensor-parallel-size 2")).await;
    gateway.wait_for_workers(2).await;
    worker.process.signal("KILL");
    assert_eq!((reader.finish().await, failovers(&gateway).await), (want, 1));
    assert!(successor.http.metric(ACCEPTED).await > 0.0);
}

#[tokio::test]
async fn they_are_the_same_after_a_hand_off() {
    let flags = format!("{SMALL_STEPS} {BOTH}");
    let pools = Pools::new(Device::Cpu, fixture("qwen3-moe"), &flags).await;
    let (solo, [gateway, _prefill, generation]) = tokio::join!(pools.solo(), pools.start(""));
    for request in [
        routed(150, 20),
        routed(150, 1),
        GenerateRequest { routed_experts_prompt_start: Some(150), ..routed(150, 3) },
        GenerateRequest { prompt_logprobs: Some(0), ..routed(100, 0) },
    ] {
        let before = Counts::of(&generation).await;
        assert_eq!(answer(&gateway, &request).await.0, answer(&solo, &request).await.0);
        let Counts { ok, fallback, computed, .. } = before.gained(&generation).await;
        assert_eq!((ok, fallback), (1, 0));
        assert!(computed <= 16, "{computed} tokens were computed again");
    }
}

#[tokio::test]
async fn a_stream_does_not_move_to_a_worker_with_another_mode() {
    let (cluster, model) = (Cluster::start().await, fixture("qwen3-moe"));
    let (worker, tap) = tapped(&cluster, &model, BOTH).await;
    let gateway = cluster.gateway(1, "").await;
    tap.cut_after(10);
    let request = routed(20, 60);
    let mut stream = gateway.grpc.inference().generate(request).await.unwrap().into_inner();
    stream.message().await.unwrap();
    let other = cluster.worker(&model, "--enable-return-routed-experts").await;
    gateway.wait_for_workers(2).await;
    worker.process.signal("KILL");
    let failure = loop {
        match stream.message().await {
            Ok(response) => assert!(response.is_some(), "the answer went on"),
            Err(failure) => break failure,
        }
    };
    assert_eq!((failure.code(), other.grpc.describe_worker().await.steps), (Code::Unavailable, 0));
}
