//! The routes with which an admin changes a model's workers.

mod access;
mod pause;
mod reset;
mod update;
mod update_cluster;

use std::path::Path;

use baton_conformance::save_checkpoint;
use baton_tests::http::COMPLETIONS;
use baton_tests::{Server, assert_contains};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const KEY: &str = "the-admin-key";
/// For every kind of process.
pub const SECRETS: &str = "--admin-key the-admin-key --cluster-token the-token";
const UPDATE: &str = "/update_weights_from_disk";
/// Tokens of an answer that lasts through an admin's calls, if it is beside a crowd.
const LONG: u32 = 2000;
const HELD: &str = "baton_requests_awaiting_worker";
const PAUSED: &str = "baton_worker_paused";

/// The status and the body of an admin's POST.
pub async fn try_post(server: &Server, path: &str, body: Value) -> (u16, Value) {
    let reply = server.http.post(path).bearer_auth(KEY).json(&body).send().await.unwrap();
    (reply.status().as_u16(), reply.json().await.unwrap())
}

pub async fn post(server: &Server, path: &str) -> Value {
    let (status, body) = try_post(server, path, json!({})).await;
    assert_eq!(status, 200, "{path}: {body}");
    body
}

/// A seeded request with a prompt of several pages, which differs by `seed`.
fn request(seed: u64, max_tokens: u32) -> Value {
    let prompt = Vec::from_iter((0..200).map(|at| 10 + (at * 7 + seed * 13) % 200));
    json!({"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": true, "seed": seed,
        "temperature": 1, "logprobs": 1})
}

async fn cached_tokens(server: &Server, seed: u64) -> u64 {
    let reply = server.http.call(COMPLETIONS, &request(seed, 2)).await;
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// The choices, with their log-probabilities, and the fingerprint.
async fn answer(server: &Server, request: &Value) -> [Value; 2] {
    let mut reply = server.http.call(COMPLETIONS, request).await;
    ["choices", "system_fingerprint"].map(|field| reply[field].take())
}

/// What a server that starts on `model` answers.
async fn fresh_answer(model: impl AsRef<Path>, request: &Value) -> [Value; 2] {
    answer(&Server::serve(model, "--threads 1").await, request).await
}

/// Checks that `request` gets 503, with `message`.
async fn check_unavailable(server: &Server, request: &Value, message: &str) {
    let (status, body) = try_post(server, COMPLETIONS, request.clone()).await;
    assert_eq!(status, 503, "{body}");
    assert_contains(body["error"]["message"].as_str().unwrap(), message);
}

pub fn checkpoint(model: impl AsRef<Path>, step: u8) -> TempDir {
    let folder = TempDir::new().unwrap();
    save_checkpoint(model.as_ref(), folder.path(), step);
    folder
}

async fn try_update(server: &Server, folder: impl AsRef<Path>) -> (u16, Value) {
    try_post(server, UPDATE, json!({"model_path": folder.as_ref()})).await
}

pub async fn update(server: &Server, folder: impl AsRef<Path>) -> Value {
    let (status, report) = try_update(server, folder).await;
    assert_eq!(status, 200, "{report}");
    report
}
