//! What a model has done since it was loaded, in the terms of Triton's statistics.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use baton_pt2::Timings;

#[derive(Clone, Debug, Default)]
pub struct Statistics {
    pub last_inference: Option<SystemTime>,
    /// Rows of the requests that succeeded.
    pub inference_count: u64,
    /// Batches that succeeded.
    pub execution_count: u64,
    /// Requests, each from its arrival to its answer.
    pub success: Tally,
    pub fail: Tally,
    /// The wait of each request that succeeded.
    pub queue: Tally,
    /// For each request that succeeded, the times of its batch.
    pub compute: Compute,
    /// For each batch, by its rows.
    pub batches: BTreeMap<usize, Compute>,
    /// Requests that wait or run now.
    pub pending_requests: usize,
    /// Sequences that have begun and not ended.
    pub live_sequences: usize,
    /// How often a process of the model has ended unasked.
    pub crashes: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Compute {
    /// Joining the inputs.
    pub input: Tally,
    /// Running the package, with the transfers to and from its device.
    pub infer: Tally,
    /// Splitting the outputs.
    pub output: Tally,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub count: u64,
    pub total: Duration,
}

impl Statistics {
    pub(crate) fn count_batch(&mut self, rows: usize, timings: Timings) {
        self.execution_count += 1;
        self.batches.entry(rows).or_default().add(timings);
    }

    pub(crate) fn count_success(&mut self, rows: usize, queued: Duration, timings: Timings) {
        self.last_inference = Some(SystemTime::now());
        self.inference_count += rows as u64;
        self.success.add(queued + timings.total());
        self.queue.add(queued);
        self.compute.add(timings);
    }
}

impl Compute {
    fn add(&mut self, timings: Timings) {
        self.input.add(timings.input);
        self.infer.add(timings.infer);
        self.output.add(timings.output);
    }
}

impl Tally {
    pub(crate) fn add(&mut self, time: Duration) {
        self.count += 1;
        self.total += time;
    }
}
