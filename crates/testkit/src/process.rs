//! A child process with a log.

use std::process::{Child, Command, ExitStatus, Stdio};
use std::{fs, thread};

use tempfile::{NamedTempFile, TempDir};

use crate::eventually;

/// Where programs keep what is to outlast them, which is otherwise in the home folder.
const STATE_HOME: &str = "XDG_STATE_HOME";

/// Killed when dropped; if the test is failing then, its log is shown.
pub struct Process {
    child: Child,
    log: NamedTempFile,
    _state_home: Option<TempDir>,
}

impl Process {
    /// Unless `command` names an `XDG_STATE_HOME`, the process gets an empty one of its own.
    pub fn spawn(command: &mut Command) -> Self {
        let is_named = command.get_envs().any(|(name, to)| name == STATE_HOME && to.is_some());
        let state_home = (!is_named).then(|| TempDir::new().unwrap());
        command.envs(state_home.iter().map(|folder| (STATE_HOME, folder.path())));
        let log = NamedTempFile::new().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        let child = command.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn();
        let child = child.unwrap_or_else(|error| {
            panic!("cannot start {command:?} ({error}); `cargo xtask test` installs what it needs")
        });
        if !is_named {
            // The command may be run again.
            command.env_remove(STATE_HOME);
        }
        Self { child, log, _state_home: state_home }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Standard output and standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Sends the signal with this name, such as `TERM`.
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub async fn wait(&mut self) -> ExitStatus {
        eventually("the process exits", async || self.status()).await
    }

    /// Waits for a whole line of the log that contains `fragment`.
    pub async fn wait_for_line(&mut self, fragment: &str) -> String {
        eventually(&format!("the log has {fragment:?}"), async || {
            assert_eq!(self.status(), None, "the process has exited");
            let log = self.log();
            let mut lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            lines.find(|line| line.contains(fragment)).map(str::to_owned)
        })
        .await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the process is gone already.
        self.child.kill().ok();
        self.child.wait().ok();
        if thread::panicking() {
            eprintln!("---- log of process {} ----\n{}", self.child.id(), self.log());
        }
    }
}
