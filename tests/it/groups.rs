//! Data-parallel groups of CPU ranks.

use std::time::{Duration, Instant};

use baton_cluster::members::LEASE_TTL;
use baton_proto::v1::DescribeWorkerRequest;
use baton_tests::groups::{
    Device, Direct, Fault, Group, Streams, check_failover, check_uneven_load, request, status,
};
use baton_tests::grpc::greedy;
use baton_tests::models::{fixture, tiny};
use baton_tests::{Server, assert_contains, eventually};
use futures::future::join_all;
use tokio::time::sleep;

/// Enough for two ranks to swap their parts.
const GRAPH_STEPS: u64 = 250;

#[tokio::test]
async fn two_ranks_with_five_experts_give_one_workers_tokens() {
    check_uneven_load(Device::Cpu, "mixtral", (2, true), GRAPH_STEPS).await;
}

#[tokio::test]
async fn three_ranks_with_sixteen_experts_give_one_workers_tokens() {
    check_uneven_load(Device::Cpu, "qwen3-moe", (3, true), GRAPH_STEPS).await;
}

#[tokio::test]
async fn four_ranks_with_seven_experts_give_one_workers_tokens() {
    check_uneven_load(Device::Cpu, "granite-moe", (4, true), GRAPH_STEPS).await;
}

#[tokio::test]
async fn ranks_that_share_nothing_still_step_together() {
    check_uneven_load(Device::Cpu, "llama", (2, false), GRAPH_STEPS).await;
}

#[tokio::test]
async fn streams_outlive_a_killed_rank_and_the_group_serves_again() {
    check_failover(Device::Cpu, "mixtral", 0, Fault::Death).await;
}

#[tokio::test]
async fn streams_outlive_a_frozen_rank_and_the_group_serves_again() {
    check_failover(Device::Cpu, "mixtral", 1, Fault::Freeze).await;
}

#[tokio::test]
async fn a_rank_that_is_told_to_stop_waits_for_the_streams_of_the_others() {
    let group = Group::new(Device::Cpu, "mixtral", 2, "").await;
    let mut ranks = group.form().await;
    let gateway = group.cluster.gateway(2, "").await;
    let streams = Streams::on(Device::Cpu, &gateway, &ranks[..1]).await;
    let other = Direct::begin(&ranks[0], &request(0, 10, 500)).await;

    ranks[1].process.signal("TERM");
    ranks[0].process.wait_for_line("another rank of the group is stopping").await;
    let (_, (tokens, _)) = tokio::join!(streams.finish(), other.finish());
    assert_eq!(tokens.len(), 500);
    assert!(ranks[1].process.wait().await.success());

    ranks[1] = group.rank(1, "").await;
    group.until_ready(&mut ranks).await;
    assert_eq!(Direct::run(&ranks[0], &request(0, 10, 5)).await, tokens[..5]);
}

#[tokio::test]
async fn a_group_is_routed_to_only_once_its_ranks_match() {
    let group = Group::new(Device::Cpu, "mixtral", 2, "").await;
    let gateway = group.cluster.gateway(0, "").await;
    let problem = async |rank: &Server, fragment: &str| {
        eventually(fragment, async || {
            let described =
                rank.grpc.debug().describe_worker(DescribeWorkerRequest::default()).await;
            described.ok()?.into_inner().problem.contains(fragment).then_some(())
        })
        .await;
        assert!(!rank.is_ready().await);
        assert_eq!(gateway.grpc.describe_cluster().await.workers, []);
    };
    let first = group.rank(0, "").await;
    problem(&first, "waiting for rank 1").await;
    let stranger = group.rank(1, "--data-parallel-group another").await;
    problem(&stranger, "waiting for rank 0").await;

    for (flags, fragment) in [
        ("--max-num-seqs 8", r#"--max-num-seqs is "8" on rank 1"#),
        ("--enforce-eager", r#"--enforce-eager is "true" on rank 1"#),
        ("--kv-cache-dtype bf16", "--kv-cache-dtype"),
    ] {
        let misfit = group.rank(1, flags).await;
        problem(&first, fragment).await;
        problem(&misfit, "start every rank with the same").await;
    }

    let mut ranks = [first, group.rank(1, "--kv-cache-tokens 1024").await];
    group.until_ready(&mut ranks).await;
    gateway.wait_for_workers(2).await;
    assert_eq!(gateway.grpc.generate(greedy("abc", 3)).await.unwrap().token_ids.len(), 3);
}

#[tokio::test]
async fn a_healthy_group_outlasts_etcd() {
    let mut group = Group::new(Device::Cpu, "mixtral", 2, "").await;
    let ranks = group.form().await;
    let (before, request) = (status(&ranks[0]).await, request(0, 10, 5));
    let want = Direct::run(&ranks[0], &request).await;

    group.cluster.etcd.stop();
    let stopped = Instant::now();
    while stopped.elapsed() < LEASE_TTL + Duration::from_secs(2) {
        assert_eq!(Direct::run(&ranks[1], &request).await, want);
        sleep(Duration::from_secs(2)).await;
    }
    group.cluster.etcd.restart().await;
    let gateway = group.cluster.gateway(2, "").await;
    assert_eq!(gateway.grpc.generate(greedy("abc", 3)).await.unwrap().token_ids.len(), 3);
    assert_eq!(status(&ranks[0]).await, before);
}

#[tokio::test]
async fn serve_runs_a_whole_group_without_etcd() {
    let flags = "--data-parallel-size 3 --enable-expert-parallel";
    let (mut group, solo) = tokio::join!(
        Server::serve(fixture("mixtral"), flags),
        Server::serve(fixture("mixtral"), "--threads 1")
    );
    group.wait_for_workers(3).await;
    let answers = async |server: &Server| {
        let ask = |prompt| server.grpc.generate(greedy(prompt, 40));
        let answers = join_all(["one", "two", "three", "four", "five", "six"].map(ask)).await;
        answers.into_iter().map(|answer| answer.unwrap().token_ids).collect::<Vec<_>>()
    };
    assert_eq!(answers(&group).await, answers(&solo).await);

    let request = DescribeWorkerRequest { worker: "local-2".into() };
    let last = group.grpc.debug().describe_worker(request).await.unwrap().into_inner();
    assert_eq!(last.group.map(|it| (it.rank, it.size, it.epoch)), Some((2, 3, 1)));
    assert!(group.http.metric(r#"baton_steps_total{mode="uniform"}"#).await > last.steps as f64);
    group.process.signal("TERM");
    assert!(group.process.wait().await.success());
}

#[tokio::test]
async fn a_dense_model_has_no_experts_to_share() {
    let flags = "--port 0 --grpc-port 0 --data-parallel-size 2 --enable-expert-parallel";
    let mut process = Server::spawn(tiny(), flags);
    assert!(!process.wait().await.success());
    assert_contains(&process.log(), "this one has no experts");
}
