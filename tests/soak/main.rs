//! A cluster under a seeded mix of every feature on every front, with cancels and dropped
//! connections. Nothing may be left behind. `cargo xtask soak` runs this.

mod cluster;
mod features;
mod fronts;
mod kserve;
mod native;
mod traffic;
mod usage;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, value_parser};
use tokio::signal::ctrl_c;

use crate::cluster::Cluster;
use crate::traffic::Traffic;
use crate::usage::Usage;

/// After each stretch the cluster comes to rest, and is measured.
const STRETCHES: u32 = 10;
const WARM_UP_STRETCHES: u32 = 3;

#[derive(Parser)]
#[command(bin_name = "cargo xtask soak", args_override_self = true)]
struct Options {
    /// How long the traffic lasts; longer if every kind of request has not had its turn by then
    #[arg(long, default_value_t = 1200, value_parser = value_parser!(u64).range(..=86_400))]
    seconds: u64,
    /// The most exchanges that begin in a second; each is one to four requests
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..=1000))]
    rate: u32,
    /// The most exchanges at once. The KV pools are sized so that these overfill them.
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(8..=64))]
    clients: u32,
    /// Draws the requests, and which of them are broken off
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The device of all three workers
    #[arg(long, default_value = "cpu")]
    device: String,
    /// A model's folder [default: a tiny Llama]
    #[arg(long)]
    model: Option<PathBuf>,
    /// What a process's memory may gain after warm-up, beyond a twentieth
    #[arg(long, default_value_t = 4, value_name = "MIB")]
    memory_slack: u32,
    /// More flags for each worker
    #[arg(last = true)]
    worker_flags: Vec<String>,
}

#[tokio::main]
async fn main() -> ExitCode {
    tokio::select! {
        () = run(Options::parse()) => ExitCode::SUCCESS,
        _ = ctrl_c() => ExitCode::FAILURE,
    }
}

async fn run(options: Options) {
    let cluster = Cluster::start(&options).await;
    let traffic = Traffic::new(&cluster.gateway, &options).await;
    let (begun, mut warm) = (Instant::now(), Vec::new());
    let names = cluster.processes().map(|(name, _)| format!("{name:>22}"));
    println!("SECONDS EXCHANGES{}", names.concat());
    for stretch in 1..=STRETCHES {
        traffic.run_until(begun + Duration::from_secs(options.seconds) * stretch / STRETCHES).await;
        if stretch == STRETCHES {
            traffic.run_until_all_has_happened().await;
        }
        cluster.wait_until_idle().await;
        let processes = cluster.processes().map(|(_, server)| server.process.id());
        let usage = Usage::at_rest(processes, warm.first()).await;
        let cells = usage.map(|usage| format!("{:>22}", usage.to_string()));
        println!("{:>7} {:>9}{}", begun.elapsed().as_secs(), traffic.begun(), cells.concat());
        if stretch >= WARM_UP_STRETCHES {
            warm.push(usage);
        }
    }

    let mut counts = traffic.counts();
    counts.extend(cluster.counts().await);
    for (what, count) in &counts {
        println!("{count:>9} {what}");
    }
    let missing: Vec<_> = counts.iter().filter(|(_, count)| *count == 0).collect();
    assert!(missing.is_empty(), "the mix did not reach everything: {missing:?}");

    let mut growing = Vec::new();
    for (index, (name, _)) in cluster.processes().into_iter().enumerate() {
        let (first, last) = (warm[0][index], warm[warm.len() - 1][index]);
        println!("{name}: {first} after warm-up, {last} at the end");
        if !last.is_flat_since(first, u64::from(options.memory_slack) << 20) {
            growing.push(name);
        }
    }
    // Or a panic would bury the table under the logs of the whole run.
    drop(cluster);
    assert!(growing.is_empty(), "memory or open files grew in {growing:?}");
    println!("No worker holds a request or a page, and memory and open files are flat.");
}
