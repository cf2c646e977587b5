//! One sequence's recurrent state, and the snapshots of it that it leaves in the prefix cache.
//!
//! A state takes as much memory as thousands of tokens of KV, so there are few snapshots: near the
//! end of a prompt, where the sequence leaves a cached prefix, and wherever it stops running.
//! A snapshot is never a copy. The sequence leaves its block behind, and writes on in a fresh one.

use std::collections::VecDeque;
use std::mem;

use super::{KvPool, Reuse};
use crate::{PAGE_TOKENS, PageHash, PageId, Request, StateUpdate, UNCOMMITTED_TOKENS_MAX};

/// A snapshot is worth its memory if it saves a token for each of its pages, and this many blocks.
const SAVED_BLOCKS_MIN: usize = 2;

/// The blocks of a prompt that its snapshot covers. The next turn often differs in the last tokens,
/// as when a template drops `<think>`.
pub(super) fn prompt_snapshot_blocks(prompt_len: usize) -> usize {
    prompt_len.saturating_sub(UNCOMMITTED_TOKENS_MAX as usize) / PAGE_TOKENS
}

/// The state after so many blocks of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Snapshot {
    pub blocks: usize,
    pub name: PageHash,
}

/// A snapshot that the sequence's rows write or read. It is held until a later state is collected.
#[derive(Clone, Copy, Debug)]
struct Held {
    snapshot: Snapshot,
    block: PageId,
    reuse: Reuse,
}

/// Positions are boundaries, counted in blocks.
#[derive(Debug, Default)]
pub(crate) struct StateBlocks {
    width: usize,
    prompt_end: usize,
    /// Whether the request ends with its first token, as the prefill worker's part of a hand-off
    /// does. Its snapshot is then what is handed off, so it is always taken.
    only_prefills: bool,
    /// The last boundary that the sequence can reach.
    last: usize,
    /// The block that the next state goes to. It is given up with the last state.
    own: Option<PageId>,
    /// The snapshots that no launched row has written yet, in order.
    planned: VecDeque<Snapshot>,
    held: VecDeque<Held>,
    /// Where the latest state is, as of the rows launched and as of those collected.
    launched: usize,
    collected: usize,
    /// The latest snapshot that was worth its memory. A later one saves only the tokens since then.
    last_kept: usize,
    /// What the next row must tell the executor.
    unsent: StateUpdate,
}

impl StateBlocks {
    pub fn new(width: usize, request: &Request, final_len: u32) -> Self {
        let only_prefills = final_len as usize <= request.tokens.len() + 1;
        let prompt = if only_prefills { request.tokens.len() } else { request.prompt_len as usize };
        let last = (final_len as usize - 1) / PAGE_TOKENS;
        let prompt_end = prompt_snapshot_blocks(prompt);
        Self { width, prompt_end, only_prefills, last, ..Self::default() }
    }

    pub fn blocks(&self) -> impl Iterator<Item = PageId> {
        self.held.iter().map(|held| held.block).chain(self.own)
    }

    /// The most blocks that it may take from the cache, if there is a limit.
    pub fn hit_max(&self) -> Option<usize> {
        self.only_prefills.then_some(self.prompt_end)
    }

    /// Where it means to enter snapshots into the cache.
    pub fn upcoming(&self) -> impl Iterator<Item = usize> {
        let in_flight = self.held.iter().map(|held| held.snapshot.blocks);
        let planned = self.planned.iter().map(|next| next.blocks);
        in_flight.filter(|&blocks| blocks > self.collected).chain(planned)
    }

    /// Whether a snapshot at `later` is worth its memory to whoever could resume at `earlier`.
    pub fn is_worth_keeping(&self, earlier: usize, later: usize) -> bool {
        later >= earlier + SAVED_BLOCKS_MIN.max(self.width.div_ceil(PAGE_TOKENS))
    }

    /// Starts from a snapshot that the caller holds for it, or else from position 0. `fork` is
    /// where the sequence leaves the prefix that the full groups have. `at` names a snapshot, unless
    /// prefix caching is off.
    pub fn start(
        &mut self,
        pool: &mut KvPool,
        resumed: Option<(Snapshot, PageId)>,
        fork: Option<usize>,
        at: impl FnMut(usize) -> Option<Snapshot>,
    ) {
        let base = resumed.map_or(0, |(snapshot, _)| snapshot.blocks);
        (self.launched, self.collected, self.last_kept) = (base, base, base);
        let fork = fork.filter(|&fork| fork < self.prompt_end && self.is_worth_keeping(base, fork));
        let prompt_end = Some(self.prompt_end).filter(|&end| end > base);
        self.planned = fork.into_iter().chain(prompt_end).filter_map(at).collect();
        if let Some((snapshot, block)) = resumed {
            self.held.push_back(Held { snapshot, block, reuse: Reuse::Likely });
            self.unsent.read = Some(pool.pages(block).collect());
        }
        self.take_block(pool);
    }

