//! What `/v1/messages` does that the SDKs do not show.

use baton_tests::http::MESSAGES;
use baton_tests::models::tiny;
use baton_tests::{Server, assert_contains};
use serde_json::{Value, json};

use crate::ask;

#[tokio::test]
async fn an_agents_habits_are_accepted_and_its_max_tokens_may_exceed_the_context() {
    let server = Server::serve(tiny(), "--max-model-len 64").await;
    let block = json!([{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]);
    let habits = json!({
        "max_tokens": 32000, "ignore_eos": true, "metadata": {"user_id": "u"}, "tools": [],
        "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"},
    });
    let reply = (server.http.post("/v1/messages?beta=true").json(&ask(block, habits)))
        .header("anthropic-version", "2023-06-01")
        .header("anthropic-beta", "one-2025-01-01,other-2026-01-01");
    let reply = reply.send().await.unwrap();
    let id = format!("msg_{}", reply.headers()["request-id"].to_str().unwrap());
    let message: Value = reply.json().await.unwrap();
    assert_eq!(message["id"], id);
    assert_eq!(message["stop_reason"], "model_context_window_exceeded");
    let tokens = ["input_tokens", "output_tokens"].map(|it| message["usage"][it].as_u64().unwrap());
    assert_eq!(tokens[0] + tokens[1], 64);
}

#[tokio::test]
async fn every_layer_refuses_with_anthropics_error_body() {
    let folder = tempfile::TempDir::new().unwrap();
    let keys = folder.path().join("keys.json");
    let entries = json!([{"name": "a", "key": "k"}, {"name": "b", "key": "full", "max_concurrent_requests": 0}]);
    std::fs::write(&keys, json!({"keys": entries}).to_string()).unwrap();
    let flags = format!("--max-model-len 64 --api-keys-file {}", keys.display());
    let server = Server::serve(tiny(), &flags).await;
    let post = |path, key| server.http.post(path).header("x-api-key", key);
    let hi = ask("Hi", json!({"max_tokens": 1}));
    let long = ask("a".repeat(64), json!({"max_tokens": 1}));

    let invalid = "invalid_request_error";
    for (request, status, kind, fragment) in [
        (server.http.post(MESSAGES), 401, "authentication_error", "x-api-key"),
        (post("/v1/messages/count_tokens", "wrong"), 401, "authentication_error", "wrong"),
        (post(MESSAGES, "k").body("{"), 400, invalid, "JSON"),
        (post(MESSAGES, "k").json(&long), 400, invalid, "prompt is too long"),
        (post(MESSAGES, "k").body(vec![b' '; (32 << 20) + 1]), 413, "request_too_large", "32 MiB"),
        (post(MESSAGES, "full").json(&hi), 429, "rate_limit_error", "limit"),
        (post("/v1/messages/batches", "k"), 404, "not_found_error", "no route"),
        (server.http.get(MESSAGES).bearer_auth("k"), 405, invalid, "GET"),
    ] {
        let reply = request.send().await.unwrap();
        assert_eq!(reply.status(), status, "{fragment}");
        assert_eq!(reply.headers().contains_key("retry-after"), status == 429);
        let body: Value = reply.json().await.unwrap();
        let message = body["error"]["message"].as_str().unwrap();
        assert_contains(message, fragment);
        assert_eq!(body, json!({"type": "error", "error": {"type": kind, "message": message}}));
    }
}
