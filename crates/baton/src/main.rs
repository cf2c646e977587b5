//! The `baton` command: flags and wiring.

mod bench;
mod chat;
mod cli;
mod client;
mod cluster;
mod device;
mod gateway;
mod group;
mod lifecycle;
mod listen;
mod load;
mod monitor;
mod overrides;
mod security;
mod serve;
mod sessions;
mod speculation;
mod status;
mod telemetry;
mod vllm;
mod worker;

use std::process::ExitCode;

use anyhow::Context;

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    let cli = Cli::from_environment();
    let is_json = cli.log_format == telemetry::Format::Json;
    match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_json && tracing::event_enabled!(tracing::Level::ERROR) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start the async runtime")?;
    let telemetry = runtime.block_on(async { telemetry::start(&cli) })?;
    let outcome = match cli.command {
        Command::Serve(args) => runtime.block_on(serve::run(args)),
        Command::Worker(args) => runtime.block_on(worker::run(args)),
        Command::Gateway(args) => runtime.block_on(gateway::run(args)),
        Command::Chat(args) => runtime.block_on(chat::run(args)),
        Command::Status(args) => runtime.block_on(status::run(args)),
        Command::Bench(args) => runtime.block_on(bench::run(args)),
    };
    drop(telemetry);
    // A download or a load cannot be interrupted, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
