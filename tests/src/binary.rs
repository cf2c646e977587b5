//! The `baton` binary.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::root;

/// `BATON_TESTS_BINARY` if it is set, or else a fresh debug build.
static BINARY: LazyLock<PathBuf> =
    LazyLock::new(|| env::var_os("BATON_TESTS_BINARY").map_or_else(build_binary, PathBuf::from));

fn build_binary() -> PathBuf {
    // Some build scripts watch these, and would run again after every plain build.
    let mut cargo = command_without(env!("CARGO"), &["CARGO_PKG_", "CARGO_MANIFEST_"]);
    let status = cargo.current_dir(root()).args(["build", "--package", "baton"]).status();
    assert!(status.unwrap().success(), "the binary does not build");
    // A test runs from TARGET/PROFILE/deps.
    env::current_exe().unwrap().ancestors().nth(3).unwrap().join("debug/baton")
}

/// A command that does not inherit the variables whose names start with one of `prefixes`.
fn command_without(program: impl AsRef<OsStr>, prefixes: &[&str]) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// A `baton` command with none of the settings in the developer's environment.
pub fn baton(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = command_without(&*BINARY, &["BATON_", "OTEL_"]);
    command.args(args);
    command
}

/// `command`, started by a program such as `taskset` that then becomes it.
pub fn under(wrapper: &[&str], command: &Command) -> Command {
    let mut wrapped = Command::new(wrapper[0]);
    wrapped.args(&wrapper[1..]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => wrapped.env(name, value),
            None => wrapped.env_remove(name),
        };
    }
    wrapped
}
