//! Development chores.

mod check;
mod cluster;
mod dist;
mod gpu_test;
mod image;
mod load;
mod shell;
mod tools;
mod torch;
mod wheel;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::tools::Tools;

/// Development chores. The tools that they need are installed under target/tools on first use.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Runs the lints, then every test that needs no GPU.
    Test,
    /// Runs rustfmt, actionlint, buf, clippy, ruff and mypy.
    Lint,
    /// Installs PyTorch, and compiles the PT2 packages that the tests serve.
    Torch,
    /// Starts etcd, workers and gateways on this machine, until Ctrl-C.
    Cluster(cluster::Options),
    /// Checks goodput under overload, and every answer of a cluster under load and faults.
    LoadTest(load::Options),
    /// Runs a cluster under every kind of request for 20 minutes, and checks that nothing leaks.
    Soak(load::Options),
    /// Measures what a gateway costs, in front of an executor that takes no time.
    GatewayBench(load::Options),
    /// Measures what a server spends on requests ten times the usual size, and on refusals.
    ScalingBench(load::Options),
    /// Builds a release: the wheel, and an archive with the binary, the manual and completions.
    Dist(dist::Options),
    /// Builds both images on a base made by debootstrap, and runs the chart's pods in them.
    ImageTest(image::Options),
    /// Packs the checks that need a GPU into one archive, for a host with no cargo or network.
    GpuTest(gpu_test::Options),
    /// Runs a command with the tools at hand, such as `cargo test -p baton-tests`.
    Exec {
        program: OsString,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    match run(Chore::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(chore: Chore) -> Result<()> {
    match chore {
        Chore::Test => {
            let tools = Tools::install()?;
            check::lint(&tools)?;
            torch::install()?;
            check::test(&tools)?;
            dist::try_debug_build()?;
            load::short_soak()?;
            load::short_load_test()
        }
        Chore::Lint => check::lint(&Tools::install()?),
        Chore::Torch => torch::install(),
        Chore::Cluster(options) => cluster::start(options),
        Chore::LoadTest(options) => load::load_test(options),
        Chore::Soak(options) => load::soak(options),
        Chore::GatewayBench(options) => load::gateway_bench(options),
        Chore::ScalingBench(options) => load::scaling_bench(options),
        Chore::Dist(options) => dist::pack(options),
        Chore::ImageTest(options) => image::test(options),
        Chore::GpuTest(options) => gpu_test::pack(options),
        Chore::Exec { program, args } => shell::run(Tools::install()?.command(program).args(args)),
    }
}
