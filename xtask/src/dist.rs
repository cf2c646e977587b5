//! The release archive.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::{command, copy, output, root, run, target_dir};

const FILES: [&str; 4] = ["CHANGELOG.md", "LICENSE", "README.md", "docs"];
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
    println!("{}", archive(&binary, &target.join("dist"))?.display());
    Ok(())
}

/// Tries the packing on the binary that the tests have built, where no release is looked for.
pub fn pack_debug_build() -> Result<()> {
    let debug = target_dir()?.join("debug");
    archive(&debug.join("baton"), &debug.join("dist"))?;
    Ok(fs::remove_dir_all(debug.join("dist"))?)
}

/// Leaves the archive in `parent`, with its checksum and an unpacked copy that has been tried.
fn archive(binary: &Path, parent: &Path) -> Result<PathBuf> {
    let version = output(command(binary).arg("--version"))?;
    let name = format!("{}-{ARCH}-{OS}", version.replace(' ', "-"));
    let (folder, file) = (parent.join(&name), format!("{name}.tar.gz"));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let (completions, packed) = (folder.join("completions"), folder.join("baton"));
    fs::create_dir_all(&completions)?;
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
    let checksum = output(command("sha256sum").current_dir(parent).arg(&file))?;
    fs::write(parent.join(format!("{file}.sha256")), checksum + "\n")?;

    fs::remove_dir_all(&folder)?;
    run(command("tar").current_dir(parent).args(["--extract", "--file", &file]))?;
    ensure!(output(command(&packed).arg("--version"))? == version, "another binary was packed");
    run(command("bash").arg("-n").arg(completions.join("baton.bash")))?;
    Ok(parent.join(file))
}
