//! Models with latent and sparse attention, on the CPU. `families` has their other checks.

use baton_tests::groups::{Device, Fault, check_failover};
use baton_tests::models::fixture;
use baton_tests::speculation::check_same_answers;
use baton_tests::tiers::{check_disk_tier, check_host_tier};
use serde_json::json;

#[tokio::test]
async fn a_prediction_layer_changes_no_answer() {
    for model in ["deepseek-v3", "glm-5"] {
        let config = json!({"method": "mtp", "num_speculative_tokens": 3});
        check_same_answers(&fixture(model), &config, "--threads 1").await;
    }
}

#[tokio::test]
async fn latents_and_an_indexers_keys_come_back_from_the_tiers() {
    check_host_tier(Device::Cpu, &fixture("glm-5"), "").await;
    check_disk_tier(Device::Cpu, &fixture("deepseek-v32")).await;
}

#[tokio::test]
async fn streams_of_a_latent_model_outlive_a_killed_rank() {
    check_failover(Device::Cpu, "deepseek-v3", 0, Fault::Death).await;
}
