//! Workers of different tensor-parallel sizes as real processes: the checks that run on every device.

use std::slice;

use futures::future::join_all;

use crate::groups::{Device, Direct, Group, Streams, compare_streams, request};
use crate::handoff::{Counts, PAGE, Pools, SMALL_STEPS, answer, fresh, seeded, until_handing_off};
use crate::models::fixture;
use crate::{Cluster, assert_contains, baton, run_client};

const SMALL_POOL: &str = "--max-num-seqs 12 --kv-cache-tokens 16384 --max-model-len 2048";

/// The flags for `size` shards, which on a GPU all share the first card.
pub fn sized(device: Device, size: usize) -> String {
    let gpus = format!("cuda:{}", vec!["0"; size].join(","));
    let device = if device == Device::Gpu { &gpus } else { "cpu" };
    format!("--device {device} --tensor-parallel-size {size}")
}

/// A prefill worker of one size feeds a generation worker of another, which uses the pages.
pub async fn check_hand_off(device: Device, model: &str, sizes: [usize; 2], transport: &str) {
    let pools = Pools::new(device, fixture(model), SMALL_STEPS).await;
    let flags = sizes.map(|size| format!("{} --kv-transport {transport}", sized(device, size)));
    let (solo, gateway, _prefill, generation) = tokio::join!(
        pools.solo(),
        pools.gateway(),
        pools.worker("prefill", &flags[0]),
        pools.worker("generation", &flags[1]),
    );
    device.stage("a hand-off works", until_handing_off(&gateway, &[&generation])).await;
    // Eight tokens past a page, which is as far as a recurrent state's snapshot must lie back.
    for len in [PAGE + 8, 20 * PAGE + 8] {
        let (request, before) = (seeded(fresh(len, 20)), Counts::of(&generation).await);
        assert_eq!(answer(&gateway, &request).await, answer(&solo, &request).await, "{len}");
        let gained = before.gained(&generation).await;
        assert_eq!((gained.ok, gained.fallback, gained.computed), (1, 0, 8 + 1), "{len}");
        assert_eq!(gained.nccl_bytes > 0, transport == "nccl");
    }
}

/// The streams of a killed worker of size 2 go on unchanged on one of size 1.
pub async fn check_failover(device: Device) {
    let (cluster, model) = (Cluster::start().await, fixture("llama"));
    let flags = [2, 1].map(|size| format!("{SMALL_POOL} {}", sized(device, size)));
    let workers = async {
        tokio::join!(cluster.worker(&model, &flags[0]), cluster.worker(&model, &flags[1]))
    };
    let (sharded, _whole) = device.stage("both workers are ready", workers).await;
    let gateway = cluster.gateway(2, "").await;

    let streams = Streams::on(device, &gateway, slice::from_ref(&sharded)).await;
    sharded.process.signal("KILL");
    let (tokens, _) = device.stage("the streams are over", streams.finish()).await;
    assert!(gateway.http.metric("baton_failovers_total").await >= 1.0);
    compare_streams(&gateway, tokens).await;
}

/// Two ranks of two shards each share the experts, and give one whole worker's bits. They do so again after
/// one rank has been replaced.
pub async fn check_group(device: Device, model: &str) {
    let group = Group::new(device, model, 2, SMALL_POOL).await;
    let flags = sized(device, 2);
    let start = join_all((0..2).map(|rank| group.rank(rank, &flags)));
    let (mut ranks, whole) = tokio::join!(start, group.outsider());
    for round in 0..2 {
        group.until_ready(&mut ranks).await;
        let compare = async |(rank, seed)| {
            let request = request(seed, 20 + 30 * seed, 6);
            assert_eq!(Direct::run(rank, &request).await, Direct::run(&whole, &request).await);
        };
        let both = join_all(ranks.iter().zip(2 * round..).map(compare));
        device.stage("both ranks have answered", both).await;
        if round == 0 {
            ranks[1].process.signal("KILL");
            ranks[1] = group.rank(1, &flags).await;
        }
    }
}

pub async fn check_command(device: Device) {
    let line = format!("check-shards {} {}", fixture("qwen3-moe").display(), sized(device, 4));
    let report = run_client(&mut baton(line.split(' '))).await;
    assert_contains(&report, "the reference");
    assert_eq!(report.matches("the same").count(), 2, "{report}");
}
