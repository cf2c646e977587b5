//! The load test, the soak and the benchmarks, which are programs of the package `baton-tests`.

use std::ffi::{OsStr, OsString};
use std::{env, iter};

use anyhow::{Context, Result};

use crate::shell::{command, run, target_dir};
use crate::tools;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Options {
    /// For the program; --help lists them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<OsString>,
}

impl Options {
    /// As they were typed: the parser drops a leading `--`, which the program needs.
    fn flags(self) -> Vec<OsString> {
        let dropped = env::args_os().nth(2).filter(|first| first == "--");
        dropped.into_iter().chain(self.flags).collect()
    }
}

/// In the dev profile, whose assertions are part of the test.
pub fn load_test(options: Options) -> Result<()> {
    build("dev", "load-test")?;
    start_load_test(&options.flags())
}

/// One round of every fault, with the programs that the tests have built.
pub fn short_load_test() -> Result<()> {
    start_load_test(&["--only", "faults", "--requests", "600"])
}

fn start_load_test(args: &[impl AsRef<OsStr>]) -> Result<()> {
    for (program, package) in [("ip", "iproute2"), ("nft", "nftables")] {
        run(with_tools(program)?.arg("-V"))
            .with_context(|| format!("the load test needs {package}"))?;
    }
    start("debug", "load-test", args)
}

pub fn gateway_bench(options: Options) -> Result<()> {
    build("release", "gateway-bench")?;
    start("release", "gateway-bench", &options.flags())
}

pub fn scaling_bench(options: Options) -> Result<()> {
    build("release", "scaling-bench")?;
    start("release", "scaling-bench", &options.flags())
}

/// In the dev profile, like the load test.
pub fn soak(options: Options) -> Result<()> {
    build("dev", "soak")?;
    start("debug", "soak", &options.flags())
}

/// Every kind of request twice, which is too few for memory to settle.
pub fn short_soak() -> Result<()> {
    start("debug", "soak", &["--seconds", "0", "--rate", "1000", "--memory-slack", "64"])
}

fn build(profile: &str, example: &str) -> Result<()> {
    let targets = ["-p", "baton", "--bin", "baton", "-p", "baton-tests", "--example", example];
    run(command("cargo").args(["build", "--locked", "--profile", profile]).args(targets))
}

fn start(folder: &str, example: &str, args: &[impl AsRef<OsStr>]) -> Result<()> {
    let folder = target_dir()?.join(folder);
    let mut program = with_tools(folder.join("examples").join(example))?;
    run(program.args(args).env("BATON_TESTS_BINARY", folder.join("baton")))
}

/// It finds etcd, and the network tools that only root has on its path.
fn with_tools(program: impl AsRef<OsStr>) -> Result<std::process::Command> {
    let etcd = tools::program("etcd")?;
    let folders = iter::once(etcd.with_file_name("")).chain(["/usr/sbin".into(), "/sbin".into()]);
    let mut command = command(program);
    command.env("PATH", tools::prepend(folders.collect(), "PATH")?);
    Ok(command)
}
