//! What becomes of a running call when its connection grows old or its client vanishes.

use std::future::pending;
use std::time::Duration;

use baton_gateway::Sessions;
use baton_gateway::testing::{ScriptedWorker, soon};
use baton_net::Dialer;
use baton_proto::v1::generate_request::Input;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{GenerateRequest, GenerateResponse};
use baton_testkit::{Flow, Proxy};
use tokio::net::TcpListener;
use tokio::time::sleep;
use tonic::Streaming;

use crate::access::{Port, Terms};

/// A call through a proxy, and its id on the worker.
async fn running_call(terms: Terms) -> (Streaming<GenerateResponse>, Proxy, ScriptedWorker, u64) {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Proxy::to(listener.local_addr().unwrap()).await;
    let roster = tokio::sync::watch::Sender::default().subscribe();
    let cluster = super::Cluster { name: String::new(), roster };
    let sessions = Sessions::new(gateway, baton_sessions::Store::in_memory(Default::default()));
    let port = Port { listener, terms };
    tokio::spawn(super::serve(port, sessions, cluster, Duration::MAX, pending()));

    let channel = Dialer::default().connect_lazy(&proxy.address.to_string()).unwrap();
    let mut client = InferenceClient::new(channel);
    let request = GenerateRequest { input: Some(Input::Text("Hi".into())), ..Default::default() };
    let (call, (id, _)) = tokio::join!(client.generate(request), worker.accept());
    (call.unwrap().into_inner(), proxy, worker, id)
}

#[tokio::test]
async fn a_running_call_outlives_its_connections_age() {
    let age = Duration::from_millis(200);
    let terms = Terms { max_connection_age: Some(age), ..Terms::default() };
    let (mut call, _proxy, worker, id) = running_call(terms).await;
    sleep(3 * age).await;
    worker.say_last(id, "late").await;
    let mut text = String::new();
    while let Some(response) = soon(call.message()).await.unwrap() {
        text += &response.text;
    }
    assert_eq!(text, "late");
}

#[tokio::test]
async fn the_request_of_a_client_that_has_vanished_is_cancelled() {
    let terms = Terms { keepalive_interval: Some(Duration::from_secs(1)), ..Terms::default() };
    let (_call, proxy, mut worker, id) = running_call(terms).await;
    proxy.set(Flow::Stalled);
    assert_eq!(worker.expect_cancel().await, id);
}
