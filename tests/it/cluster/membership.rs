//! Workers that come and go, and what gateways make of them.

use baton_proto::link::End;
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::{GatewayFrame, GenerateRequest, LinkRequest, gateway_frame, worker_frame};
use baton_tests::grpc::greedy;
use baton_tests::models::{Variant, tiny};
use baton_tests::{Cluster, Flow, Port, Process, Proxy, Server, assert_contains, eventually, root};
use futures::{StreamExt, stream};
use serde_json::Value;
use tonic::Code;

use super::{check_serves, wait_for_members};

#[tokio::test]
async fn one_gateway_serves_the_models_of_its_own_cluster() {
    let cluster = Cluster::start().await;
    let qwen = root().join("tests/fixtures/qwen2");
    let (a, b, _stranger) = tokio::join!(
        cluster.worker(tiny(), "--cluster a/b --served-model-name llama"),
        cluster.worker(&qwen, "--cluster a/b --served-model-name qwen"),
        cluster.worker(tiny(), "--cluster a --served-model-name stranger"),
    );
    let gateway = cluster.gateway(2, "--cluster a/b").await;
    wait_for_members(&gateway, &[&a, &b]).await;
    let models: Value = gateway.http.get("/v1/models").send().await.unwrap().json().await.unwrap();
    let names: Vec<_> = models["data"].as_array().unwrap().iter().map(|m| &m["id"]).collect();
    assert_eq!(names, ["llama", "qwen"]);

    let ask = |model: &str| GenerateRequest { model: model.into(), ..greedy("abc", 16) };
    for (name, folder) in [("llama", tiny()), ("qwen", qwen)] {
        let want = Server::serve(folder, "").await.grpc.generate(ask("")).await.unwrap();
        let got = gateway.grpc.generate(ask(name)).await.unwrap();
        assert_eq!((got.token_ids, got.fingerprint), (want.token_ids, want.fingerprint));
    }
    for (name, code) in [("", Code::InvalidArgument), ("stranger", Code::NotFound)] {
        let refusal = gateway.grpc.generate(ask(name)).await.unwrap_err();
        assert_eq!(refusal.code(), code);
        assert_contains(refusal.message(), "qwen");
    }
}

#[tokio::test]
async fn a_gateway_catches_up_with_changes_that_were_compacted_while_it_was_cut_off() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::to(cluster.etcd.address()).await;
    let mut a = cluster.worker(tiny(), "").await;
    let gateway = cluster.gateway(1, &format!("--etcd-endpoints {}", proxy.url())).await;

    proxy.set(Flow::Cut);
    // Before A's port is free, so that B cannot get it.
    let b = cluster.worker(tiny(), "").await;
    a.process.signal("TERM");
    assert_eq!(a.process.wait().await.code(), Some(0));
    cluster.etcd.compact().await;
    let outdated = gateway.grpc.describe_cluster().await.workers;
    assert_eq!(outdated.iter().map(|worker| &worker.name).collect::<Vec<_>>(), [&a.name()]);

    proxy.set(Flow::Open);
    wait_for_members(&gateway, &[&b]).await;
    check_serves(&gateway).await;
}

#[tokio::test]
async fn processes_that_start_before_etcd_wait_for_it_unready() {
    let mut cluster = Cluster::start().await;
    cluster.etcd.stop();
    let gateway = cluster.gateway(0, "").await;
    let mut worker = Process::spawn(&mut cluster.worker_command(tiny(), ""));
    worker.wait_for_line("cannot register with etcd").await;
    let worker = Server::listening(worker).await;
    for server in [&gateway, &worker] {
        assert_eq!(server.http.status("/health").await, 200);
        assert_eq!(server.http.status("/ready").await, 503);
    }

    cluster.etcd.restart().await;
    wait_for_members(&gateway, &[&worker]).await;
    eventually("the worker is ready", async || worker.is_ready().await.then_some(())).await;
    check_serves(&gateway).await;
}

#[tokio::test]
async fn a_worker_that_restarts_on_its_port_replaces_itself() {
    let (cluster, port) = (Cluster::start().await, Port::reserve());
    let flags = |name| format!("--grpc-port {} --served-model-name {name}", port.address().port());
    let old = cluster.worker(tiny(), &flags("old")).await;
    let gateway = cluster.gateway(1, "").await;
    drop(old);
    gateway.wait_for_workers(0).await;

    let new = cluster.worker(tiny(), &flags("new")).await;
    wait_for_members(&gateway, &[&new]).await;
    assert_eq!(gateway.grpc.describe_cluster().await.workers[0].model, "new");
}

#[tokio::test]
async fn workers_that_advertise_one_address_say_so() {
    let (cluster, port) = (Cluster::start().await, Port::reserve());
    let flags = format!("--advertise-host {}", port.address());
    let (a, b) = tokio::join!(cluster.worker(tiny(), &flags), cluster.worker(tiny(), &flags));
    for worker in [a, b].each_mut() {
        worker.process.wait_for_line("another worker registers this address").await;
    }
}

#[tokio::test]
async fn the_variables_that_kubernetes_injects_are_not_taken_for_ports() {
    let (cluster, service) = (Cluster::start().await, Port::reserve());
    let link = format!("tcp://{}", service.address());
    // A loopback address of this test's own, on which the default ports are free.
    let [high, low] = service.address().port().to_be_bytes();
    let host = format!("--host 127.1.{high}.{low}");
    for (mut command, ports) in [
        (cluster.worker_command(tiny(), &host), (8100, 8101)),
        (cluster.command("gateway", &host), (8000, 8001)),
    ] {
        command.envs(["BATON_PORT", "BATON_GRPC_PORT", "BATON_WORKER_PORT"].map(|v| (v, &link)));
        let server = Server::listening(Process::spawn(&mut command)).await;
        assert_eq!((server.http.address.port(), server.grpc.address.port()), ports);
    }
}

/// As large as the KV of 1,000 tokens of the real checkpoint; gRPC's default limit is 4 MiB.
const LARGE_BYTES: usize = 23_000_000;

#[tokio::test]
async fn large_messages_cross_between_gateway_and_worker_both_ways() {
    let (cluster, model) = (Cluster::start().await, Variant::of(tiny()));
    // A gateway is sent this file, and of those that it is sent, reads it with the least work.
    model.write("special_tokens_map.json", format!(r#"{{"note": "{}"}}"#, "x".repeat(LARGE_BYTES)));
    let worker = cluster.worker(&model, "").await;
    check_serves(&cluster.gateway(1, "").await).await;

    // The request is invalid, but only a worker that has read it all can refuse it by its id.
    let request = LinkRequest { id: 7, cache_key: vec![0; LARGE_BYTES], ..Default::default() };
    let submit = GatewayFrame::from(gateway_frame::Kind::Submit(request));
    let frames = stream::iter([GatewayFrame::open(), submit]);
    let mut client = WorkerClient::new(worker.grpc.channel.clone());
    let mut link = client.link(frames.chain(stream::pending())).await.unwrap().into_inner();
    let output = loop {
        if let Some(worker_frame::Kind::Update(mut update)) =
            link.message().await.unwrap().unwrap().kind
            && let Some(output) = update.outputs.pop()
        {
            break output;
        }
    };
    let refusal = End::from(output.end.unwrap()).unwrap_err();
    assert_eq!((output.id, refusal.code()), (7, Code::InvalidArgument));
}
