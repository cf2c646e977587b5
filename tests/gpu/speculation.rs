//! Speculation changes no answer on a GPU.

use baton_conformance::Fixture;
use baton_tests::drafters::{check_self_drafting, check_shorter_context};
use baton_tests::models::fixture;
use baton_tests::speculation::{check_same_answers, drafters};
use serde_json::json;

const FLAGS: &str = "--device cuda --deterministic";

async fn check_tiny(method: &str) {
    let drafter =
        drafters().into_iter().find(|drafter| drafter.config["method"] == method).unwrap();
    check_same_answers(&fixture(drafter.target), &drafter.config, FLAGS).await;
}

#[tokio::test]
async fn ngram_changes_no_answer() {
    check_tiny("ngram").await;
}

#[tokio::test]
async fn lookahead_changes_no_answer() {
    check_tiny("lookahead").await;
}

#[tokio::test]
async fn a_draft_model_changes_no_answer() {
    check_tiny("draft_model").await;
}

#[tokio::test]
async fn eagle3_changes_no_answer() {
    check_tiny("eagle3").await;
}

#[tokio::test]
async fn mtp_changes_no_answer() {
    check_tiny("mtp").await;
}

#[tokio::test]
async fn mtp_changes_no_answer_of_a_hybrid_model() {
    let config = json!({"method": "mtp", "num_speculative_tokens": 3});
    check_same_answers(&fixture("qwen3.5"), &config, FLAGS).await;
}

#[tokio::test]
async fn mtp_changes_no_answer_of_a_latent_model() {
    let config = json!({"method": "mtp", "num_speculative_tokens": 3});
    check_same_answers(&fixture("glm-5"), &config, FLAGS).await;
}

#[tokio::test]
async fn ngram_and_lookahead_change_no_answer_of_smollm2() {
    for method in ["ngram", "lookahead"] {
        check_same_answers(&Fixture::smollm2().folder, &json!({"method": method}), FLAGS).await;
    }
}

#[tokio::test]
async fn its_own_drafts_change_no_answer_of_smollm2() {
    let model = Fixture::smollm2().folder;
    check_same_answers(&model, &json!({"method": "draft_model", "model": model}), FLAGS).await;
}

#[tokio::test]
async fn a_tiny_model_accepts_every_draft_of_its_own() {
    check_self_drafting(&fixture("qwen3"), FLAGS).await;
    check_shorter_context(&fixture("llama"), FLAGS).await;
}
