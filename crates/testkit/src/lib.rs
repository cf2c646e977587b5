//! Child processes, a real etcd and a faulty network, for tests.
//! Invariant: everything is on loopback, and ends with the value that started it.

mod etcd;
mod port;
mod process;
mod proxy;
pub mod torch;

use std::time::{Duration, Instant};

pub use etcd::EtcdServer;
pub use port::Port;
pub use process::Process;
pub use proxy::{Flow, Proxy};

/// How long anything may take. Only a hang gets near it, even on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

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
