//! A harness for tests that start the `baton` binary on loopback.
//!
//! Nothing here waits for a fixed time, and every process ends with the value that started it.

mod binary;
mod cluster;
pub mod crowd;
pub mod drafters;
pub mod groups;
pub mod grpc;
pub mod handoff;
pub mod http;
pub mod images;
pub mod limits;
pub mod models;
mod server;
pub mod shards;
pub mod source;
pub mod speculation;
pub mod states;
pub mod tiers;
pub mod usage;

use std::path::Path;
use std::process::Command;

pub use baton_testkit::{EtcdServer, Flow, PATIENCE, Port, Process, Proxy, eventually};
pub use binary::{baton, under};
pub use cluster::Cluster;
pub use server::Server;

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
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
