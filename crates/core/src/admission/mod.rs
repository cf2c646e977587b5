//! Admission control: which requests a worker refuses, and which it sets aside under overload.
//!
//! An answer that ends after its client has left is wasted work. So the controller forecasts when
//! each request will end, and compares that with its deadline, or with the timeout that its tenant's
//! clients have shown by hanging up. It does nothing while all requests will be in time.
//!
//! Invariant: a request that was accepted is never dropped here, only deferred. So a wrong forecast
//! costs a wait. Time is an argument, counted from any fixed moment.

mod forecast;
mod job;
mod lengths;
mod plan;
mod speed;
mod tenant;
mod timeouts;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use self::forecast::Share;
use self::job::Job;
use self::speed::Speed;
pub use self::speed::StepSample;
use self::tenant::{Ending, Tenant};
use crate::{
    Backlog, FinishReason, QueueFull, Request, RequestId, RequestOutput, SchedulerConfig, TenantId,
};

/// Reviews are this far apart for each unfinished request, so they take a small part of the time.
const REVIEW_INTERVAL_PER_REQUEST: Duration = Duration::from_micros(20);

/// Why a valid request is refused for now.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Overloaded {
    #[error(transparent)]
    QueueFull(#[from] QueueFull),
    #[error(
        "the server is overloaded, and could not finish the request within its deadline of \
         {0:.1?}; retry later or allow more time"
    )]
    Deadline(Duration),
    #[error(
        "the server is overloaded, and could not finish the request within the {0:.1?} after \
         which recent clients hung up; retry later"
    )]
    Timeout(Duration),
}

/// Follows every request of one worker from its arrival to its end.
#[derive(Debug)]
pub struct AdmissionController {
    config: SchedulerConfig,
    speed: Speed,
    /// A tenant is forgotten with its last request, so a past overload refuses nobody.
    tenants: BTreeMap<TenantId, Tenant>,
    owners: HashMap<RequestId, TenantId>,
    next_review: Duration,
    /// Whether the latest review paused any request.
    has_paused: bool,
}

impl AdmissionController {
    pub fn new(config: SchedulerConfig) -> Self {
        let (speed, tenants, owners, next_review) = Default::default();
        Self { config, speed, tenants, owners, next_review, has_paused: false }
    }

    /// Accepts or refuses a valid request, which would join `backlog`. `timeout` is the time until
    /// its deadline.
    pub fn admit(
        &mut self,
        id: RequestId,
        request: &Request,
        timeout: Option<Duration>,
        backlog: Backlog,
        now: Duration,
    ) -> Result<(), Overloaded> {
        self.check_room(request, backlog)?;
        let job = Job::new(request, timeout, self.config.max_model_len, now);
        let tenant = self.tenants.entry(request.tenant).or_default();
        tenant.admit(id, job, self.speed.is_measured_under_load(), now)?;
        self.owners.insert(id, request.tenant);
        Ok(())
    }

    /// A queue that others have filled still has room for a tenant's equal part of it.
    fn check_room(&self, request: &Request, backlog: Backlog) -> Result<(), QueueFull> {
        self.config.check_room(backlog, request).or_else(|full| {
            let others = self.tenants.iter().filter(|&(&id, _)| id != request.tenant);
            let others = others.filter(|(_, tenant)| tenant.queued().requests > 0).count() as u32;
            let own = self.tenants.get(&request.tenant).map(Tenant::queued).unwrap_or_default();
            let has_room = others > 0 && self.config.fits_part_of_queue(own, request, others + 1);
            if has_room { Ok(()) } else { Err(full) }
        })
    }

    pub fn observe_step(&mut self, step: StepSample) {
        self.speed.observe(step);
    }

    pub fn observe_output(&mut self, output: &RequestOutput, now: Duration) {
        let tenant = self.owners.get(&output.id).and_then(|owner| self.tenants.get_mut(owner));
        let Some(tenant) = tenant else { return };
        tenant.observe(output);
        match output.finish {
            Some(FinishReason::Stop) => self.end(output.id, Ending::Stopped, now),
            Some(_) => self.end(output.id, Ending::Cut, now),
            None => {}
        }
    }

    /// The gateway needs no more of the answer, as after a stop string.
    pub fn cancel(&mut self, id: RequestId, now: Duration) {
        self.end(id, Ending::Stopped, now);
    }

    /// The client has left, or its deadline has passed.
    pub fn abandon(&mut self, id: RequestId, now: Duration) {
        self.end(id, Ending::Abandoned, now);
    }

    fn end(&mut self, id: RequestId, ending: Ending, now: Duration) {
        let Some(owner) = self.owners.remove(&id) else { return };
        let tenant = self.tenants.get_mut(&owner).expect("it has a request");
        tenant.end(id, ending, now);
        if tenant.is_empty() {
            self.tenants.remove(&owner);
        }
    }

    /// Forgets every request.
    pub fn clear(&mut self) {
        self.tenants.clear();
        self.owners.clear();
    }

    /// Returns all the requests that are to be paused from now on, or `None` for no change. To be
    /// called before each step, and before an idle scheduler sleeps.
    pub fn review(&mut self, scheduler_is_idle: bool, now: Duration) -> Option<HashSet<RequestId>> {
        let is_due = scheduler_is_idle || now >= self.next_review;
        if !is_due || !(self.has_paused || self.tenants.values().any(Tenant::needs_review)) {
            return None;
        }
        self.next_review = now + REVIEW_INTERVAL_PER_REQUEST * self.owners.len() as u32;
        let demands: Vec<_> = self.tenants.values().map(|tenant| tenant.demand(now)).collect();
        let mut paused = HashSet::new();
        for (index, tenant) in self.tenants.values_mut().enumerate() {
            let share = Share::of(index, &demands, &self.speed, &self.config);
            paused.extend(tenant.review(share, now));
        }
        self.has_paused = !paused.is_empty();
        Some(paused)
    }
}
