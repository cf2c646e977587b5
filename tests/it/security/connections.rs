//! Connections that grow old or fall silent.

use baton_tests::grpc::greedy;
use baton_tests::http::COMPLETIONS;
use baton_tests::models::tiny;
use baton_tests::{PATIENCE, Server, eventually};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

const PING: u8 = 6;
const GOAWAY: u8 = 7;

/// The types of the HTTP/2 frames that a client gets which says hello and no more, until the
/// connection is closed.
async fn frames_of_a_silent_client(server: &Server) -> Vec<u8> {
    let mut stream = TcpStream::connect(server.grpc.address).await.unwrap();
    stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await.unwrap();
    let (mut bytes, mut types) = (Vec::new(), Vec::new());
    timeout(PATIENCE, stream.read_to_end(&mut bytes)).await.unwrap().unwrap();
    let mut rest = &bytes[..];
    while let [a, b, c, kind, ..] = *rest {
        types.push(kind);
        rest = &rest[9 + u32::from_be_bytes([0, a, b, c]) as usize..];
    }
    types
}

#[tokio::test]
async fn old_connections_are_sent_away_with_no_answer_cut_and_silent_ones_are_dropped() {
    let server = Server::serve(tiny(), "--max-connection-age 20ms --keepalive-interval 3s").await;
    let answers = async {
        let answer = server.grpc.generate(greedy("abc", 500)).await;
        assert_eq!(answer.unwrap().token_ids.len(), 500);
        let body = json!({"prompt": "abc", "max_tokens": 100, "ignore_eos": true});
        let last = eventually("HTTP asks for a new connection", async || {
            let reply = server.http.post(COMPLETIONS).json(&body).send().await.unwrap();
            let closes = reply.headers().get("connection").is_some_and(|value| value == "close");
            let reply: serde_json::Value = reply.json().await.unwrap();
            closes.then_some(reply)
        });
        assert_eq!(last.await["usage"]["completion_tokens"], 100);
    };
    let (frames, ()) = tokio::join!(frames_of_a_silent_client(&server), answers);
    assert!(frames.contains(&GOAWAY) && frames.contains(&PING), "{frames:?}");
}
