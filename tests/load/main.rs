//! `cargo xtask load-test`, in two parts. One server is overloaded, and must keep its goodput. Then
//! a cluster across network namespaces meets load and faults, and every answer is checked against
//! the plain run.

mod cases;
mod cluster;
mod faults;
mod network;
mod overload;
mod traffic;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fmt};

use clap::{Parser, ValueEnum, value_parser};
use tokio::signal::ctrl_c;

use crate::cluster::Cluster;
use crate::traffic::{Figures, Traffic};

/// Each fault is repeated once for this many requests.
const REQUESTS_PER_ROUND: u32 = 1000;
/// A batch of requests is started before a fault, another in it, and a third before its repair.
const BATCHES_PER_FAULT: usize = 3;
const TIME_MAX: Duration = Duration::from_secs(2 * 3600);
/// New users, so that it needs no root; new processes, so that all end with the first.
const UNSHARE: &str = "--user --map-root-user --mount --net --pid --fork --kill-child --mount-proc";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Overload,
    Faults,
}

#[derive(Parser)]
#[command(bin_name = "cargo xtask load-test")]
struct Options {
    /// Run one part, not both
    #[arg(long)]
    only: Option<Part>,
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u32).range(200..=50_000))]
    requests: u32,
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u8).range(4..=32))]
    workers: u8,
    /// Draws the requests, and whom each fault strikes
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// More flags for each worker
    #[arg(last = true)]
    worker_flags: Vec<String>,
    /// This process is in its own namespaces already
    #[arg(long, hide = true)]
    isolated: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    if !options.isolated {
        if options.only != Some(Part::Faults) {
            let flags = options.worker_flags.join(" ");
            if run_bounded(overload::run(options.seed, &flags)) == ExitCode::FAILURE {
                return ExitCode::FAILURE;
            }
        }
        if options.only == Some(Part::Overload) {
            return ExitCode::SUCCESS;
        }
        let mut again = Command::new("unshare");
        again.args(UNSHARE.split(' ')).arg(env::current_exe().unwrap()).arg("--isolated");
        panic!("cannot start unshare: {}", again.args(env::args_os().skip(1)).exec());
    }
    run_bounded(run_faults(options))
}

fn run_bounded(part: impl Future<Output = ()>) -> ExitCode {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        tokio::select! {
            () = part => ExitCode::SUCCESS,
            () = tokio::time::sleep(TIME_MAX) => panic!("it did not end in {TIME_MAX:?}"),
            _ = ctrl_c() => ExitCode::FAILURE,
        }
    })
}

async fn run_faults(Options { requests, workers, seed, worker_flags, .. }: Options) {
    network::create();
    let begun = Instant::now();
    let cases = cases::with_plain_answers(seed, requests).await;
    println!("The plain run of {requests} requests took {:.0?}", begun.elapsed());

    let (mut cluster, begun) = (Cluster::start(workers.into(), worker_flags).await, Instant::now());
    let faults = faults::plan(seed, requests.div_ceil(REQUESTS_PER_ROUND), workers.into());
    let mut traffic = Traffic::start(cases, faults.len() * BATCHES_PER_FAULT, cluster.balancer());
    let (mut total, mut moved) = (Figures::default(), 0);
    println!("{:<44} REQUESTS   TOKENS  MOVED  RESUMED  WRONG  PAUSE", "FAULT");
    for fault in &faults {
        let failovers = cluster.failovers().await;
        traffic.start_batch().await;
        fault.inflict(&mut cluster).await;
        traffic.start_batch().await;
        fault.take_effect(&mut cluster).await;
        traffic.finish_batches().await;
        traffic.start_batch().await;
        fault.repair(&mut cluster).await;
        cluster.wait_until_whole().await;
        traffic.finish_batches().await;

        let figures = traffic.take_figures();
        let moved_now = cluster.failovers_since(failovers).await;
        print_row(fault, &figures, moved_now);
        moved += moved_now;
        total.add(figures);
    }
    print_row(format!("{} faults in {:.0?}", faults.len(), begun.elapsed()), &total, moved);

    assert!(total.wrong.is_empty(), "with --seed {seed}:\n{}", total.wrong.join("\n"));
    assert_eq!(total.requests, requests);
    assert!(moved > 0, "no fault met a stream, so nothing was shown");
    cluster.wait_until_idle().await;
    println!("Every answer equals the plain run's, and no worker holds a request or a page.");
}

fn print_row(name: impl fmt::Display, figures: &Figures, moved: u64) {
    let Figures { requests, tokens, resumed, wrong, longest_pause } = figures;
    let (name, wrong, pause) = (name.to_string(), wrong.len(), longest_pause.as_secs_f64());
    println!(
        "{name:<44} {requests:>8} {tokens:>8} {moved:>6} {resumed:>8} {wrong:>6} {pause:>5.1}s"
    );
}
