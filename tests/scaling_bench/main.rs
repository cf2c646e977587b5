//! What a server spends on requests of a usual size and of ten times that, and on refusing those
//! beyond its limits. `cargo xtask scaling-bench` runs this.

mod cases;

use std::time::Duration;

use baton_tests::Server;
use baton_tests::limits::{Call, Excess, Sender, excesses, strict_server};
use baton_tests::usage::{memory, processor_time, reset_peak};
use clap::Parser;
use futures::future::try_join_all;

use crate::cases::{CASES, Case};

/// Fifty ticks of the kernel's accounting.
const MEASURED_MIN: Duration = Duration::from_millis(500);

#[derive(Parser)]
#[command(bin_name = "cargo xtask scaling-bench")]
struct Options {
    /// Runs only the cases whose names contain this; "refusals" is one
    #[arg(default_value = "")]
    filter: String,
}

#[tokio::main]
async fn main() {
    let Options { filter } = Options::parse();
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    println!(
        "| What grows | Usual | Time, ms | At ten times | Ratio | Memory, MB | At ten times |"
    );
    println!("|---|---|---|---|---|---|---|");
    for case in CASES.iter().filter(|case| case.name.contains(&filter)) {
        let (ms, mb) = measure(case, case.usual).await;
        let (more_ms, more_mb) = measure(case, 10 * case.usual).await;
        let (name, usual, ratio) = (case.name, case.usual, more_ms / ms);
        println!(
            "| {name} | {usual} | {ms:.1} | {more_ms:.1} | {ratio:.1} | {mb:.0} | {more_mb:.0} |"
        );
    }
    if "refusals".contains(&filter) {
        refusals().await;
    }
}

/// On a new server: the processor time of one round in ms, and the rise of its peak memory in MB.
async fn measure(case: &Case, size: usize) -> (f64, f64) {
    let flags = "--max-num-seqs 32 --kv-cache-tokens 16384 --session-store memory";
    let server = Server::serve((case.model)(), flags).await;
    let (sender, pid) = (Sender::new(&server), server.process.id());
    sender.send(&Call::completion(serde_json::json!({}))).await.unwrap();
    for call in (case.setup)(size) {
        sender.send(&call).await.unwrap();
    }
    let (resident, start) = (reset_peak(pid), processor_time(pid));
    let mut rounds = 0;
    while processor_time(pid) - start < MEASURED_MIN && rounds < case.rounds_max {
        let calls = (case.round)(size, rounds);
        try_join_all(calls.iter().map(|call| sender.send(call))).await.unwrap();
        rounds += 1;
    }
    let time = (processor_time(pid) - start) / rounds;
    (time.as_secs_f64() * 1e3, megabytes_above(pid, resident))
}

async fn refusals() {
    println!("\n| Beyond the limit on | Front | Time, ms | Memory, MB |\n|---|---|---|---|");
    for Excess { what, call, status, .. } in excesses() {
        let (server, _model) = strict_server().await;
        let pid = server.process.id();
        let (resident, start) = (reset_peak(pid), processor_time(pid));
        assert_eq!(Sender::new(&server).send(&call).await.unwrap_err().0, status);
        let (ms, mb) = ((processor_time(pid) - start).as_millis(), megabytes_above(pid, resident));
        println!("| {what} | {} | {ms} | {mb:.0} |", call.front());
    }
}

fn megabytes_above(pid: u32, resident: u64) -> f64 {
    memory(pid, "VmHWM").saturating_sub(resident) as f64 / 1e6
}
