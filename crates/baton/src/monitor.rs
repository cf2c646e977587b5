//! What `/health` and `/metrics` report.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use baton_worker::Worker;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;

/// Exists before the worker does, so that the process is live while its model loads.
#[derive(Default)]
pub struct ProcessMonitor {
    registry: Mutex<Registry>,
    pub worker: OnceLock<Worker>,
}

impl ProcessMonitor {
    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl baton_api::Monitor for ProcessMonitor {
    fn liveness(&self) -> Result<(), String> {
        self.worker.get().map_or(Ok(()), Worker::liveness)
    }

    fn metrics(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry()).expect("writing to a string cannot fail");
        text
    }
}
