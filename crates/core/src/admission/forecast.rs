//! When one tenant's requests will start and end. Times are in seconds.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::lengths::Work;
use super::speed::{Speed, StepCost};
use crate::SchedulerConfig;

/// What a tenant asks of the device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// Its requests that are not deferred.
    pub requests: usize,
    /// Tokens of prefill for each token of output.
    pub prefill_ratio: f64,
    /// Whether it sheds load, and so makes way for another tenant that does.
    pub is_shedding: bool,
}

/// The device as one tenant finds it, with the others' work counted into the base cost of a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub slots: usize,
    cost: StepCost,
    /// Tokens that one step prefills at most.
    prefill_budget: f64,
    prefill_ratio: f64,
}

impl Share {
    pub fn of(index: usize, demands: &[Demand], speed: &Speed, config: &SchedulerConfig) -> Self {
        let (own, slots, tenants) =
            (demands[index], speed.slots(config.max_num_seqs), demands.len());
        let cost = speed.cost();
        let (mut sequences, mut prefill) = (0, 0.0);
        for other in demands[..index].iter().chain(&demands[index + 1..]) {
            let most = if other.is_shedding { own.requests + 1 } else { slots };
            let running = other.requests.min(most).min(slots / tenants);
            sequences += running;
            prefill += running as f64 * other.prefill_ratio;
        }
        let budget = f64::from(config.max_num_batched_tokens);
        let prefill = prefill.min(budget - budget / tenants as f64);
        let others = sequences as f64 * cost.per_sequence + prefill * cost.per_prefill_token;
        Self {
            slots: slots - sequences,
            cost: StepCost { base: cost.base + others, ..cost },
            prefill_budget: budget - prefill,
            prefill_ratio: own.prefill_ratio,
        }
    }

    /// From a request's start to its end, while `batch` run and each that ends is replaced.
    pub fn running_time(&self, prefill: f64, output: f64, batch: usize) -> f64 {
        let StepCost { base, per_sequence, per_prefill_token } = self.cost;
        let beside = ((batch - 1) as f64 * self.prefill_ratio).min(self.prefill_budget);
        let step = base + batch as f64 * per_sequence + beside * per_prefill_token;
        self.prefill_time(prefill) + output * step
    }

    fn prefill_time(&self, tokens: f64) -> f64 {
        tokens * (self.cost.per_prefill_token + self.cost.base / self.prefill_budget)
    }
}

/// Requests are added in the order in which they will start, each in the slot that is free first.
#[derive(Debug)]
pub(super) struct Forecast {
    pub share: Share,
    /// The most requests that run at once.
    pub batch: usize,
    /// When the latest request of each slot ends.
    ends: BinaryHeap<Reverse<Duration>>,
    /// When all the prompts so far have been computed.
    prefilled_at: f64,
}

impl Forecast {
    pub fn new(share: Share, batch: usize) -> Self {
        Self { share, batch, ends: BinaryHeap::new(), prefilled_at: 0.0 }
    }

    pub fn occupied_slots(&self) -> usize {
        self.ends.len()
    }

    pub fn running_time(&self, prefill: f64, output: f64) -> f64 {
        self.share.running_time(prefill, output, self.batch)
    }

    /// How long the next request would wait to start.
    pub fn wait(&self, now: Duration) -> f64 {
        let first_end = self.ends.peek().filter(|_| self.ends.len() >= self.batch);
        let slot_free_at = first_end.map_or(now, |&Reverse(end)| end.max(now));
        slot_free_at.as_secs_f64().max(self.prefilled_at) - now.as_secs_f64()
    }

    /// Adds a request that has a slot already, even beyond the batch.
    pub fn add_running(&mut self, work: Work, now: Duration) {
        self.start(work, now.as_secs_f64());
    }

    pub fn add_waiting(&mut self, work: Work, now: Duration) {
        let start = now.as_secs_f64() + self.wait(now);
        while self.ends.len() >= self.batch {
            self.ends.pop();
        }
        self.start(work, start);
    }

    fn start(&mut self, work: Work, start: f64) {
        self.prefilled_at = self.prefilled_at.max(start) + self.share.prefill_time(work.prefill);
        let end = start + self.running_time(work.prefill, work.output);
        self.ends.push(Reverse(Duration::try_from_secs_f64(end).unwrap_or(Duration::MAX)));
    }
}
