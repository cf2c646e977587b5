//! The `baton` command: flags and wiring.

mod adapters;
mod bench;
mod card;
mod chat;
mod check_shards;
mod cli;
mod client;
mod cluster;
mod collect_env;
mod engine_flags;
#[cfg(test)]
mod fault_tests;
#[cfg(test)]
mod flag_tests;
mod gateway;
mod group;
mod handoff;
mod images;
mod lifecycle;
mod listen;
mod load;
mod monitor;
mod offloading;
mod overrides;
mod pooling;
mod quantities;
mod reload;
mod reports;
mod repository;
mod security;
mod serve;
mod sessions;
mod status;
mod structured;
mod telemetry;
mod tips;
mod variables;
mod vllm;
mod worker;

use std::io::{self, Write};

use anyhow::Context;
use baton_telemetry::Telemetry;

use crate::cli::{Cli, Command};

fn main() {
    baton_grammar::check::child_entry();
    repository::child_entry();
    execute(Cli::from_environment(), load::engines);
}

/// Returns only on success.
fn execute(cli: Cli, loader: load::LoadEngines) {
    let is_json = cli.log_format == telemetry::Format::Json;
    match run(cli, loader) {
        Ok(()) => return,
        Err(error) if is_json && tracing::event_enabled!(tracing::Level::ERROR) => {
            tracing::error!("{error:#}");
        }
        Err(error) => eprintln!("error: {error:#}"),
    }
    exit_with_failure();
}

/// Skips the exit handlers of libraries: after a fault, a GPU driver's may wait for ever.
#[allow(unsafe_code)]
fn exit_with_failure() -> ! {
    io::stdout().flush().ok();
    // SAFETY: it takes no pointer, and nothing of the process runs after it.
    unsafe { libc::_exit(1) }
}

fn run(cli: Cli, loader: load::LoadEngines) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start the async runtime")?;
    let (format, service) = (cli.log_format.into(), cli.command.service());
    let telemetry =
        runtime.block_on(async { Telemetry::start(&cli.log_level, format, service) })?;
    cli.ignored.report();
    if !cli.unused.is_empty() {
        tracing::warn!(
            "without a MODEL these flags change nothing: {}; a repository's models have their \
             settings in config.pbtxt",
            cli.unused.join(" ")
        );
    }
    let outcome = match cli.command {
        Command::Serve(args) => runtime.block_on(serve::run(args)),
        Command::Worker(args) => runtime.block_on(worker::run(args, loader)),
        Command::Gateway(args) => runtime.block_on(gateway::run(args)),
        Command::Chat(args) => runtime.block_on(chat::run(args)),
        Command::Status(args) => runtime.block_on(status::run(args)),
        Command::Bench(args) => runtime.block_on(bench::run(args)),
        Command::CheckShards(args) => check_shards::run(&args),
        Command::CollectEnv => Ok(collect_env::print()?),
        Command::Completions { shell } => Ok(cli::print_completions(shell)?),
    };
    drop(telemetry);
    // A download or a load cannot be interrupted, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
