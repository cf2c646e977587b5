//! Packs the GPU checks for a host with no cargo and no network.

use std::path::Path;

use anyhow::Result;

use crate::shell::{build, command, copy, empty_folder, output, root, run, target_dir};
use crate::tools;

const BUNDLE: &str = "baton-gpu-test";
const BUILD: &str = "--locked --release --features baton-cuda/gpu-tests,baton-tests/gpu-tests \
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

    /// Add the CUDA image's libraries (870 MB), for `run.sh image`
    #[arg(long)]
    with_image_libraries: bool,
}

pub fn pack(options: Options) -> Result<()> {
    let target = target_dir()?;
    let folder = empty_folder(target.join(BUNDLE))?;
    let bin = empty_folder(folder.join("bin"))?;

    let programs = build(&format!("build --bins --examples {BUILD}"))?;
    let tests = build(&format!("test --no-run --lib --test gpu {BUILD}"))?;
    for (target, name) in PROGRAMS {
        let program = programs.get(target).or_else(|_| tests.get(target))?;
        run(command("strip").arg(program).arg("-o").arg(bin.join(name)))?;
    }
    copy(&tools::program("etcd")?, &bin)?;
    for path in ["tests/gpu/run.sh", "tests/gpu/image.sh", "tests/fixtures", "tools"] {
        copy(&root().join(path), &folder)?;
    }
    if !options.without_model {
        let fetch = "run --quiet --locked -p baton-conformance --example fetch-checkpoint";
        let model = output(command("cargo").args(fetch.split_whitespace()))?;
        copy(Path::new(&model), &folder.join("smollm2"))?;
    }
    if options.with_image_libraries {
        run(command(root().join("packaging/fetch-cuda-libraries.sh")).arg(folder.join("cuda")))?;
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
