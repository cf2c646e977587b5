//! What a model drafter asks of an executor between two steps.

use crate::{PageId, SlotId, TokenId};

/// What the plans for a drafter's model depend on.
#[derive(Clone, Copy, Debug)]
pub struct DraftLimits {
    /// No position of the drafter reaches this.
    pub max_positions: u32,
    /// Whether each token comes with the target's state at the position before it.
    pub reads_states: bool,
}

/// At most `max_num_batched_tokens` tokens, and no slot has two rows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DraftPlan {
    pub rows: Vec<DraftRow>,
}

impl DraftPlan {
    /// Of the first pass.
    pub fn num_tokens(&self) -> u32 {
        self.rows.iter().map(|row| row.tokens.len() as u32).sum()
    }

    /// The first, and one for each further draft of the row that wants most.
    pub fn num_passes(&self) -> u32 {
        self.rows.iter().map(|row| row.drafts.max(1)).max().unwrap_or(0)
    }
}

/// One sequence's part. The drafter has a KV pool with the same page ids as the target's, and its
/// own page table for each slot.
#[derive(Clone, Debug, PartialEq)]
pub struct DraftRow {
    pub slot: SlotId,
    /// The drafter's position of the first token, which may be below the real one.
    pub start: u32,
    /// What the first pass feeds; never empty. Each further pass feeds the draft before it.
    pub tokens: Vec<TokenId>,
    /// The index in the drafter's page table at which `new_pages` go.
    pub first_new_page: u32,
    /// With the pages that the table already has, these cover every position below [`Self::end`].
    pub new_pages: Vec<PageId>,
    /// For a drafter that reads the target's states, the state that goes with each token, as an
    /// index among the tokens of the latest step, rows end to end. Otherwise empty.
    pub states: Vec<u32>,
    /// How many tokens to draft, one a pass. With none, the row only fills the drafter's pages.
    pub drafts: u32,
    /// The real position of the first draft, which chooses the sampler's noise.
    pub first_draft_at: u32,
}

impl DraftRow {
    /// The drafter's position after the last that the row writes. The last draft is never fed.
    pub fn end(&self) -> u32 {
        self.start + self.tokens.len() as u32 + self.drafts.saturating_sub(1)
    }
}
