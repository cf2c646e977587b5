//! Models with a recurrent state, on the CPU.

use baton_tests::groups::{Device, Fault, check_failover};
use baton_tests::models::fixture;
use baton_tests::speculation::{check_same_answers, pinned};
use baton_tests::states::{check_hand_off, check_preemption, check_sessions, check_snapshots};
use serde_json::json;

fn ngrams() -> String {
    pinned(&json!({"method": "ngram", "prompt_lookup_min": 1}))
}

#[tokio::test]
async fn a_snapshot_saves_the_prompt_and_changes_no_bit() {
    check_snapshots(Device::Cpu, &fixture("qwen3.5"), "").await;
    check_snapshots(Device::Cpu, &fixture("nemotron-h"), &ngrams()).await;
}

#[tokio::test]
async fn a_session_goes_on_from_its_snapshots_and_changes_no_bit() {
    check_sessions(Device::Cpu, &fixture("qwen3.5"), &pinned(&json!({"method": "mtp"}))).await;
    check_sessions(Device::Cpu, &fixture("nemotron-h"), "").await;
}

#[tokio::test]
async fn a_prediction_layer_changes_no_answer() {
    for model in ["qwen3.5", "nemotron-h"] {
        let config = json!({"method": "mtp", "num_speculative_tokens": 3});
        check_same_answers(&fixture(model), &config, "--threads 1").await;
    }
}

#[tokio::test]
async fn a_preemption_changes_no_bit() {
    check_preemption(Device::Cpu, &fixture("qwen3.5"), &ngrams()).await;
    check_preemption(Device::Cpu, &fixture("nemotron-h"), "").await;
}

#[tokio::test]
async fn a_hand_off_brings_the_state_and_changes_no_bit() {
    check_hand_off(Device::Cpu, &fixture("qwen3.5"), "", "grpc").await;
    check_hand_off(Device::Cpu, &fixture("nemotron-h"), "--no-enable-prefix-caching", "grpc").await;
}

#[tokio::test]
async fn streams_of_a_hybrid_model_outlive_a_killed_rank() {
    check_failover(Device::Cpu, "qwen3.5-moe", 0, Fault::Death).await;
}
