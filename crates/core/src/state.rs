//! What a row does to the recurrent state of its slot.
//!
//! A stored state is always at a page boundary, which is the slot's *base*. The tokens since then
//! are *pending*: the executor keeps their inputs, and replays them at the start of each row. A row
//! that commits a token past the next boundary writes the state at the last such boundary. Nothing
//! else writes a state, and none is ever copied.

use std::sync::Arc;

use crate::{PAGE_TOKENS, PageId, Row, TREE_DEPTH_MAX};

/// The most tokens at the end of a chunk that it may leave uncommitted.
pub const UNCOMMITTED_TOKENS_MAX: u32 = 8;
/// Fewer tokens than this are pending when a row starts.
pub const PENDING_TOKENS_MAX: u32 = (PAGE_TOKENS + TREE_DEPTH_MAX) as u32;

/// The pages of one state; see [`CacheLayout::state_pages`](crate::CacheLayout::state_pages).
pub type StatePages = Arc<[PageId]>;

/// Takes effect before its row runs. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StateUpdate {
    /// The state at the start of the row, which is a sequence's first and starts at a boundary.
    /// A row at position 0 needs none, since it starts from zeros.
    pub read: Option<StatePages>,
    /// Where the next states go. A sequence's first row has it, and a later row has it to leave
    /// the latest state behind as a snapshot. The pages may hold anything until they are written.
    pub write: Option<StatePages>,
    /// A chunk's last tokens that count only from the next row on, as accepted drafts do.
    pub uncommitted: u32,
}

/// One slot's state, as an executor tracks it from row to row.
#[derive(Clone, Debug, Default)]
pub struct SlotState {
    base: u32,
    read: Option<StatePages>,
    write: Option<StatePages>,
}

/// The states that one row reads and writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateStep {
    /// The row replays the pending tokens from this position to its start.
    pub base: u32,
    /// The state at `base`, or `None` for zeros.
    pub read: Option<StatePages>,
    /// The boundary whose state the row writes, and where. These may be the pages that it reads.
    pub write: Option<(u32, StatePages)>,
}

impl SlotState {
    /// Moves past `row`, which starts at position `start`. An error says what is wrong with the row.
    pub fn advance(&mut self, row: &Row, start: u32) -> Result<StateStep, &'static str> {
        let StateUpdate { read, write, .. } = row.state.clone();
        if start == 0 || read.is_some() {
            *self = Self { base: start, read: read.filter(|_| start > 0), write: None };
        }
        self.write = write.or(self.write.take());
        let pages = self.write.as_ref().ok_or("a slot has no pages for its state")?;
        if !(self.base..self.base + PENDING_TOKENS_MAX).contains(&start) {
            return Err("a row does not follow its slot's state");
        }
        let committed = start + row.num_committed();
        let boundary = committed - committed % PAGE_TOKENS as u32;
        let write = (boundary > self.base).then(|| (boundary, pages.clone()));
        let step = StateStep { base: self.base, read: self.read.clone(), write };
        if step.write.is_some() {
            (self.base, self.read) = (boundary, Some(pages.clone()));
        }
        Ok(step)
    }
}
