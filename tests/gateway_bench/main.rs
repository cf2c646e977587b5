//! What one gateway process costs, in front of a worker whose executor takes no time.
//! `cargo xtask gateway-bench` runs this.

mod measures;
mod worker;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::{self, Command};
use std::time::Duration;

use baton_tests::models::tiny;
use baton_tests::usage::status_field;
use baton_tests::{Cluster, Process, Server, under};
use clap::{Parser, value_parser};

use crate::worker::IdleWorker;

#[derive(Parser)]
#[command(bin_name = "cargo xtask gateway-bench")]
struct Options {
    /// The folder of a model, for its tokenizer [default: a tiny one]
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
    /// The gateway's cores; all else keeps to the others [default: the first two]
    #[arg(long, value_delimiter = ',')]
    cores: Vec<u32>,
    /// How long tokens are relayed, and how long streams are held open
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..=60))]
    seconds: u64,
    /// Streams that are held open
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u32).range(256..=20_000))]
    streams: u32,
    /// The connections that they share
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(5..=20_000))]
    connections: u32,
    /// First tokens that are timed on each path
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..=100_000))]
    samples: u32,
}

fn main() {
    let options = Options::parse();
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    // Before the runtime, whose threads inherit the cores and are as many.
    let cores = share_cores(&options.cores);
    tokio::runtime::Runtime::new().unwrap().block_on(run(options, &cores));
}

/// Leaves the gateway's cores if there are others, and returns them as a list for `taskset`.
fn share_cores(wanted: &[u32]) -> String {
    let allowed = status_field(process::id(), "Cpus_allowed_list");
    let ranges = allowed.split(',').map(|range| range.split_once('-').unwrap_or((range, range)));
    let allowed: BTreeSet<u32> =
        ranges.flat_map(|(first, last)| first.parse().unwrap()..=last.parse().unwrap()).collect();
    let gateway: BTreeSet<u32> = match wanted {
        [] => allowed.iter().copied().take(2).collect(),
        wanted => wanted.iter().copied().collect(),
    };
    assert!(gateway.is_subset(&allowed), "--cores has to be among {allowed:?}");
    let list = |cores: &BTreeSet<u32>| Vec::from_iter(cores.iter().map(u32::to_string)).join(",");
    let (others, gateway) = (list(&(&allowed - &gateway)), list(&gateway));
    if others.is_empty() {
        println!("The gateway shares cores {gateway} with the clients and the worker");
    } else {
        let mut taskset = Command::new("taskset");
        taskset.args(["--pid", "--cpu-list", &others, &process::id().to_string()]);
        assert!(taskset.output().expect("taskset starts").status.success(), "{taskset:?} failed");
        println!("The gateway has cores {gateway}; the clients and the worker have {others}");
    }
    gateway
}

async fn run(options: Options, cores: &str) {
    let (cluster, model) = (Cluster::start().await, options.model.clone().unwrap_or_else(tiny));
    let worker = IdleWorker::start(&model, options.streams, &cluster.etcd.url()).await;
    let mut command = under(&["taskset", "--cpu-list", cores], &cluster.command("gateway", ""));
    let gateway = Server::ready(Process::spawn(&mut command)).await;

    measures::first_token(&gateway, &worker, options.samples).await;
    let rate = measures::relay(&gateway, &worker, Duration::from_secs(options.seconds)).await;
    measures::open_streams(&gateway, &worker, &options, rate).await;
}
