//! What a drafter is shown of a running sequence.

use crate::{PageId, Request, RequestId, SlotId, TokenId};

/// A sequence between two steps, with none in flight.
#[derive(Clone, Copy, Debug)]
pub struct DraftSequence<'a> {
    pub id: RequestId,
    pub slot: SlotId,
    /// Differs each time that any sequence takes a slot, after a preemption too.
    pub admission: u64,
    /// With every token so far. Past its prompt, the last one is pending, at position `computed`.
    pub request: &'a Request,
    /// They cover every token of `request`, and `nodes` positions more. Those that hold no computed
    /// position may be other pages next time. Empty if every group has a window, unless the
    /// scheduler [lends pages](crate::DecodeFirstScheduler::lend_pages_to_drafter).
    pub pages: &'a [PageId],
    /// Positions that came from the cache or a hand-off at this admission. Their full pages may be
    /// shared with other sequences.
    pub inherited: u32,
    /// Positions whose keys and values the target model has, the inherited ones included.
    pub computed: u32,
    /// How many tokens past the pending one are wanted. Zero in prefill, and when there is no room.
    pub drafts: u32,
    /// How many nodes its tree may have beside the root; at least `drafts`.
    pub nodes: u32,
    /// Absent if it had no row in the executor's latest step, or speculation was off then.
    pub latest: Option<&'a FedTokens>,
}

/// What the latest step computed of one sequence.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FedTokens {
    /// The first position that it computed.
    pub start: u32,
    /// For each position from `start` up to `computed`, the index of its token among the step's.
    pub indices: Vec<u32>,
    /// The pick at every node, if the row was a tree.
    pub picks: Vec<TokenId>,
}
