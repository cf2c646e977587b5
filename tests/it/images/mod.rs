//! Requests with images, through every front and through a cluster.

mod cluster;
mod families;
mod fetching;
mod fronts;
mod refusals;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use axum::routing::get;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use baton_tests::images::{QUESTION, chat, message};
use baton_tests::models::{SMOL_VLM, fixture, smol_vlm};
use baton_tests::{Server, assert_contains, root, run_client};
use serde_json::{Value, json};
use tokio::net::TcpListener;

fn tiny_vlm() -> PathBuf {
    fixture("images/smolvlm")
}

/// One of the decoder's test files, which all have 64 x 32 pixels.
fn file(name: &str) -> Vec<u8> {
    fs::read(root().join("crates/media/tests/files").join(name)).unwrap()
}

fn data_url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", STANDARD.encode(file))
}

/// The content of a chat message.
fn parts(urls: &[&str], text: &str) -> Value {
    let images = urls.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
    images.chain([json!({"type": "text", "text": text})]).collect()
}

/// Serves `plain.png` as `/picture` on loopback, and counts the requests for it.
async fn picture_host() -> (SocketAddr, Arc<AtomicUsize>) {
    let requests = Arc::new(AtomicUsize::new(0));
    let count = requests.clone();
    let picture = async move || {
        count.fetch_add(1, Ordering::Relaxed);
        file("plain.png")
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(listener, Router::new().route("/picture", get(picture))).into_future(),
    );
    (address, requests)
}

#[tokio::test]
async fn smolvlm_describes_pictures_to_the_openai_sdk() {
    let model = smol_vlm();
    let server = Server::serve(&model, &format!("--served-model-name {SMOL_VLM}")).await;
    let mut python = Command::new("python3");
    python.arg(root().join("tests/it/images/images_sdk.py")).env("no_proxy", "127.0.0.1");
    python.env("OPENAI_BASE_URL", format!("http://{}/v1", server.http.address));
    assert_contains(&run_client(&mut python).await, "\nOK");
}
