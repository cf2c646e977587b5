//! Which of a tenant's requests run, so that as many as possible end in time. Times are in seconds.

use std::time::Duration;

use super::forecast::{Forecast, Share};
use super::lengths::{Work, mean};
use crate::RequestId;

/// A request starts only if it should end within this part of its client's patience.
const PATIENCE_USED_MAX: f64 = 0.9;
/// When a request joins a plan its wait counts twice, up to this part of its patience. Otherwise
/// plans would be full of requests that are barely in time, and a small error would make all late.
const WAIT_MARGIN_MAX: f64 = 0.2;
/// Of the time that a lone request has to spare, a larger batch may take this part.
const SPARE_TIME_USED_MAX: f64 = 0.75;

/// An unfinished request, as a plan sees it.
#[derive(Debug)]
pub(super) struct Candidate {
    pub id: RequestId,
    pub has_started: bool,
    pub whole: Work,
    pub left: Work,
    pub age: f64,
    /// `None` if its client waits for as long as it takes.
    pub patience: Option<f64>,
    pub is_planned: bool,
    pub is_probe: bool,
}

/// Whether a request that waits and then runs for so long ends in time with room to spare.
pub(super) fn may_join(wait: f64, running_time: f64, patience: f64) -> bool {
    wait + wait.min(WAIT_MARGIN_MAX * patience) + running_time <= PATIENCE_USED_MAX * patience
}

#[derive(Debug)]
pub(super) struct Plan {
    pub forecast: Forecast,
    /// Requests with a limit on their patience that will end within it.
    pub in_time: usize,
    /// These would be late, and make way for the others.
    pub deferred: Vec<RequestId>,
    /// These will be in time, but wait although slots are free, so that the batch stays fast.
    pub held: Vec<RequestId>,
}

impl Plan {
    /// What the scheduler does by itself. `candidates` are in the order in which they would start.
    pub fn serving_all(candidates: &[Candidate], share: Share, now: Duration) -> Self {
        let mut plan = Self::new(share, share.slots.min(candidates.len()));
        for candidate in candidates {
            plan.in_time += usize::from(plan.is_in_time(candidate, true, now) == Some(true));
            plan.add(candidate, now);
        }
        plan
    }

    /// Leaves out the requests that would be late, and keeps the batch small enough for the others.
    /// `trust`, from 0 to 1, scales the batch that the forecast allows.
    pub fn shedding(candidates: &[Candidate], share: Share, trust: f64, now: Duration) -> Self {
        let batch = (largest_batch(candidates, share) as f64 * trust).ceil() as usize;
        let mut plan = Self::new(share, batch);
        for candidate in candidates {
            let is_in_time = plan.is_in_time(candidate, candidate.is_planned, now);
            if is_in_time == Some(false) || candidate.is_probe {
                plan.deferred.push(candidate.id);
                continue;
            }
            let needs_slot = !plan.keeps_running(candidate);
            if is_in_time.is_some() {
                plan.in_time += 1;
                if needs_slot && batch < share.slots && plan.forecast.occupied_slots() >= batch {
                    plan.held.push(candidate.id);
                }
            }
            plan.add(candidate, now);
        }
        plan
    }

    fn new(share: Share, batch: usize) -> Self {
        let forecast = Forecast::new(share, batch);
        Self { forecast, in_time: 0, deferred: Vec::new(), held: Vec::new() }
    }

    /// The batch may be a little too large, or noise in the forecast would pause streams.
    fn keeps_running(&self, candidate: &Candidate) -> bool {
        let batch = self.forecast.batch;
        candidate.has_started && self.forecast.occupied_slots() <= batch + batch / 4
    }

    /// A request that runs gets the benefit of the doubt, since giving it up wastes its work.
    fn is_in_time(&self, candidate: &Candidate, has_joined: bool, now: Duration) -> Option<bool> {
        let Candidate { left, age, .. } = *candidate;
        let (patience, forecast) = (candidate.patience?, &self.forecast);
        if self.keeps_running(candidate) {
            return Some(age + forecast.running_time(left.prefill, left.short_output) <= patience);
        }
        let wait = age + forecast.wait(now);
        let running_time = forecast.running_time(left.prefill, left.long_output);
        Some(match has_joined {
            true => wait + running_time <= PATIENCE_USED_MAX * patience,
            false => may_join(wait, running_time, patience),
        })
    }

    fn add(&mut self, candidate: &Candidate, now: Duration) {
        if self.keeps_running(candidate) {
            self.forecast.add_running(candidate.left, now);
        } else {
            self.forecast.add_waiting(candidate.left, now);
        }
    }
}

/// The largest batch in which a typical request ends well in time. On a CPU a full batch may make
/// every answer late, and it is little more efficient than a small one.
fn largest_batch(candidates: &[Candidate], share: Share) -> usize {
    let time = |work: Work, batch| share.running_time(work.prefill, work.long_output, batch);
    let limited = candidates.iter().filter_map(|candidate| {
        let allowed = PATIENCE_USED_MAX * candidate.patience?;
        (time(candidate.whole, 1) <= allowed).then_some((candidate.whole, allowed))
    });
    let typical = Work {
        prefill: mean(limited.clone().map(|(work, _)| work.prefill)),
        long_output: mean(limited.clone().map(|(work, _)| work.long_output)),
        ..Work::default()
    };
    let (alone, allowed) = (time(typical, 1), mean(limited.map(|(_, allowed)| allowed)));
    let target = alone + SPARE_TIME_USED_MAX * (allowed - alone);
    (1..=share.slots).rfind(|&batch| time(typical, batch) <= target).unwrap_or(1)
}
