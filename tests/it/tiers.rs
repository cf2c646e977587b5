//! The prefix cache in host memory and on disk, on the CPU.

use baton_tests::groups::Device;
use baton_tests::handoff::{
    Counts, Pools, SMALL_STEPS, answer, computed, fresh, seeded, until_handing_off,
};
use baton_tests::models::{fixture, tiny};
use baton_tests::speculation::pinned;
use baton_tests::tiers::{check_disk_tier, check_host_tier, check_hung_disk};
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
async fn a_disk_that_hangs_is_a_miss() {
    check_hung_disk(Device::Cpu, &fixture("llama")).await;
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
async fn a_prefill_worker_hands_off_a_prompt_that_comes_from_its_tier() {
    let pools =
        Pools::new(Device::Cpu, tiny(), &format!("{SMALL_STEPS} --kv-cache-tokens 512")).await;
    let (solo, gateway, prefill, generation) = tokio::join!(
        pools.solo(),
        pools.gateway(),
        pools.worker("prefill", "--kv-offloading-size 0.1"),
        pools.worker("generation", ""),
    );
    until_handing_off(&gateway, &[&generation]).await;
    let (before, remote) = (Counts::of(&generation).await, computed(&prefill).await);

    let prompts = [(); 3].map(|()| seeded(fresh(401, 8)));
    for prompt in prompts.iter().chain(&prompts) {
        assert_eq!(answer(&gateway, prompt).await, answer(&solo, prompt).await);
        tokio::join!(prefill.wait_until_idle(), generation.wait_until_idle());
    }
    let gained = before.gained(&generation).await;
    assert_eq!((gained.ok, gained.fallback), (6, 0));
    assert_eq!(computed(&prefill).await - remote, 3 * (401 + 1));
}

#[tokio::test]
async fn the_ranks_of_a_process_share_the_default_size_of_a_folder() {
    let capacity = async |ranks: u32| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        let flags = format!("--data-parallel-size {ranks} --kv-offloading-dir {path}");
        let server = Server::serve(tiny(), &flags).await;
        server.http.metric(r#"baton_kv_offload_capacity_bytes{tier="disk"}"#).await
    };
    let (alone, together) = tokio::join!(capacity(1), capacity(3));
    // Other programs change the free space meanwhile.
    assert!((0.5..2.0).contains(&(together / alone)), "{alone} and {together}");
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
