//! Drafters that are models. `speculation` shows that none of them changes an answer.

use baton_tests::drafters::{check_self_drafting, check_shorter_context};
use baton_tests::models::{fixture, tiny};
use baton_tests::{Server, assert_contains};
use serde_json::json;

#[tokio::test]
async fn a_model_accepts_every_draft_of_its_own() {
    check_self_drafting(&fixture("qwen3"), "--threads 1").await;
}

#[tokio::test]
async fn a_model_with_windows_and_shared_kv_accepts_every_draft_of_its_own() {
    check_self_drafting(&fixture("gemma4-small"), "--threads 1").await;
}

#[tokio::test]
async fn a_draft_model_stops_at_the_end_of_its_shorter_context() {
    check_shorter_context(&tiny(), "--threads 1").await;
}

#[tokio::test]
async fn a_drafter_that_does_not_fit_is_refused_at_start_with_the_reason() {
    let named = |method: &str, model: &str| json!({"method": method, "model": fixture(model)});
    for (model, config, reason) in [
        ("llama", named("draft_model", "qwen2"), "vocabulary size is 328 and the model's is 320"),
        (
            "llama",
            named("draft_model", "mimo-eagle3"),
            "\"LlamaForCausalLMEagle3\" is not supported",
        ),
        ("llama3", named("eagle3", "mimo-eagle3"), "hidden size is 64 and the model's is 96"),
        ("llama", named("eagle3", "mimo-eagle3"), "the states that enter layers [-1, 1, 2]"),
        ("llama", named("eagle3", "llama"), "an EAGLE-3 head is one dense layer"),
        ("llama", json!({"method": "mtp"}), "has no multi-token prediction layer"),
        ("qwen3.5", json!({"method": "lookahead"}), "lookahead's guesses branch"),
        ("llama", named("draft_model", "qwen3.5"), "a draft_model cannot have recurrent layers"),
    ] {
        let flags = format!("--port 0 --grpc-port 0 --speculative-config {config}");
        let mut process = Server::spawn(fixture(model), &flags);
        assert_eq!(process.wait().await.code(), Some(1));
        assert_contains(&process.log(), "cannot use the drafter of --speculative-config");
        assert_contains(&process.log(), reason);
    }
}
