//! Adapters in routing, failover and hand-off.

use baton_tests::groups::Device;
use baton_tests::handoff::{Counts, Pools, computed, content, fresh};
use baton_tests::models::tiny;
use baton_tests::{Cluster, Server, eventually};
use serde_json::json;
use tonic::Code;

use super::{ONE, TWO, answer, ask, flags, listed, load, unload};
use crate::admin::SECRETS;
use crate::failover::exact::tapped;
use crate::failover::{Reader, failovers};

#[tokio::test]
async fn a_stream_fails_over_only_to_the_same_weights() {
    let (cluster, model) = (Cluster::start().await, tiny());
    let with = |adapter| flags(&[("a", adapter)]);
    // The tap passes no token.
    let open = |flags: String| flags.replace(SECRETS, "");
    let ((worker, tap), gateway) = tokio::join!(
        async { tapped(&cluster, &model, &open(with(ONE))).await },
        cluster.gateway(1, "")
    );
    let want = answer(&gateway, "a", 40).await;
    tap.cut_after(10);
    let mut reader = Reader::open(&gateway, ask("a", 40)).await;
    reader.read(10 - reader.answer.token_ids.len()).await;

    let start = async |flags| cluster.worker(&model, &open(flags)).await;
    let (other, bare) = tokio::join!(start(with(TWO)), start(flags(&[])));
    gateway.wait_for_workers(3).await;
    worker.process.signal("KILL");
    gateway.wait_for_workers(2).await;
    let _successor = start(with(ONE)).await;
    assert_eq!((content(reader.finish().await), failovers(&gateway).await), (want, 1));
    assert_eq!((computed(&other).await, computed(&bare).await), (0, 0));
}

#[tokio::test]
async fn one_call_loads_on_every_worker_and_every_gateway_routes_by_it() {
    let (cluster, flags) = (Cluster::start().await, flags(&[]));
    let worker = || cluster.worker(tiny(), &flags);
    let (first, second, gateway, other) =
        tokio::join!(worker(), worker(), cluster.gateway(2, SECRETS), cluster.gateway(2, SECRETS));
    let lists = async |server: &Server, want| {
        eventually("the list is right", async || (listed(server).await == want).then_some(())).await
    };
    load(&gateway, "a", ONE).await;
    let want = answer(&gateway, "a", 600).await;
    lists(&other, json!([["base", null], ["a", "base"]])).await;

    // It has missed the call, so it gets no request for the adapter.
    let late = worker().await;
    other.wait_for_workers(3).await;
    for _ in 0..6 {
        let request = baton_proto::v1::GenerateRequest { model: "a".into(), ..fresh(40, 1) };
        other.grpc.generate(request).await.unwrap();
    }
    assert!(computed(&first).await > 0 && computed(&second).await > 0);
    assert_eq!(computed(&late).await, 0);

    // The stream moves to a worker that has replaced the adapter since.
    let reader = Reader::open(&other, ask("a", 600)).await;
    let is_first = first.http.metric("baton_requests_running").await > 0.0;
    load(&gateway, "a", TWO).await;
    (if is_first { &first } else { &second }).process.signal("KILL");
    assert_eq!(content(reader.finish().await), want);

    gateway.wait_for_workers(2).await;
    eventually("the lost worker is no longer registered", async || {
        let body = json!({"lora_name": "b", "lora_path": super::folder(ONE)});
        (crate::admin::try_post(&gateway, super::LOAD, body).await.0 == 200).then_some(())
    })
    .await;
    unload(&gateway, "a").await;
    lists(&other, json!([["base", null], ["b", "base"]])).await;

    drop((first, second, late));
    other.wait_for_workers(0).await;
    assert_eq!(other.grpc.generate(ask("b", 1)).await.unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn a_prompt_is_handed_off_only_to_a_worker_with_its_adapter() {
    let pools = Pools::new(Device::Cpu, tiny(), "--served-model-name base").await;
    let with =
        |modules| flags(modules).replace(SECRETS, "").replace("--served-model-name base", "");
    let (both, one) = (with(&[("a", ONE), ("b", TWO)]), with(&[("a", TWO), ("c", TWO)]));
    let (_prefill, generation, gateway, solo) = tokio::join!(
        pools.worker("prefill", &one),
        pools.worker("generation", &both),
        pools.gateway(),
        async { Server::serve(tiny(), &format!("--served-model-name base {both}")).await },
    );
    baton_tests::handoff::until_handing_off(&gateway, &[&generation]).await;
    for (name, handed_off) in [("a", 0), ("b", 1)] {
        let before = Counts::of(&generation).await;
        assert_eq!(answer(&gateway, name, 12).await, answer(&solo, name, 12).await);
        let gained = before.gained(&generation).await;
        assert_eq!((gained.ok, gained.fallback), (handed_off, 0), "{name}");
    }
}

#[tokio::test]
async fn a_request_for_an_expected_adapter_waits_for_the_first_worker() {
    let cluster = Cluster::start().await;
    let expects = "--expect-model base --expect-model a --scale-from-zero-timeout 60s";
    let gateway = cluster.gateway(0, &format!("{SECRETS} {expects}")).await;
    let scale_up = async {
        gateway.wait_for_metric(r#"baton_requests_awaiting_worker{model_name="a"}"#, 1.0).await;
        cluster.worker(tiny(), &flags(&[("a", ONE)])).await
    };
    let (held, _worker) = tokio::join!(answer(&gateway, "a", 4), scale_up);
    assert_eq!(listed(&gateway).await, json!([["base", null], ["a", "base"]]));
    assert_ne!(held.logprobs, answer(&gateway, "base", 4).await.logprobs);
    load(&gateway, "a", TWO).await;
    assert_ne!(held.logprobs, answer(&gateway, "a", 4).await.logprobs);
}
