//! The routes with which an admin changes a model's workers.

mod access;
mod reset;

use baton_tests::Server;
use baton_tests::http::COMPLETIONS;
use serde_json::{Value, json};

const KEY: &str = "the-admin-key";
/// For every kind of process.
const SECRETS: &str = "--admin-key the-admin-key --cluster-token the-token";

/// The status and the body of an admin's POST.
async fn try_post(server: &Server, path: &str, body: Value) -> (u16, Value) {
    let reply = server.http.post(path).bearer_auth(KEY).json(&body).send().await.unwrap();
    (reply.status().as_u16(), reply.json().await.unwrap())
}

async fn post(server: &Server, path: &str) -> Value {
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