    fn take_block(&mut self, pool: &mut KvPool) {
        let block = pool.allocate(self.width).expect("the pool has the pages that it counted");
        self.own = Some(block);
        self.unsent.write = Some(pool.pages(block).collect());
    }

    /// By how many tokens `end` is too late for a row to write the next planned snapshot.
    fn overshoot(&self, end: u32) -> u32 {
        let beyond =
            |next: &Snapshot| end.saturating_sub(((next.blocks + 1) * PAGE_TOKENS) as u32 - 1);
        self.planned.front().map_or(0, beyond)
    }

    /// Where a chunk that could run to `end` must end, so as to write the next planned snapshot.
    /// The last chunk of a prefill leaves a few tokens uncommitted instead, which saves a step.
    pub fn chunk_end(&self, end: u32, is_last: bool) -> u32 {
        let overshoot = self.overshoot(end);
        if is_last && overshoot <= UNCOMMITTED_TOKENS_MAX { end } else { end - overshoot }
    }

    /// Takes note of a row that ends at `end`, or of a tree whose root does.
    pub fn launch(&mut self, end: u32) -> StateUpdate {
        let uncommitted = self.overshoot(end);
        self.launched = (end - uncommitted) as usize / PAGE_TOKENS;
        StateUpdate { uncommitted, ..mem::take(&mut self.unsent) }
    }

    /// Whether the latest row writes a planned snapshot. [`Self::leave_snapshot`] must then follow.
    pub fn is_at_snapshot(&self) -> bool {
        self.planned.front().is_some_and(|next| next.blocks == self.launched)
    }

    /// Leaves the state of the latest row behind, if a fresh block leaves `headroom` pages available.
    /// One that saves little evicts nothing that is likely to be read again.
    pub fn leave_snapshot(&mut self, pool: &mut KvPool, headroom: usize, is_prefilled: bool) {
        let snapshot = self.planned.pop_front().expect("it is at a snapshot");
        let reuse = self.reuse();
        let is_final = self.launched == self.last || (self.only_prefills && is_prefilled);
        let spare = pool.available().saturating_sub(headroom);
        let may_evict = reuse == Reuse::Likely || self.only_prefills;
        let allowed = if may_evict { spare } else { spare.min(pool.expendable()) };
        if !is_final && allowed < self.width {
            return;
        }
        let block = self.own.take().expect("a row has written it");
        self.held.push_back(Held { snapshot, block, reuse });
        if reuse == Reuse::Likely {
            self.last_kept = self.launched;
        }
        if !is_final {
            self.take_block(pool);
        }
    }

    fn reuse(&self) -> Reuse {
        let is_worth = self.is_worth_keeping(self.last_kept, self.launched);
        if is_worth { Reuse::Likely } else { Reuse::Unlikely }
    }

    /// Takes in a collected row, which has committed the positions below `end`.
    pub fn collect(&mut self, pool: &mut KvPool, end: u32) {
        let base = end as usize / PAGE_TOKENS;
        if mem::replace(&mut self.collected, base) == base {
            return;
        }
        while let Some(held) = self.held.pop_front_if(|held| held.snapshot.blocks < base) {
            pool.release(held.block, held.reuse);
        }
        if let Some(held) = self.held.front().filter(|held| held.snapshot.blocks == base) {
            pool.publish(held.block, held.snapshot.name, held.reuse);
        }
    }

    /// Gives up its blocks, with the latest state as a snapshot if `at` can name it.
    pub fn release(&mut self, pool: &mut KvPool, at: impl FnOnce(usize) -> Option<Snapshot>) {
        if let Some(own) = self.own.take() {
            // While it holds a snapshot, its own block has not been written.
            if self.held.is_empty()
                && let Some(snapshot) = at(self.collected)
            {
                pool.publish(own, snapshot.name, self.reuse());
            }
            pool.release(own, Reuse::Unlikely);
        }
        self.held.drain(..).for_each(|held| pool.release(held.block, held.reuse));
        self.planned.clear();
        self.unsent = StateUpdate::default();
    }
}
