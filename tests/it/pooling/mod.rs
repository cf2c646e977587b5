//! Embeddings and scores. `tools/models/make_pooling_fixtures.py` records the reference.

mod cluster;
mod reference;
mod refusals;
mod requests;

use std::path::PathBuf;

use baton_tests::Server;
use baton_tests::models::fixture;
use serde_json::Value;

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";
const SCORE: &str = "/v1/score";
const MINI_LM: &str = "sentence-transformers/all-MiniLM-L6-v2";
const RERANKER: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";

/// A name with a slash is the hub's, and the server fetches it.
fn model(name: &str) -> PathBuf {
    if name.contains('/') { name.into() } else { fixture("pooling").join(name) }
}

async fn serve(name: &str, flags: &str) -> Server {
    Server::serve(model(name), flags).await
}

/// Of an answer's `data`, which has to be in order.
fn each<T: serde::de::DeserializeOwned>(answer: &Value, key: &str) -> Vec<T> {
    let items = answer["data"].as_array().unwrap().iter().enumerate();
    let value = |(index, item): (usize, &Value)| {
        assert_eq!(item["index"], index);
        serde_json::from_value(item[key].clone()).unwrap()
    };
    items.map(value).collect()
}

async fn embed(server: &Server, body: Value) -> Vec<Vec<f32>> {
    each(&server.http.call(EMBEDDINGS, &body).await, "embedding")
}

async fn score(server: &Server, body: Value) -> Vec<f32> {
    each(&server.http.call(SCORE, &body).await, "score")
}

/// Distinct, and of many lengths up to about 80 bytes.
fn texts(count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{index} {}", "people in a".repeat(index * 5 % 7))).collect()
}
