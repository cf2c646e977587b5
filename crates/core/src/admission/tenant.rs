//! Admission control for one tenant. What one tenant's clients do says nothing about another's.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Overloaded;
use super::forecast::{Demand, Forecast, Share};
use super::job::{Job, Patience, Standing};
use super::lengths::{History, Lengths};
use super::plan::{Candidate, Plan, may_join};
use super::timeouts::TimeoutDetector;
use crate::{Backlog, RequestId, RequestOutput};

/// Outside an overload, a request is too slow only if it needs this many times its patience.
const CLEARLY_LATE: f64 = 1.25;
/// Each request that was planned and started, and then was late after all, shrinks the batch by the
/// first part. Each that ends in time gives back the second.
const DOUBT_STEP: f64 = 0.06;
const TRUST_STEP: f64 = 0.03;
const DOUBT_MAX: f64 = 0.6;
/// An overload is over after half a client's patience with no sign of it, or after this long.
const LULL_MAX: Duration = Duration::from_secs(10);
/// Nobody is refused for a deadline before this many answers have shown how long they are.
const ANSWERS_MIN: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// The answer was complete.
    Stopped,
    /// It reached a limit, or failed.
    Cut,
    Abandoned,
}

#[derive(Debug, Default)]
pub(super) struct Tenant {
    jobs: BTreeMap<RequestId, Job>,
    /// The jobs that have not started.
    queued: Backlog,
    deadlines: usize,
    history: History,
    timeouts: TimeoutDetector,
    /// From the latest review, if any job has a limit on its patience.
    outlook: Option<Outlook>,
    /// Until then, requests that would be late are deferred.
    sheds_until: Duration,
    /// If no request arrives too late to be served before then, the flood of them has ended.
    flood_until: Duration,
    next_probe: Duration,
    /// The part by which the batch is smaller than forecasts allow, because they have been wrong.
    doubt: f64,
}

#[derive(Debug)]
struct Outlook {
    /// Includes the jobs that were accepted since the review.
    forecast: Forecast,
    lengths: Lengths,
    /// The highest `priority` value among the jobs that wait. A lower one goes ahead of them.
    last_priority: Option<i32>,
    /// The age of the oldest job that has no deadline.
    oldest: Duration,
}

impl Tenant {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn queued(&self) -> Backlog {
        self.queued
    }

    pub fn needs_review(&self) -> bool {
        self.deadlines > 0 || self.timeouts.timeout().is_some() || self.outlook.is_some()
    }

    fn patience(&self, job: &Job) -> Option<Duration> {
        match job.patience {
            Patience::Deadline(timeout) => Some(timeout),
            Patience::Unknown => self.timeouts.timeout().map(|timeout| timeout.shortest),
            Patience::Unlimited => None,
        }
    }

    pub fn admit(
        &mut self,
        id: RequestId,
        mut job: Job,
        speed_is_known: bool,
        now: Duration,
    ) -> Result<(), Overloaded> {
        let is_late = self.is_too_late(&job, speed_is_known, now);
        if is_late {
            self.refuse_if_sure(&mut job, now)?;
        } else if let Some(Outlook { forecast, lengths, .. }) = &mut self.outlook {
            forecast.add_waiting(lengths.whole(&job), now);
            if now < self.sheds_until {
                job.standing = Standing::Planned;
            }
        }
        self.queued = self.queued.with(job.prompt_tokens as usize);
        self.deadlines += usize::from(matches!(job.patience, Patience::Deadline(_)));
        self.jobs.insert(id, job);
        Ok(())
    }

    /// Whether the load would make a new job late. If so, that is a sign of overload.
    fn is_too_late(&mut self, job: &Job, speed_is_known: bool, now: Duration) -> bool {
        let (Some(outlook), Some(patience)) = (&self.outlook, self.patience(job)) else {
            return false;
        };
        let is_shedding = now < self.sheds_until;
        let goes_ahead = outlook.last_priority.is_some_and(|last| job.priority < last);
        if goes_ahead || !(is_shedding || speed_is_known) {
            return false;
        }
        let (forecast, work) = (&outlook.forecast, outlook.lengths.whole(job));
        let (wait, allowed) = (forecast.wait(now), patience.as_secs_f64());
        // A job that is too long even alone may be meant to run until its deadline cuts it off.
        if forecast.share.running_time(work.prefill, work.long_output, 1) > allowed {
            return is_shedding;
        }
        let running_time = forecast.running_time(work.prefill, work.long_output);
        let is_late = match is_shedding {
            true => !may_join(wait, running_time, allowed),
            false => wait + running_time > CLEARLY_LATE * allowed,
        };
        if is_late {
            if now >= self.flood_until {
                self.timeouts.unconfirm();
            }
            self.flood_until = self.flood_until.max(now + lull(patience));
            self.sheds_until = self.sheds_until.max(self.flood_until);
        }
        is_late
    }

