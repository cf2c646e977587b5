//! The checks that need no GPU.

use anyhow::Result;

use crate::shell::{run, target_dir};
use crate::tools::Tools;

/// Quickest first, so that a slip fails early.
const LINTS: &[(&str, &str)] = &[
    ("cargo", "fmt --all --check"),
    ("actionlint", ".github/workflows/release.yml"),
    ("buf", "breaking proto --against tests/released/proto.binpb"),
    ("buf", "breaking crates/sessions/proto --against tests/released/stored.binpb"),
    ("ruff", "format --check"),
    ("ruff", "check"),
    ("mypy", ""),
    ("cargo", "clippy --locked --workspace --all-targets -- -D warnings"),
    // The GPU tests cannot run here, but they must keep compiling.
    ("cargo", "clippy --locked --workspace --all-targets --all-features -- -D warnings"),
];

pub fn lint(tools: &Tools) -> Result<()> {
    for (program, args) in LINTS {
        run(tools.command(program).args(args.split_whitespace()))?;
    }
    Ok(())
}

/// Tests that need the real checkpoint download it themselves, into the Hugging Face cache.
pub fn test(tools: &Tools) -> Result<()> {
    // Built together with the tests, the binary shares their compiled dependencies.
    let targets = ["--bins", "--tests", "--examples"];
    run(tools.command("cargo").args(["build", "--locked", "--workspace"]).args(targets))?;
    run(tools
        .command("cargo")
        .args(["test", "--locked", "--workspace", "--no-fail-fast"])
        .env("BATON_TESTS_BINARY", target_dir()?.join("debug/baton")))
}
