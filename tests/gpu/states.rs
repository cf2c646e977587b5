//! Models with a recurrent state.

use baton_tests::groups::{Device, Fault, check_failover};
use baton_tests::models::fixture;
use baton_tests::states::{check_hand_off, check_preemption, check_sessions, check_snapshots};

#[tokio::test]
async fn a_snapshot_saves_the_prompt_and_changes_no_bit() {
    check_snapshots(Device::Gpu, &fixture("qwen3.5"), "").await;
    check_snapshots(Device::Gpu, &fixture("nemotron-h"), "").await;
}

#[tokio::test]
async fn a_session_goes_on_from_its_snapshots_and_changes_no_bit() {
    check_sessions(Device::Gpu, &fixture("qwen3.5"), "").await;
}

#[tokio::test]
async fn a_preemption_changes_no_bit() {
    check_preemption(Device::Gpu, &fixture("qwen3.5"), "").await;
}

#[tokio::test]
async fn a_state_is_handed_off_over_grpc() {
    check_hand_off(Device::Gpu, &fixture("qwen3.5"), "", "grpc").await;
}

#[tokio::test]
async fn a_state_is_handed_off_over_nccl() {
    check_hand_off(Device::Gpu, &fixture("nemotron-h"), "", "nccl").await;
}

#[tokio::test]
async fn streams_of_a_hybrid_model_outlive_a_killed_rank() {
    check_failover(Device::Gpu, "qwen3.5-moe", 0, Fault::Death).await;
}
