//! Finds the user's libtorch.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Prints the folder of the package `torch`. Importing it would take seconds.
const FIND_TORCH: &str =
    "import importlib.util; print(importlib.util.find_spec('torch').submodule_search_locations[0])";

/// The path of `libtorch.so`: in `folder`, or else in the torch of the Python on `PATH`.
pub fn find_libtorch(folder: Option<&Path>) -> Result<PathBuf> {
    let folder = match folder {
        Some(folder) => folder.to_owned(),
        None => torch_of_python().context(
            "PT2 packages need libtorch; install torch for the python3 on PATH, or name the folder \
             of libtorch.so with --libtorch",
        )?,
    };
    // A library finds the others from its real folder, not from that of a link to it.
    let library = folder.join("libtorch.so").canonicalize();
    library.with_context(|| format!("there is no libtorch.so in {}", folder.display()))
}

fn torch_of_python() -> Result<PathBuf> {
    // The variable keeps Python from looking in the current folder.
    let python =
        Command::new("python3").args(["-c", FIND_TORCH]).env("PYTHONSAFEPATH", "1").output();
    let python = python.context("cannot start python3")?;
    ensure!(python.status.success(), "python3 has no torch");
    Ok(Path::new(String::from_utf8(python.stdout)?.trim_end()).join("lib"))
}
