//! A harness for tests that start the `baton` binary on loopback.
//!
//! Nothing here waits for a fixed time, and every process ends with the value that started it.

pub mod grpc;
pub mod http;
pub mod models;
mod process;
mod server;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

pub use process::Process;
pub use server::Server;

/// How long anything may take. Only a hang gets near it, even on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Asks `probe` until it has an answer.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = probe().await {
            return answer;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Runs a client program that has to succeed, and returns all that it printed.
pub async fn run_client(command: &mut Command) -> String {
    let mut client = Process::spawn(command);
    let status = client.wait().await;
    assert!(status.success(), "{command:?} failed; `cargo xtask test` installs what it needs");
    client.log()
}

/// `value` with each field of `more` set.
pub fn merged(mut value: serde_json::Value, more: serde_json::Value) -> serde_json::Value {
    value.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    value
}

#[track_caller]
pub fn assert_contains(text: &str, fragment: &str) {
    assert!(text.contains(fragment), "{fragment:?} is not in: {text}");
}
