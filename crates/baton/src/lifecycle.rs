//! How a server process runs and ends.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use baton_worker::Worker;
use futures::TryFutureExt;
use futures::future::join_all;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::monitor::ProcessMonitor;

/// How long the requests that are left after a drain get to hear of their failure, and the device
/// to be released.
const FAREWELL: Duration = Duration::from_secs(3);

/// Ctrl-C and SIGTERM.
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        let interrupt = listen(SignalKind::interrupt())?;
        Ok(Self { interrupt, terminate: listen(SignalKind::terminate())? })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }

    /// Resolves when running requests may go on no longer.
    pub async fn drain_deadline(&mut self, limit: Duration) {
        tracing::info!("stopping: waiting up to {limit:?} for requests, or for a second signal");
        tokio::select! {
            () = self.next() => {}
            () = sleep(limit) => tracing::warn!("--drain-timeout has passed; ending all requests"),
        }
    }
}

/// The HTTP and gRPC servers of a process.
#[derive(Default)]
pub struct Servers {
    running: JoinSet<Result<()>>,
    closing: CancellationToken,
}

impl Servers {
    pub fn spawn<E: std::error::Error + Send + Sync + 'static>(
        &mut self,
        name: &'static str,
        server: impl Future<Output = Result<(), E>> + Send + 'static,
    ) {
        let failed = move |error| Error::new(error).context(format!("the {name} server failed"));
        self.running.spawn(server.map_err(failed));
    }

    /// Resolves when a server is to take no more requests, and to end with its last one.
    pub fn closing(&self) -> impl Future<Output = ()> + Send + use<> {
        self.closing.clone().cancelled_owned()
    }

    /// Resolves only if a server ends unasked.
    pub async fn failed(&mut self) -> Error {
        self.join().await.err().unwrap_or_else(|| anyhow!("the servers stopped"))
    }

    /// Closes the ports, and waits for the requests under way.
    pub async fn close(&mut self) -> Result<()> {
        self.closing.cancel();
        self.join().await
    }

    /// Fails the requests that the process's workers have left, and closes without waiting long.
    pub async fn end(mut self, monitor: &ProcessMonitor) {
        monitor.repository.get().inspect(|repository| repository.stop());
        let stop = |worker: Worker| spawn_blocking(move || worker.stop());
        let stop_workers = join_all(monitor.workers().iter().cloned().map(stop));
        if timeout(FAREWELL, async { tokio::join!(stop_workers, self.close()) }).await.is_err() {
            tracing::warn!("exiting without waiting for the last step or the last connections");
        }
    }

    async fn join(&mut self) -> Result<()> {
        while let Some(ended) = self.running.join_next().await {
            ended??;
        }
        Ok(())
    }
}
