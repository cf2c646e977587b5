//! Connections that grow old or fall silent.

use std::fs;

use baton_tests::models::tiny;
use baton_tests::{PATIENCE, Server, baton, eventually, run_client};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Node, SECRET, over_tls, tls_flags};
use crate::certificates::make_authority;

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
async fn old_connections_are_sent_away_and_silent_ones_are_dropped() {
    let server = Server::serve(tiny(), "--max-connection-age 1s --keepalive-interval 2s").await;
    let http = eventually("HTTP asks for a new connection", async || {
        let reply = server.http.get("/v1/models").send().await.unwrap();
        let closes = reply.headers().get("connection").is_some_and(|value| value == "close");
        assert!(reply.text().await.unwrap().contains("max_model_len"));
        closes.then_some(())
    });
    let (frames, ()) = tokio::join!(frames_of_a_silent_client(&server), http);
    assert!(frames.contains(&GOAWAY) && frames.contains(&PING), "{frames:?}");
}

#[tokio::test]
async fn a_busy_client_with_a_key_and_a_certificate_loses_nothing_as_its_connections_age_out() {
    let folder = TempDir::new().unwrap();
    let ours = make_authority(&folder, "ours");
    let access = format!("{} --api-key {SECRET}", tls_flags(&ours, &ours));
    let flags = format!("{access} --max-connection-age 100ms --threads 1");
    let node = Node::serve(&flags, &over_tls(&ours, None)).await;
    for (api, address) in [("grpc", node.grpc), ("openai", node.http)] {
        let flags = format!(
            "bench --api {api} --url https://{address} {access} --requests 400 --warmup 0 \
             --prompt-tokens 4 --output-tokens 2 --vocab-size 300 --json report.json"
        );
        run_client(baton(flags.split_whitespace()).current_dir(&folder)).await;
        let report = fs::read_to_string(folder.path().join("report.json")).unwrap();
        assert!(!report.contains(SECRET));
        let report: Value = serde_json::from_str(&report).unwrap();
        let tally = &report["runs"][0]["levels"][0]["tally"];
        assert_eq!(tally["completed"], 400, "{}", tally["errors"]);
    }
}
