//! Speculation changes no answer on a GPU.

use baton_conformance::Fixture;
use baton_tests::drafters::{check_self_drafting, check_shorter_context};
use baton_tests::models::fixture;
use baton_tests::speculation::{check_same_answers, drafters};
use serde_json::json;

const FLAGS: &str = "--device cuda --deterministic";

#[tokio::test]
async fn no_drafter_changes_an_answer_of_a_tiny_model() {
    for drafter in drafters() {
        check_same_answers(&fixture(drafter.target), &drafter.config, FLAGS).await;
    }
}

#[tokio::test]
async fn no_drafter_changes_an_answer_of_smollm2() {
    let model = Fixture::smollm2().folder;
    let own_drafts = json!({"method": "draft_model", "model": model});
    for config in [json!({"method": "ngram"}), json!({"method": "lookahead"}), own_drafts] {
        check_same_answers(&model, &config, FLAGS).await;
    }
}

#[tokio::test]
async fn a_tiny_model_accepts_every_draft_of_its_own() {
    check_self_drafting(&fixture("qwen3"), FLAGS).await;
    check_shorter_context(&fixture("llama"), FLAGS).await;
}
