//! Tensor parallelism on the CPU.

use baton_tests::groups::Device;
use baton_tests::models::fixture;
use baton_tests::shards::{check_command, check_failover, check_group, check_hand_off, sized};
use baton_tests::speculation::pinned;
use baton_tests::tiers::check_host_tier;
use baton_tests::{Server, assert_contains};
use serde_json::json;

#[tokio::test]
async fn pages_and_states_are_handed_off_between_sizes() {
    for (model, sizes) in [("llama", [2, 1]), ("gemma4-moe", [1, 2]), ("qwen3-next", [2, 4])] {
        check_hand_off(Device::Cpu, model, sizes, "grpc").await;
    }
}

#[tokio::test]
async fn a_stream_fails_over_from_two_shards_to_one() {
    check_failover(Device::Cpu).await;
}

#[tokio::test]
async fn the_ranks_of_a_group_may_be_sharded() {
    check_group(Device::Cpu, "qwen3-moe").await;
}

#[tokio::test]
async fn shards_speculate_and_use_the_host_tier() {
    let eagle = pinned(&json!({"method": "eagle3", "model": fixture("llama-eagle3")}));
    let flags = format!("{eagle} {}", sized(Device::Cpu, 2));
    check_host_tier(Device::Cpu, &fixture("llama"), &flags).await;
}

#[tokio::test]
async fn one_command_compares_the_sizes() {
    check_command(Device::Cpu).await;
}

#[tokio::test]
async fn a_size_that_cannot_work_is_refused_at_the_start() {
    for (flags, message) in [
        ("-tp 3", "it has 4 attention heads; the sizes that work are 1, 2, 4, 8"),
        ("--tensor-parallel-size 16", "at most 8 shards"),
        ("--tensor-parallel-size 0", "--tensor-parallel-size <COUNT>"),
    ] {
        let mut process =
            Server::spawn(fixture("llama"), &format!("--port 0 --grpc-port 0 {flags}"));
        assert!(!process.wait().await.success(), "{flags}");
        assert_contains(&process.log(), message);
    }
}
