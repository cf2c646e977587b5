//! Clients that connect, or begin a request, and never finish.

use std::io;

use baton_tests::grpc::{Grpc, greedy};
use baton_tests::http::{COMPLETIONS, Http};
use baton_tests::limits::GENERATE;
use baton_tests::models::tiny;
use baton_tests::usage::cap;
use baton_tests::{PATIENCE, Process, Server, baton, under};
use bytes::Bytes;
use futures::{StreamExt, stream};
use reqwest::{Body, Client};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

const MIB: usize = 1 << 20;

/// On connections of their own.
async fn assert_new_clients_are_served(server: &Server) {
    let body = json!({"prompt": "a", "max_tokens": 2, "ignore_eos": true});
    let reply = Http::new(server.http.address).call(COMPLETIONS, &body).await;
    assert_eq!(reply["usage"]["completion_tokens"], 2);
    let answer = Grpc::connect(server.grpc.address).await.generate(greedy("a", 2)).await;
    assert_eq!(answer.unwrap().token_ids.len(), 2);
}

#[tokio::test]
async fn unfinished_uploads_take_bounded_memory_and_lock_out_nobody() {
    let server = Server::serve(tiny(), "").await;
    assert_new_clients_are_served(&server).await;
    // The cap counts what growing buffers have reserved, which is up to twice what they hold.
    cap(server.process.id(), 576 << 20, 120);
    let data = Bytes::from(vec![0; 15 * MIB]);

    let mut connections = Vec::new();
    for _ in 0..28 {
        let mut connection = TcpStream::connect(server.http.address).await.unwrap();
        let head = format!("POST {COMPLETIONS} HTTP/1.1\r\ncontent-length: {}\r\n\r\n", 30 * MIB);
        connection.write_all(head.as_bytes()).await.unwrap();
        connection.write_all(&data).await.unwrap();
        connections.push(connection);
    }
    let mut status_line = [0; 12];
    timeout(PATIENCE, connections[0].read_exact(&mut status_line)).await.unwrap().unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 429");
    assert_new_clients_are_served(&server).await;

    // A message that is never finished, and a call that does not end after its one message.
    let client = Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
    let kinds = [("/baton.v1.Inference/Multiplex", 16 * MIB), (GENERATE, data.len())];
    let mut calls = Vec::new();
    for (path, length) in kinds.into_iter().cycle().take(28) {
        let header = Bytes::from([&[0][..], &(length as u32).to_be_bytes()].concat());
        let (sender, sent) = oneshot::channel::<()>();
        let stall = stream::once(async move {
            drop(sender);
            std::future::pending().await
        });
        let chunks = [header].into_iter().chain(data.chunks(MIB).map(|it| data.slice_ref(it)));
        let body = stream::iter(Vec::from_iter(chunks)).chain(stall).map(io::Result::Ok);
        let call = client.post(format!("http://{}{path}", server.grpc.address));
        let call = call.header("content-type", "application/grpc").body(Body::wrap_stream(body));
        calls.push(tokio::spawn(call.send()));
        timeout(PATIENCE, sent).await.unwrap().unwrap_err();
    }
    let evicted = timeout(PATIENCE, &mut calls[1]).await.unwrap().unwrap().unwrap();
    assert_eq!(evicted.headers()["grpc-status"], "8");
    assert_new_clients_are_served(&server).await;
}

#[tokio::test]
async fn idle_connections_make_room_and_a_running_stream_keeps_its_own() {
    let mut command = baton(["serve", "--port", "0", "--grpc-port", "0", "--device", "cpu"]);
    let mut command = under(&["prlimit", "--nofile=200"], command.arg(tiny()));
    let server = Server::ready(Process::spawn(&mut command)).await;
    let running = server.grpc.inference().generate(greedy("a", 1000)).await;
    let mut running = running.unwrap().into_inner();

    let mut idle = Vec::new();
    for address in [server.http.address, server.grpc.address].into_iter().cycle().take(300) {
        idle.push(TcpStream::connect(address).await.unwrap());
    }
    assert_new_clients_are_served(&server).await;
    let mut tokens = 0;
    while let Some(response) = running.message().await.unwrap() {
        tokens += response.token_ids.len();
    }
    assert_eq!(tokens, 1000);
}
