//! Drafts with a second model inside the executor.
//!
//! That model keeps its keys and values under the page ids of the sequence's first cache group, but in a pool of its
//! own, which is not written while speculation is off and is never handed off. So what it holds is
//! tracked here, and neither the scheduler nor the prefix cache knows of it.
//!
//! A drafter misses tokens while speculation is paused, and when a request comes from the prefix
//! cache or another worker. A draft model computes what it missed, at most one token budget between
//! two steps, and gives that request no drafts meanwhile. EAGLE-3 and MTP need the model's hidden
//! states, which are kept for one step only, so they skip what they missed. Their last entry in a
//! page depends on the next token, so the last page of a cache hit is computed again if the window
//! groups can resume before it.

mod cursor;
mod stamps;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use baton_core::{DraftLimits, DraftPlan, DraftSequence, SlotId, TokenTree};

use self::{cursor::DraftCursor, stamps::Stamps};
use crate::{DeviceError, Drafter, DrafterInfo, Drafts, Executor};

#[derive(Clone, Copy, Debug)]
pub struct ModelDrafterConfig {
    pub drafts_max: u32,
    /// As in [`DrafterInfo`].
    pub pass_cost: f32,
    pub model: DraftLimits,
    /// That of the executor. It bounds the catching up between two steps.
    pub max_num_batched_tokens: u32,
}

pub struct ModelDrafter {
    config: ModelDrafterConfig,
    stamps: Stamps,
    cursors: HashMap<SlotId, DraftCursor>,
}

impl ModelDrafter {
    pub fn new(config: ModelDrafterConfig) -> Self {
        Self { config, stamps: Stamps::default(), cursors: HashMap::new() }
    }

    /// The rows of the next plan, and the sequence of each.
    fn plan<'a>(
        &mut self,
        sequences: &'a [DraftSequence<'a>],
    ) -> (DraftPlan, Vec<&'a DraftSequence<'a>>) {
        let Self { config: ModelDrafterConfig { model, .. }, stamps, cursors } = self;
        let mut behind = Vec::new();
        for sequence in sequences {
            // Waiting for a sequence's first states also lets the pages that it inherited be stamped.
            let lacks_states = model.reads_states && sequence.latest.is_none();
            if lacks_states || sequence.request.tokens.len() > model.max_positions as usize {
                continue;
            }
            let fresh = || DraftCursor::new(sequence, *model, stamps);
            let cursor = cursors.entry(sequence.slot).or_insert_with(fresh);
            if cursor.admission != sequence.admission {
                *cursor = fresh();
            }
            behind.push((cursor.update(sequence, stamps), sequence));
        }
        // Those that keep up go first, so that one that is far behind costs no other its drafts.
        behind.sort_by_key(|&(tokens, _)| tokens);

        let (mut plan, mut planned) = (DraftPlan::default(), Vec::new());
        let mut budget = self.config.max_num_batched_tokens;
        for (tokens, sequence) in behind {
            let tokens = tokens.min(budget);
            if tokens > 0 {
                budget -= tokens;
                let cursor = cursors.get_mut(&sequence.slot).expect("it was just updated");
                plan.rows.push(cursor.row(sequence, tokens, stamps));
                planned.push(sequence);
            }
        }
        (plan, planned)
    }
}

impl Drafter for ModelDrafter {
    fn info(&self) -> DrafterInfo {
        let ModelDrafterConfig { drafts_max, pass_cost, model, .. } = self.config;
        DrafterInfo {
            pass_cost,
            looks_ahead: model.reads_states,
            borrows_pages: true,
            ..DrafterInfo::chain(drafts_max)
        }
    }

    fn draft(
        &mut self,
        executor: &mut dyn Executor,
        sequences: &[DraftSequence],
    ) -> Result<Drafts, DeviceError> {
        let (plan, planned) = self.plan(sequences);
        if plan.rows.is_empty() {
            return Ok(Drafts::default());
        }
        let guesses = executor.draft(&plan)?;
        let complete = guesses.iter().map(Vec::len).eq(plan.rows.iter().map(|x| x.drafts as usize));
        assert!(complete, "the executor must return the drafts that each row asks for");

        let mut drafts = Drafts { passes: plan.num_passes(), ..Drafts::default() };
        for ((row, sequence), guesses) in plan.rows.iter().zip(planned).zip(guesses) {
            drafts.tokens_fed += row.end() - row.start;
            if !guesses.is_empty() {
                let pending = sequence.request.tokens[sequence.computed as usize];
                drafts.trees.push((row.slot, TokenTree::chain(pending, &guesses)));
            }
            let cursor = self.cursors.get_mut(&row.slot).expect("it made the row");
            cursor.ran(sequence, row, guesses, &mut self.stamps);
        }
        Ok(drafts)
    }

    fn reset(&mut self) {
        *self = Self::new(self.config);
    }
}
