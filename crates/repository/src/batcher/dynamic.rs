//! Batches requests that have nothing to do with each other. Any instance takes any of them.

use std::collections::BTreeMap;
use std::time::Instant;

use super::policy::Choice;
use super::{Batcher, Job, Load, Lost, Next, Policy, Ticket};
use crate::Error;

pub struct DynamicBatcher {
    policy: Policy,
    waiting: BTreeMap<Ticket, Job>,
}

impl DynamicBatcher {
    pub fn new(policy: Policy) -> Self {
        Self { policy, waiting: BTreeMap::new() }
    }
}

impl Batcher for DynamicBatcher {
    fn add(&mut self, job: Job, _: Instant) -> Result<(), Error> {
        self.waiting.insert(job.ticket, job);
        Ok(())
    }

    fn withdraw(&mut self, ticket: Ticket, _: &str) -> Lost {
        self.waiting.remove(&ticket);
        Lost::new()
    }

    fn next(&mut self, _: usize, load: Load, now: Instant) -> Next {
        match self.policy.choose(self.waiting.values(), load, now) {
            Choice::Take(tickets) => {
                Next::Run(tickets.iter().filter_map(|it| self.waiting.remove(it)).collect())
            }
            Choice::Wait(until) => Next::Wait(until),
        }
    }
}
