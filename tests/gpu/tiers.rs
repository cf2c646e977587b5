//! The prefix cache in host memory and on disk.

use baton_tests::groups::Device;
use baton_tests::models::fixture;
use baton_tests::tiers::{check_disk_tier, check_host_tier, check_hung_disk};

#[tokio::test]
async fn conversations_come_back_from_host_memory_with_the_same_bits() {
    for model in ["llama", "gemma4", "qwen3.5"] {
        check_host_tier(Device::Gpu, &fixture(model), "").await;
    }
}

#[tokio::test]
async fn the_disk_survives_a_kill_and_a_damaged_file_is_a_miss() {
    check_disk_tier(Device::Gpu, &fixture("qwen3.5")).await;
}

#[tokio::test]
async fn a_disk_that_hangs_is_a_miss() {
    check_hung_disk(Device::Gpu, &fixture("llama")).await;
}
