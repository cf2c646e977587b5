//! The prefix cache in host memory and on disk, on the CPU.

use baton_tests::groups::Device;
use baton_tests::handoff::{computed, fresh, seeded};
use baton_tests::models::{fixture, tiny};
use baton_tests::speculation::pinned;
use baton_tests::tiers::{check_disk_tier, check_host_tier};
use baton_tests::{Cluster, Server, assert_contains};
use serde_json::json;

#[tokio::test]
async fn conversations_come_back_from_host_memory_with_the_same_bits() {
    let eagle = pinned(&json!({"method": "eagle3", "model": fixture("llama-eagle3")}));
    for (model, flags) in [("llama", eagle.as_str()), ("gemma4", ""), ("qwen3.5", "")] {
        check_host_tier(Device::Cpu, &fixture(model), flags).await;
    }
}

#[tokio::test]
async fn the_disk_survives_a_kill_and_a_damaged_file_is_a_miss() {
    check_disk_tier(Device::Cpu, &fixture("qwen3.5")).await;
}

#[tokio::test]
async fn a_gateway_sends_a_prompt_to_the_worker_whose_tier_has_it() {
    let (cluster, flags) =
        (Cluster::start().await, "--kv-cache-tokens 512 --kv-offloading-size 0.1");
    let (first, second) =
        tokio::join!(cluster.worker(tiny(), flags), cluster.worker(tiny(), flags));
    let gateway = cluster.gateway(2, "").await;
    // With an odd number, going round would send each prompt to the other worker the second time.
    let prompts = [(); 7].map(|()| seeded(fresh(401, 1)));
    for prompt in prompts.iter().chain(&prompts) {
        gateway.grpc.generate(prompt.clone()).await.unwrap();
        tokio::join!(first.wait_until_idle(), second.wait_until_idle());
    }
    assert_eq!(computed(&first).await + computed(&second).await, 7 * (401 + 1));
}

#[tokio::test]
async fn a_tier_that_cannot_work_is_refused_at_the_start() {
    let refusals = [
        ("--kv-offloading-size 1000000", "this process can have only"),
        ("--kv-offloading-size=-1", "expected a number of GiB"),
        ("--kv-offloading-size 0.1 --no-enable-prefix-caching", "extend the prefix cache"),
        ("--kv-offloading-dir /dev/null/cache", "cannot use --kv-offloading-dir /dev/null/cache"),
        ("--kv-offloading-dir-size 1", "--kv-offloading-dir <PATH>"),
    ];
    for (flags, message) in refusals {
        let mut process = Server::spawn(tiny(), &format!("--port 0 --grpc-port 0 {flags}"));

        assert!(!process.wait().await.success(), "{flags}");
        assert_contains(&process.log(), message);
    }
}
