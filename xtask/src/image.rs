//! Builds both images from the Dockerfile with Podman, and tries them. No registry is needed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::shell::{build, command, copy, empty_folder, run, target_dir};
use crate::tools::Tools;

/// The images are `baton-test:base`, `baton-test:cpu` and `baton-test:cuda`.
const REPOSITORY: &str = "localhost/baton-test";
/// What the Dockerfile's own base is made of.
const SUITE: &str = "bookworm";
/// Where this machine has added authorities, such as that of a proxy in front of PyPI.
const AUTHORITIES: &str = "usr/local/share/ca-certificates";
/// The steps download packages. Podman's default limits may be more than this process can grant.
const BUILD: &str = "build --pull=never --network=host --ulimit=nofile=4096 --ulimit=nproc=4096";

#[derive(clap::Args)]
pub struct Options {
    /// Put this binary in the images, in place of a debug build
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub fn test(options: Options) -> Result<()> {
    run(command("podman").arg("--version")).context("the image test needs podman and runc")?;
    let (tools, debug) = (Tools::install()?, target_dir()?.join("debug"));
    let programs = build("build --locked --workspace --bins --tests --examples")?;
    let binary = match options.binary {
        Some(path) => path.canonicalize().with_context(|| path.display().to_string())?,
        None => debug.join("baton"),
    };

    let (work, base) = (empty_folder(debug.join("image"))?, format!("{REPOSITORY}:base"));
    if !command("podman").args(["image", "exists", &base]).status()?.success() {
        make_base(&base, &work)?;
    }
    let context = empty_folder(work.join("binary"))?;
    run(command("strip").arg(binary).arg("-o").arg(context.join("baton")))?;
    for target in ["cpu", "cuda"] {
        run(command("podman")
            .args(BUILD.split_whitespace())
            .arg(format!("--build-arg=BASE_IMAGE={base}"))
            .arg(format!("--build-context=binary={}", context.display()))
            .args(["--target", target, "--tag", &format!("{REPOSITORY}:{target}"), "."]))?;
    }
    fs::remove_dir_all(work)?;

    let mut test = tools.command(debug.join("examples/package-test"));
    run(test.args(["images", REPOSITORY]).arg(programs.get("baton_cuda")?))
}

fn make_base(image: &str, work: &Path) -> Result<()> {
    let (system, archive) = (work.join("base"), work.join("base.tar"));
    run(command("debootstrap").args(["--variant=minbase", SUITE]).arg(&system))
        .context("making the base image needs debootstrap, and root")?;
    let authorities = Path::new("/").join(AUTHORITIES);
    if authorities.exists() {
        copy(&authorities, &system.join(AUTHORITIES))?;
    }
    let tar = ["--create", "--exclude=*.deb", "--file"];
    run(command("tar").args(tar).arg(&archive).arg("--directory").arg(system).arg("."))?;
    run(command("podman").args(["import", "--quiet"]).arg(archive).arg(image))
}
