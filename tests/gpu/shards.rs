//! Tensor parallelism, with every shard on one card.

use baton_tests::groups::Device;
use baton_tests::models::fixture;
use baton_tests::shards::{check_command, check_failover, check_group, check_hand_off, sized};
use baton_tests::tiers::check_host_tier;

#[tokio::test]
async fn two_shards_hand_off_to_one_over_grpc() {
    check_hand_off(Device::Gpu, "llama", [2, 1], "grpc").await;
}

#[tokio::test]
async fn two_shards_hand_off_a_state_to_four_over_nccl() {
    check_hand_off(Device::Gpu, "qwen3-next", [2, 4], "nccl").await;
}

#[tokio::test]
async fn a_stream_fails_over_from_two_shards_to_one() {
    check_failover(Device::Gpu).await;
}

#[tokio::test]
async fn the_ranks_of_a_group_may_be_sharded() {
    check_group(Device::Gpu, "qwen3-moe").await;
}

#[tokio::test]
async fn shards_use_the_host_tier() {
    check_host_tier(Device::Gpu, &fixture("llama"), &sized(Device::Gpu, 2)).await;
}

#[tokio::test]
async fn one_command_compares_the_sizes() {
    check_command(Device::Gpu).await;
}
