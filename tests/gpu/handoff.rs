//! A prefill worker and a generation worker on one card.

use baton_tests::groups::Device;
use baton_tests::handoff::{check_boundaries, check_lost_prefill_worker};
use baton_tests::models::tiny;

#[tokio::test]
async fn a_hand_off_over_grpc_gives_one_workers_tokens() {
    check_boundaries(Device::Gpu, &tiny(), "", "grpc").await;
}

#[tokio::test]
async fn a_hand_off_over_nccl_gives_one_workers_tokens() {
    check_boundaries(Device::Gpu, &tiny(), "", "nccl").await;
}

#[tokio::test]
async fn fp8_pages_are_handed_off_too() {
    check_boundaries(Device::Gpu, &tiny(), "--kv-cache-dtype fp8", "grpc").await;
}

#[tokio::test]
async fn requests_outlive_a_lost_prefill_worker_over_grpc() {
    check_lost_prefill_worker(Device::Gpu, &tiny(), "grpc").await;
}

#[tokio::test]
async fn requests_outlive_a_lost_prefill_worker_over_nccl() {
    check_lost_prefill_worker(Device::Gpu, &tiny(), "nccl").await;
}
