//! The matchers of the requests that have a grammar, and their masks for a step.

use std::collections::HashMap;

use baton_core::{DecodeFirstScheduler, RequestId, SlotId, StepPlan, TokenMask};
use baton_grammar::{GrammarError, Matcher};
use rayon::prelude::*;

/// A row of a plan that samples under a grammar: its index and its slot.
pub(crate) type MaskedRow = (usize, SlotId);

/// A matcher reads its request's tokens from the scheduler, so preemption is nothing to it.
#[derive(Default)]
pub(crate) struct Matchers(HashMap<RequestId, Box<Matcher>>);

impl Matchers {
    pub fn insert(&mut self, id: RequestId, matcher: Box<Matcher>) {
        self.0.insert(id, matcher);
    }

    pub fn remove(&mut self, id: RequestId) {
        self.0.remove(&id);
    }

    /// Drops the matchers of the requests that have ended.
    pub fn prune(&mut self, scheduler: &DecodeFirstScheduler) {
        self.0.retain(|&id, _| scheduler.is_unfinished(id));
    }

    pub fn masked_rows(&self, plan: &StepPlan, scheduler: &DecodeFirstScheduler) -> Vec<MaskedRow> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let has_matcher =
            |slot| scheduler.running_in(slot).is_some_and(|(id, _)| self.0.contains_key(&id));
        let rows = plan.rows.iter().enumerate();
        let rows = rows.filter(|(_, row)| row.sample && has_matcher(row.slot));
        rows.map(|(index, row)| (index, row.slot)).collect()
    }

    /// Every earlier step must have been committed. A request whose matcher fails is ended, and its
    /// row, like that of any request that has ended, has no mask and is discarded.
    pub fn masks(
        &mut self,
        rows: &[MaskedRow],
        scheduler: &mut DecodeFirstScheduler,
    ) -> Vec<TokenMask> {
        let jobs = rows.iter().filter_map(|&(row, slot)| {
            let (id, request) = scheduler.running_in(slot)?;
            Some((row, id, request, self.0.remove(&id)?))
        });
        let results: Vec<_> = Vec::from_iter(jobs)
            .into_par_iter()
            .map(|(row, id, request, mut matcher)| {
                (row, id, matcher.mask(request.output(), &request.stop_tokens), matcher)
            })
            .collect();
        let mut masks = Vec::with_capacity(results.len());
        for (row, id, mask, matcher) in results {
            match mask {
                Ok(allowed) => {
                    masks.push(TokenMask { row, allowed });
                    self.0.insert(id, matcher);
                }
                Err(error) => scheduler.fail(id, failure(&error)),
            }
        }
        masks
    }
}

/// What the client is told.
pub(crate) fn failure(error: &GrammarError) -> String {
    format!("the constraint cannot be applied: {error}")
}
