//! SIGTERM in mid-stream, where nobody can take the stream over.

use baton_proto::v1::{FinishReason, MultiplexRequest};
use baton_tests::grpc::greedy;
use baton_tests::http::{COMPLETIONS, refusal};
use baton_tests::models::{smol, tiny};
use baton_tests::{Cluster, Server, assert_contains, eventually};
use futures::stream;
use serde_json::json;
use tokio::net::TcpStream;
use tonic::Code;

use super::Begun;
use crate::{COUNT, COUNTED};

/// However slow the machine, a stream is not to be cut short.
const PATIENT: &str = "--drain-timeout 1h";

async fn wait_until_unready(server: &Server) {
    eventually("it is unready", async || (!server.is_ready().await).then_some(())).await;
}

async fn check_all_tokens_arrive(stream: Begun, stopped: &mut Server) {
    let answer = stream.finish().await.unwrap();
    assert_eq!((answer.token_ids.len(), answer.finish_reason()), (200, FinishReason::Length));
    assert!(answer.text.starts_with(COUNTED), "{}", answer.text);
    assert_eq!(stopped.process.wait().await.code(), Some(0));
}

#[tokio::test]
async fn the_last_worker_turns_unready_leaves_the_registry_and_finishes_its_stream() {
    let cluster = Cluster::start().await;
    let (mut worker, gateway) =
        tokio::join!(cluster.worker(smol(), PATIENT), cluster.gateway(1, ""));
    let stream = Begun::on(&gateway, greedy(COUNT, 200)).await;
    worker.process.signal("TERM");

    wait_until_unready(&worker).await;
    wait_until_unready(&gateway).await;
    let refusal = gateway.grpc.generate(greedy(COUNT, 1)).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unavailable);
    check_all_tokens_arrive(stream, &mut worker).await;
    assert_eq!(cluster.etcd.ctl("get --prefix /baton/default/members/").await, "");
}

#[tokio::test]
async fn a_gateway_turns_unready_and_finishes_its_stream() {
    let cluster = Cluster::start().await;
    let (_worker, mut gateway) =
        tokio::join!(cluster.worker(smol(), ""), cluster.gateway(1, PATIENT));
    let stream = Begun::on(&gateway, greedy(COUNT, 200)).await;
    gateway.process.signal("TERM");

    wait_until_unready(&gateway).await;
    check_all_tokens_arrive(stream, &mut gateway).await;
}

#[tokio::test]
async fn a_stopping_gateway_is_live_and_turns_new_clients_away_until_a_second_signal() {
    let cluster = Cluster::start().await;
    let (_worker, mut gateway) =
        tokio::join!(cluster.worker(tiny(), ""), cluster.gateway(1, PATIENT));
    let open_call = stream::pending::<MultiplexRequest>();
    let _call = gateway.grpc.inference().multiplex(open_call).await.unwrap();
    gateway.process.signal("TERM");

    eventually("/ready is 503", async || {
        gateway.http.get("/ready").send().await.ok().filter(|reply| reply.status() == 503)
    })
    .await;
    assert_eq!(gateway.http.status("/health").await, 200);
    let (status, error) = refusal(gateway.http.post(COMPLETIONS).json(&json!({}))).await;
    assert_eq!(status, 503);
    assert_contains(error["message"].as_str().unwrap(), "stopping");
    let dial = async || TcpStream::connect(gateway.grpc.address).await.err();
    eventually("the gRPC port is closed", dial).await;

    gateway.process.signal("TERM");
    assert_eq!(gateway.process.wait().await.code(), Some(0));
}

#[tokio::test]
async fn no_stream_holds_a_process_beyond_its_drain_timeout() {
    let (cluster, flags) = (Cluster::start().await, "--drain-timeout 100ms");
    let (mut worker, mut gateway) =
        tokio::join!(cluster.worker(smol(), flags), cluster.gateway(1, flags));
    let stream = Begun::on(&gateway, greedy(COUNT, 8000)).await;
    // With its worker gone, the stream waits at the gateway for another.
    for server in [&mut worker, &mut gateway] {
        server.process.signal("TERM");
        assert_eq!(server.process.wait().await.code(), Some(0));
        assert_contains(&server.process.log(), "--drain-timeout has passed");
    }
    assert!(stream.finish().await.is_err());
}
