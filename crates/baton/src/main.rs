//! The `baton` command: flags and wiring.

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
mod serve;
mod sessions;
mod status;
mod vllm;
mod worker;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Context;
use tracing_subscriber::EnvFilter;

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    match run(Cli::from_environment()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(&cli.log_level).context("invalid --log-level")?)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .init();

    let runtime = tokio::runtime::Runtime::new().context("cannot start the async runtime")?;
    let outcome = match cli.command {
        Command::Serve(args) => runtime.block_on(serve::run(args)),
        Command::Worker(args) => runtime.block_on(worker::run(args)),
        Command::Gateway(args) => runtime.block_on(gateway::run(args)),
        Command::Chat(args) => runtime.block_on(chat::run(args)),
        Command::Status(args) => runtime.block_on(status::run(args)),
    };
    // A download or a load cannot be interrupted, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
