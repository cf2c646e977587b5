//! What `/health` and `/metrics` report.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use baton_worker::Worker;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::registry::Registry;

/// Exists before the worker does, so that the process is live while its model loads.
#[derive(Default)]
pub struct ProcessMonitor {
    registry: Mutex<Registry>,
    /// Several if the process runs a whole group.
    pub workers: OnceLock<Vec<Worker>>,
}

impl ProcessMonitor {
    /// None until the model has loaded.
    pub fn workers(&self) -> &[Worker] {
        self.workers.get().map_or(&[], Vec::as_slice)
    }

    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl baton_api::Monitor for ProcessMonitor {
    fn liveness(&self) -> Result<(), String> {
        self.workers().iter().try_for_each(Worker::liveness)
    }

    fn metrics(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry()).expect("writing to a string cannot fail");
        text
    }
}
