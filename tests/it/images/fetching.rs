//! Images that the gateway downloads.

use std::ffi::OsStr;
use std::io;
use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use axum::serve::Listener;
use baton_net::{Connection, Identity, ServerTls};
use baton_tests::http::CHAT;
use baton_tests::{Process, Server, baton};
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpListener;

use super::refusals::check;
use super::{QUESTION, file, parts, tiny_vlm};
use crate::ask;
use crate::certificates::make_authority;

struct TlsListener(TcpListener, ServerTls);

impl Listener for TlsListener {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        let (stream, peer) = self.0.accept().await.unwrap();
        (Connection::accept(stream, Some(&self.1), "http/1.1"), peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

/// Serves `picture` over HTTPS on loopback, with the certificate that `make_authority` wrote.
async fn https_host(stem: &str, picture: Vec<u8>) -> SocketAddr {
    let identity =
        Identity { cert: format!("{stem}.crt").into(), key: format!("{stem}.key").into() };
    let tls = ServerTls::watch(identity, None).unwrap();
    let listener = TlsListener(TcpListener::bind("127.0.0.1:0").await.unwrap(), tls);
    let address = listener.local_addr().unwrap();
    let router = Router::new().route("/", get(async || picture));
    tokio::spawn(axum::serve(listener, router).into_future());
    address
}

#[tokio::test]
async fn https_needs_a_trusted_certificate_and_downloads_count_against_the_requests_bytes() {
    let folder = TempDir::new().unwrap();
    let [trusted, unknown] = ["trusted", "unknown"].map(|name| make_authority(&folder, name));
    let mut padded = file("plain.png");
    padded.resize(17 << 20, 0);
    let hosts = [
        https_host(&trusted, file("plain.png")).await,
        https_host(&trusted, padded).await,
        https_host(&unknown, file("plain.png")).await,
    ];
    let [small, large, untrusted] = hosts.map(|host| format!("https://{host}/"));

    let flags = "--port 0 --grpc-port 0 --device cpu --allowed-media-domains 127.0.0.1";
    let mut command = baton([OsStr::new("serve"), tiny_vlm().as_os_str()]);
    command.args(flags.split(' ')).env("SSL_CERT_FILE", format!("{trusted}.pem"));
    let server = Server::ready(Process::spawn(command.env("no_proxy", "127.0.0.1"))).await;

    let body = ask(parts(&[&small, &large, &large, &large], QUESTION), json!({"max_tokens": 1}));
    server.http.call(CHAT, &body).await;
    check(&server, &[&*large; 4], "the limit of 64 MiB").await;
    check(&server, &[&small, &untrusted], "image 2 of the conversation cannot be fetched").await;
}
