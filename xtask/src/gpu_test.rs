//! Packs the GPU checks for a host with no cargo and no network.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{command, copy, output, root, run, target_dir};
use crate::tools;

const BUNDLE: &str = "baton-gpu-test";
const BUILD: &str = "--locked --release --message-format=json-render-diagnostics \
                     --features baton-cuda/gpu-tests,baton-tests/gpu-tests \
                     -p baton -p baton-cuda -p baton-tests";
/// Cargo's name for each target, and its name in the bundle.
const PROGRAMS: [(&str, &str); 6] = [
    ("baton", "baton"),
    ("gateway-bench", "gateway-bench"),
    ("soak", "soak"),
    ("gpu-bench", "gpu-bench"),
    ("baton_cuda", "executor-checks"),
    ("gpu", "process-checks"),
];

#[derive(clap::Args)]
pub struct Options {
    /// Leave out SmolLM2 (270 MB); BATON_TEST_MODEL then names its folder on the GPU host
    #[arg(long)]
    without_model: bool,
}

pub fn pack(options: Options) -> Result<()> {
    let target = target_dir()?;
    let folder = target.join(BUNDLE);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let bin = folder.join("bin");
    fs::create_dir_all(&bin)?;

    let built =
        [cargo("build --bins --examples")?, cargo("test --no-run --lib --test gpu")?].concat();
    for (target, name) in PROGRAMS {
        let (_, program) = built.iter().find(|(built, _)| built == target).context(target)?;
        run(command("strip").arg(program).arg("-o").arg(bin.join(name)))?;
    }
    copy(&tools::program("etcd")?, &bin)?;
    for path in ["tests/gpu/run.sh", "tests/fixtures", "tools"] {
        copy(&root().join(path), &folder)?;
    }
    if !options.without_model {
        let fetch = "run --quiet --locked -p baton-conformance --example fetch-checkpoint";
        let model = output(command("cargo").args(fetch.split_whitespace()))?;
        copy(Path::new(&model), &folder.join("smollm2"))?;
    }

    let archive = target.join(format!("{BUNDLE}.tar.xz"));
    run(command("tar")
        .args(["-I", "xz -1 -T0", "-cf"])
        .arg(&archive)
        .arg("-C")
        .arg(target)
        .arg(BUNDLE))?;
    println!("Copy {} to the GPU host, unpack it, and run {BUNDLE}/run.sh", archive.display());
    Ok(())
}

/// Builds in release mode, and returns each program with the name of its target.
fn cargo(subcommand: &str) -> Result<Vec<(String, PathBuf)>> {
    let messages = output(
        command("cargo").args(subcommand.split_whitespace()).args(BUILD.split_whitespace()),
    )?;
    let program = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    };
    Ok(messages.lines().filter_map(program).collect())
}
