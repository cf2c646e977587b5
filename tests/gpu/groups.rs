//! Two ranks on one card, with real NCCL and real graphs. It shows that they are right, not how
//! fast they are.

use baton_tests::groups::{Device, Fault, check_failover, check_uneven_load};

/// Its five experts do not divide evenly.
const MODEL: &str = "mixtral";

#[tokio::test]
async fn two_ranks_give_one_workers_tokens_under_uneven_load() {
    check_uneven_load(Device::Gpu, MODEL, (2, true), 2000).await;
}

/// Each of its experts has packed weights with their own order of columns.
#[tokio::test]
async fn two_ranks_share_quantized_experts() {
    check_uneven_load(Device::Gpu, "gptq-moe", (2, true), 100).await;
}

/// The first routes by groups of experts, and the second has sparse attention.
#[tokio::test]
async fn two_ranks_share_the_experts_of_latent_models() {
    for model in ["deepseek-v3", "glm-5"] {
        check_uneven_load(Device::Gpu, model, (2, true), 100).await;
    }
}

#[tokio::test]
async fn streams_outlive_a_killed_rank_and_the_group_serves_again() {
    check_failover(Device::Gpu, MODEL, 1, Fault::Death).await;
}