    /// A late job that is not refused is deferred by the next review.
    fn refuse_if_sure(&mut self, job: &mut Job, now: Duration) -> Result<(), Overloaded> {
        let oldest = self.outlook.as_ref().map(|outlook| outlook.oldest).unwrap_or_default();
        match (job.patience, self.timeouts.timeout()) {
            (Patience::Deadline(timeout), _) if self.history.answers() >= ANSWERS_MIN => {
                Err(Overloaded::Deadline(timeout))
            }
            (Patience::Unknown, Some(timeout)) if timeout.is_confirmed(oldest, now) => {
                if now < self.next_probe {
                    return Err(Overloaded::Timeout(timeout.shortest));
                }
                self.next_probe = now + timeout.outlasted_at();
                job.is_probe = true;
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub fn observe(&mut self, output: &RequestOutput) {
        let job = self.jobs.get_mut(&output.id).expect("the request is this tenant's");
        job.generated += output.tokens.len() as u32;
        if let Some(cached_tokens) = output.cached_tokens.filter(|_| !job.has_started()) {
            job.cached_tokens = Some(cached_tokens);
            self.history.add_prompt(job.prompt_tokens, cached_tokens);
            self.queued = self.queued.without(job.prompt_tokens as usize);
        }
    }

    pub fn end(&mut self, id: RequestId, ending: Ending, now: Duration) {
        let job = self.jobs.remove(&id).expect("the request is this tenant's");
        if !job.has_started() {
            self.queued = self.queued.without(job.prompt_tokens as usize);
        }
        if job.generated > 0 {
            self.history.add_answer(job.generated, ending == Ending::Stopped);
        }
        if ending != Ending::Abandoned {
            self.doubt = (self.doubt - TRUST_STEP).max(0.0);
        }
        let was_deferred = job.standing == Standing::Deferred;
        match (job.patience, ending) {
            (Patience::Deadline(_), _) => self.deadlines -= 1,
            (_, Ending::Abandoned) => self.timeouts.hung_up(job.age(now), was_deferred, now),
            _ => self.timeouts.answered(),
        }
    }

    fn lengths(&self) -> Lengths {
        self.history.lengths(self.jobs.values().map(|job| job.generated).max().unwrap_or(0))
    }

    pub fn demand(&self, now: Duration) -> Demand {
        let lengths = self.lengths();
        let works = self.jobs.values().map(|job| lengths.whole(job));
        let (prefill, output) =
            works.fold((0.0, 1.0), |sum, work| (sum.0 + work.prefill, sum.1 + work.output));
        Demand {
            requests: self.jobs.values().filter(|job| job.standing != Standing::Deferred).count(),
            prefill_ratio: prefill / output,
            is_shedding: now < self.sheds_until,
        }
    }

    /// Returns the jobs to pause, which are never all of them.
    pub fn review(&mut self, share: Share, now: Duration) -> Vec<RequestId> {
        self.note_patient_clients(now);
        if self.deadlines == 0 && self.timeouts.timeout().is_none() {
            self.jobs.values_mut().for_each(|job| job.standing = Standing::Unplanned);
            self.outlook = None;
            return Vec::new();
        }
        let lengths = self.lengths();
        let candidates = self.candidates(lengths, now);
        let serving_all = Plan::serving_all(&candidates, share, now);
        let shedding = Plan::shedding(&candidates, share, 1.0 - self.doubt, now);
        if shedding.in_time > serving_all.in_time {
            let patience = self.jobs.values().filter_map(|job| self.patience(job)).min();
            self.sheds_until = self.sheds_until.max(now + patience.map_or(LULL_MAX, lull));
        }
        let Plan { forecast, mut deferred, held, .. } =
            if now < self.sheds_until { shedding } else { serving_all };
        if deferred.len() == self.jobs.len() {
            deferred.clear();
        }
        self.record_standings(&deferred, now);
        let waiting = self.jobs.values().filter(|job| !job.has_started());
        let waiting = waiting.filter(|job| job.standing != Standing::Deferred);
        let last_priority = waiting.map(|job| job.priority).max();
        let untimed = self.jobs.values().filter(|it| !matches!(it.patience, Patience::Deadline(_)));
        let oldest = untimed.map(|job| job.age(now)).max().unwrap_or_default();
        self.outlook = Some(Outlook { forecast, lengths, last_priority, oldest });
        [deferred, held].concat()
    }

    fn record_standings(&mut self, deferred: &[RequestId], now: Duration) {
        let was_let_down = |job: &Job| job.standing == Standing::Planned && job.has_started();
        // Those that fail together are one error of the forecast.
        if deferred.iter().any(|id| was_let_down(&self.jobs[id])) {
            self.doubt = (self.doubt + DOUBT_STEP).min(DOUBT_MAX);
        }
        let kept = if now < self.sheds_until { Standing::Planned } else { Standing::Unplanned };
        self.jobs.values_mut().for_each(|job| job.standing = kept);
        for id in deferred {
            self.jobs.get_mut(id).expect("it was a candidate").standing = Standing::Deferred;
        }
    }

    fn note_patient_clients(&mut self, now: Duration) {
        self.timeouts.expire(self.sheds_until, now);
        let Some(timeout) = self.timeouts.timeout() else { return };
        for job in self.jobs.values_mut() {
            if job.patience == Patience::Unknown && job.age(now) > timeout.outlasted_at() {
                (job.patience, job.is_probe) = (Patience::Unlimited, false);
                self.timeouts.outlasted();
            }
        }
    }

    /// Those that have started, nearest to their end first, and then the others in their turn.
    fn candidates(&self, lengths: Lengths, now: Duration) -> Vec<Candidate> {
        let mut jobs: Vec<_> = self.jobs.iter().collect();
        jobs.sort_by_key(|(_, job)| match job.has_started() {
            true => (false, lengths.left(job).output as i64),
            false => (true, job.priority.into()),
        });
        let candidate = |(&id, job): (&RequestId, &Job)| Candidate {
            id,
            has_started: job.has_started(),
            whole: lengths.whole(job),
            left: lengths.left(job),
            age: job.age(now).as_secs_f64(),
            patience: self.patience(job).map(|patience| patience.as_secs_f64()),
            is_planned: job.standing == Standing::Planned,
            is_probe: job.is_probe,
        };
        jobs.into_iter().map(candidate).collect()
    }
}

fn lull(patience: Duration) -> Duration {
    (patience / 2).min(LULL_MAX)
}
