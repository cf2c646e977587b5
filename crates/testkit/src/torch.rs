//! PyTorch and the test packages, where `cargo xtask torch` puts them.

use std::env;
use std::path::PathBuf;

/// The folder of a `python3` that has torch, peft, timm, transformers and tritonclient.
pub fn programs() -> PathBuf {
    installed("torch").join("bin")
}

/// The folder of that Python's `libtorch.so`.
pub fn libtorch() -> PathBuf {
    installed("torch").join("lib")
}

/// The repository `models` or `refused` of `tools/models/make_pt2_repository.py`.
pub fn repository(name: &str) -> PathBuf {
    installed("pt2").join(name)
}

fn installed(name: &str) -> PathBuf {
    // A test runs from target/PROFILE/deps.
    let folder = env::current_exe().unwrap().ancestors().nth(3).unwrap().join("tools").join(name);
    let is_complete = folder.join("installed.txt").exists();
    assert!(is_complete, "{} is missing; run `cargo xtask torch`", folder.display());
    folder
}
