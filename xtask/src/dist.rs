//! What a release has besides its images and its chart: the archive and the wheel.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::{command, copy, empty_folder, output, root, run, target_dir};
use crate::wheel;

const FILES: [&str; 5] = ["CHANGELOG.md", "LICENSE", "README.md", "docs", "examples"];
/// Each shell, and the name under which it looks for its script.
const COMPLETIONS: [(&str, &str); 3] =
    [("bash", "baton.bash"), ("fish", "baton.fish"), ("zsh", "_baton")];
/// Nothing of the account or the moment that made the archive goes into it.
const TAR: &str = "--create --gzip --sort=name --owner=0 --group=0 --numeric-owner \
                   --mode=u=rwX,go=rX --mtime=2000-01-01T00:00Z";

#[derive(clap::Args)]
pub struct Options {
    /// Pack this binary instead of making a release build
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub fn pack(options: Options) -> Result<()> {
    let target = target_dir()?;
    let binary = match options.binary {
        Some(path) => path.canonicalize().with_context(|| path.display().to_string())?,
        None => {
            run(command("cargo").args(["build", "--locked", "--release", "--package", "baton"]))?;
            target.join("release/baton")
        }
    };
    for file in pack_both(&binary, &target.join("dist"))? {
        println!("{}", file.display());
    }
    Ok(())
}

/// Tries the packing on the binary that the tests have built, where no release is looked for.
pub fn try_debug_build() -> Result<()> {
    let debug = target_dir()?.join("debug");
    let [_, wheel] = pack_both(&debug.join("baton"), &debug.join("dist"))?;
    run(command(debug.join("examples/package-test")).arg("wheel").arg(wheel))?;
    Ok(fs::remove_dir_all(debug.join("dist"))?)
}

/// Leaves the archive and the wheel in `parent`, each with its checksum.
fn pack_both(binary: &Path, parent: &Path) -> Result<[PathBuf; 2]> {
    let version = version(binary)?;
    let (archive, stripped) = archive(binary, &version, parent)?;
    let files = [archive, wheel::pack(&stripped, &version, parent)?];
    for file in &files {
        let checksum = output(command("sha256sum").current_dir(parent).args(file.file_name()))?;
        fs::write(file.with_added_extension("sha256"), checksum + "\n")?;
    }
    Ok(files)
}

fn version(binary: &Path) -> Result<String> {
    let line = output(command(binary).arg("--version"))?;
    Ok(line.strip_prefix("baton ").context("the binary is not Baton's")?.to_owned())
}

/// Returns the archive, and the binary of an unpacked copy that has been tried.
fn archive(binary: &Path, release: &str, parent: &Path) -> Result<(PathBuf, PathBuf)> {
    let name = format!("baton-{release}-{ARCH}-{OS}");
    let (folder, file) = (empty_folder(parent.join(&name))?, format!("{name}.tar.gz"));
    let (completions, packed) = (empty_folder(folder.join("completions"))?, folder.join("baton"));
    run(command("strip").arg(binary).arg("-o").arg(&packed))?;
    for path in FILES {
        copy(&root().join(path), &folder)?;
    }
    for (shell, script) in COMPLETIONS {
        let text = output(command(&packed).args(["completions", shell]))?;
        ensure!(text.contains("max-model-len"), "the completions for {shell} lack the flags");
        fs::write(completions.join(script), text + "\n")?;
    }

    let tar = TAR.split_whitespace();
    run(command("tar").current_dir(parent).args(tar).args(["--file", &file, &name]))?;

    fs::remove_dir_all(&folder)?;
    run(command("tar").current_dir(parent).args(["--extract", "--file", &file]))?;
    ensure!(version(&packed)? == release, "another binary was packed");
    run(command("bash").arg("-n").arg(completions.join("baton.bash")))?;
    Ok((parent.join(file), packed))
}
