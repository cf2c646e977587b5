//! The contract of whatever guesses tokens.

use baton_core::{DraftSequence, SchedulerConfig, SlotId, SpeculationLimits, TokenTree};

use crate::{DeviceError, Executor};

/// So many sequences can count on trees of full size. Logits take much memory, and more would not pay.
const WHOLE_TREES: u32 = 16;

/// What is fixed about a drafter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DrafterInfo {
    /// The most tokens that it guesses past the pending one.
    pub drafts_max: u32,
    /// Nodes of a tree for each token that it guesses ahead: 1 for a chain.
    pub nodes_per_draft: u32,
    /// Nodes, beside the root, that a tree has whatever its drafts.
    pub nodes_fixed: u32,
    /// The time of one pass of its model over that of a step of the target; zero with no model.
    pub pass_cost: f32,
    /// Whether what it keeps for a position depends on the token after it. The last page of a
    /// cache hit is then computed again.
    pub looks_ahead: bool,
    /// Whether it keeps keys and values of its own under [`DraftSequence::pages`].
    pub borrows_pages: bool,
}

impl DrafterInfo {
    /// A drafter of chains that has no model.
    pub fn chain(drafts_max: u32) -> Self {
        Self {
            drafts_max,
            nodes_per_draft: 1,
            nodes_fixed: 0,
            pass_cost: 0.0,
            looks_ahead: false,
            borrows_pages: false,
        }
    }

    /// The most nodes, beside the root, of a tree with `drafts` drafts.
    pub fn nodes(&self, drafts: u32) -> u32 {
        self.nodes_fixed + self.nodes_per_draft * drafts
    }

    /// The nodes of its largest tree.
    pub fn row_tokens(&self) -> u32 {
        1 + self.nodes(self.drafts_max)
    }

    /// Room for a chain in every slot that may speculate, and for a few trees of any size.
    pub fn limits(
        &self,
        scheduler: &SchedulerConfig,
        running_max: Option<u32>,
    ) -> SpeculationLimits {
        let rows =
            running_max.map_or(scheduler.max_num_seqs, |max| max.min(scheduler.max_num_seqs));
        let chains = rows.saturating_mul(1 + self.drafts_max);
        let logits = chains.max(rows.min(WHOLE_TREES) * self.row_tokens());
        SpeculationLimits {
            logits_max: logits.clamp(scheduler.max_num_seqs, scheduler.max_num_batched_tokens),
            nodes_max: self.row_tokens(),
            branches: self.row_tokens() > 1 + self.drafts_max,
        }
    }
}

/// What one call of [`Drafter::draft`] gave, and what it took.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Drafts {
    /// At most one for each sequence, rooted in its pending token and within its `nodes`. That of a
    /// request with a grammar is a chain.
    pub trees: Vec<(SlotId, TokenTree)>,
    /// Passes of the drafter's model.
    pub passes: u32,
    /// Tokens that those passes fed, in all.
    pub tokens_fed: u32,
}

/// Guesses are only ever verified, so a drafter cannot change what a request gets.
pub trait Drafter: Send {
    fn info(&self) -> DrafterInfo;

    /// Called once before each step while speculation is on, with no step in flight, and never
    /// while it is off. `sequences` are those that run, in prefill too, except any that can never
    /// have a draft: it has too few tokens to go.
    fn draft(
        &mut self,
        executor: &mut dyn Executor,
        sequences: &[DraftSequence],
    ) -> Result<Drafts, DeviceError>;

    /// Every sequence is gone, and no page holds what it did.
    fn reset(&mut self);
}
