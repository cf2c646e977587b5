//! The `Debug` service, `baton status`, and a worker's own ports.

use std::process::Command;

use baton_proto::v1::{self, GenerateRequest, MemberState};
use baton_tests::grpc::greedy;
use baton_tests::models::{smol, tiny};
use baton_tests::{Cluster, Port, Process, Server, assert_contains, baton, eventually, run_client};
use tonic::Code;

use super::{Begun, check_serves, wait_for_members};
use crate::COUNT;

fn status(url: &str) -> Command {
    baton(["status", "--url", url])
}

/// The words in the row of `baton status` for this worker.
async fn status_row(gateway: &Server, worker: &str) -> Vec<String> {
    let table = run_client(&mut status(&gateway.grpc.address.to_string())).await;
    let mut rows = table.lines().map(|line| line.split_whitespace().map(str::to_owned).collect());
    rows.find(|row: &Vec<_>| row.first().is_some_and(|name| name == worker)).expect(&table)
}

#[tokio::test]
async fn a_running_request_is_listed_and_can_be_cancelled() {
    let cluster = Cluster::start().await;
    let (worker, gateway) =
        tokio::join!(cluster.worker(smol(), "--served-model-name smol"), cluster.gateway(1, ""));
    let request = GenerateRequest { request_id: "mine".into(), ..greedy(COUNT, 8000) };
    let stream = Begun::on(&gateway, request).await;
    let list = async || {
        let reply = gateway.grpc.debug().list_requests(v1::ListRequestsRequest {}).await;
        reply.unwrap().into_inner().requests
    };
    let cancel = async |id: &str| {
        let request = v1::CancelRequestRequest { request_id: id.into() };
        let reply = gateway.grpc.debug().cancel_request(request).await;
        reply.map(|reply| reply.into_inner().cancelled).map_err(|status| status.code())
    };

    let [listed] = list().await.try_into().unwrap();
    assert_eq!([listed.request_id, listed.model, listed.worker], ["mine", "smol", &worker.name()]);
    assert!(listed.prompt_tokens == 14 && listed.completion_tokens > 0);
    assert_eq!(gateway.grpc.describe_cluster().await.workers[0].gateway_requests, 1);

    assert_eq!(cancel("").await, Err(Code::InvalidArgument));
    assert_eq!(cancel("other").await, Err(Code::NotFound));
    assert_eq!(cancel("mine").await, Ok(1));
    assert_eq!(stream.finish().await.unwrap_err().code(), Code::Cancelled);
    worker.wait_until_idle().await;
    eventually("it is not listed", async || list().await.is_empty().then_some(())).await;
}

#[tokio::test]
async fn a_drained_worker_stays_up_and_gets_no_request() {
    let cluster = Cluster::start().await;
    let flags = "--served-model-name tiny";
    let (mut a, b) = tokio::join!(cluster.worker(tiny(), flags), cluster.worker(tiny(), flags));
    let gateway = cluster.gateway(2, "").await;
    wait_for_members(&gateway, &[&a, &b]).await;
    let drain = async |worker: &str| {
        let request = v1::DrainWorkerRequest { worker: worker.into() };
        gateway.grpc.debug().drain_worker(request).await.map(drop).map_err(|status| status.code())
    };
    assert_eq!(drain("").await, Err(Code::InvalidArgument));
    assert_eq!(drain("nobody").await, Err(Code::NotFound));
    assert_eq!(drain(&a.name()).await, Ok(()));

    assert_eq!((a.http.status("/ready").await, a.http.status("/health").await), (503, 200));
    eventually("gateway and etcd know", async || {
        let shown = status_row(&gateway, &a.name()).await[2] == "draining";
        let stored = cluster.etcd.ctl(&format!("get /baton/default/members/{}", a.name())).await;
        (shown && stored.contains(r#""draining":true"#)).then_some(())
    })
    .await;
    assert_eq!(status_row(&gateway, &b.name()).await[1..4], ["both", "ready", "tiny"]);
    for _ in 0..4 {
        check_serves(&gateway).await;
    }
    for (worker, has_worked) in [(&a, false), (&b, true)] {
        let request = v1::DescribeWorkerRequest { worker: worker.name() };
        let described = gateway.grpc.debug().describe_worker(request).await.unwrap().into_inner();
        assert_eq!(described.steps > 0, has_worked);
    }

    a.process.signal("TERM");
    assert_eq!(a.process.wait().await.code(), Some(0));
    wait_for_members(&gateway, &[&b]).await;
}

#[tokio::test]
async fn a_workers_ports_have_probes_reflection_and_its_description() {
    let cluster = Cluster::start().await;
    let worker = cluster.worker(tiny(), "").await;
    assert_eq!(worker.http.metric("baton_requests_running").await, 0.0);
    assert_eq!(worker.http.status("/v1/models").await, 404);
    let grpcurl = async |args: &str| {
        run_client(Command::new("grpcurl").args(["-plaintext", &worker.name(), args])).await
    };
    assert_contains(&grpcurl("list").await, "baton.v1.Debug");
    assert_contains(&grpcurl("baton.v1.Debug/DescribeWorker").await, "BATCH_MODE_UNIFORM");
    let health = async || grpcurl("grpc.health.v1.Health/Check").await.find("\"SERVING\"");
    eventually("gRPC health is SERVING", health).await;

    let dead = Port::reserve();
    for (url, cause) in
        [(worker.name(), "this is a worker"), (dead.address().to_string(), "refused")]
    {
        let mut process = Process::spawn(&mut status(&url));
        assert_eq!(process.wait().await.code(), Some(1));
        assert_contains(&process.log(), cause);
    }
}

#[tokio::test]
async fn a_single_process_is_a_cluster_of_one() {
    let server = Server::serve(tiny(), "--served-model-name tiny").await;
    let [worker] = server.grpc.describe_cluster().await.workers.try_into().unwrap();
    assert_eq!((worker.state(), worker.registered), (MemberState::Ready, true));
    let want =
        ["local", "both", "ready", "tiny", &worker.fingerprint[..12], "8192", "0", "0", "0%"];
    assert_eq!(status_row(&server, "local").await, want);
}
