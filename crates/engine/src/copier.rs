//! The contract for moving blocks between a device and the cache's tiers.

use std::time::Duration;

use baton_core::{CopyEvent, CopyJob, StepSample};

/// Runs jobs beside the steps, in any order, and answers each as [`CopyJob`] says.
pub trait Copier: Send {
    /// It must not block.
    fn start(&mut self, job: CopyJob);

    /// What has happened since the last call. If nothing has, it waits up to `patience`. A copy that
    /// fails is an event like any other, and a tier that hangs is paused.
    fn poll(&mut self, patience: Duration) -> Vec<CopyEvent>;

    /// Shows how fast the model computes, which a load has to beat.
    fn observe_step(&mut self, _step: StepSample) {}
}
