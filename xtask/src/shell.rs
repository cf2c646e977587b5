//! Finds the repository's folders and runs programs.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the repository")
}

/// Cargo's target folder, wherever it is configured to be: this program runs from a profile in it.
pub fn target_dir() -> Result<PathBuf> {
    let program = env::current_exe()?;
    Ok(program.ancestors().nth(2).context("run this as `cargo xtask`")?.to_owned())
}

/// A command that runs in the repository's root.
///
/// It lacks the variables in which cargo describes this package. Some build scripts watch those, so
/// a cargo that inherited them would rebuild what a plain one has just built.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root());
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

/// Shows `command`, runs it, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    eprintln!("$ {}", describe(command));
    output(command.stdin(Stdio::inherit()).stdout(Stdio::inherit())).map(drop)
}

/// Runs `command` and returns what it printed, without the last line end.
pub fn output(command: &mut Command) -> Result<String> {
    let line = describe(command);
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start `{line}`"))?;
    ensure!(output.status.success(), "`{line}` failed ({})", output.status);
    Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
}

/// The programs that cargo has built, each with the name of its target.
pub struct Programs(Vec<(String, PathBuf)>);

impl Programs {
    pub fn get(&self, target: &str) -> Result<&Path> {
        let found = self.0.iter().find(|(name, _)| name == target);
        Ok(&found.with_context(|| format!("cargo built no {target}"))?.1)
    }
}

/// Runs cargo with `args`, which are split at spaces.
pub fn build(args: &str) -> Result<Programs> {
    let format = "--message-format=json-render-diagnostics";
    let messages = output(command("cargo").args(args.split_whitespace()).arg(format))?;
    let program = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    };
    Ok(Programs(messages.lines().filter_map(program).collect()))
}

/// Makes `folder`, or empties it, and returns it.
pub fn empty_folder(folder: PathBuf) -> Result<PathBuf> {
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Follows links, of which a Hugging Face snapshot is made.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    run(command("cp").arg("-RL").arg(from).arg(to))
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
