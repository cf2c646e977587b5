//! One sequence's page tables, and what it gives to the prefix cache.

mod hits;

use std::collections::BTreeSet;
use std::ops::Range;

pub(crate) use self::hits::Unloaded;
use self::hits::snapshot;
use super::groups::GroupSet;
use super::{KvPool, Reuse, StateBlocks};
use crate::{CacheGroups, PAGE_TOKENS, PageChain, PageHash, PageId, TableUpdate, TokenId};

/// The next turn may differ in the last tokens of this prompt. It can still resume if they are
/// within this many blocks, or within this part of the window.
const PROMPT_END_BLOCKS_MIN: usize = 2;
const PROMPT_END_WINDOW_PARTS: usize = 4;

/// Pages of one group that hold `positions` positions.
fn pages_for(positions: u32) -> usize {
    (positions as usize).div_ceil(PAGE_TOKENS)
}

/// The blocks that a sequence holds for the groups of one kind.
#[derive(Debug)]
struct Table {
    set: GroupSet,
    /// The index of the first of `blocks`. Those before it have left the window.
    first: usize,
    blocks: Vec<PageId>,
}

impl Table {
    fn end(&self) -> usize {
        self.first + self.blocks.len()
    }

    /// Covers the blocks below `end`, or returns false once the pool is empty.
    fn grow(&mut self, pool: &mut KvPool, end: usize) -> bool {
        while self.end() < end {
            let Some(block) = pool.allocate(self.set.width) else { return false };
            self.blocks.push(block);
        }
        true
    }

    /// Where it ends when it holds all that it may of the blocks below `end`.
    fn reserved_end(&self, end: usize) -> usize {
        self.first + self.set.held_of(end - self.first)
    }
}

/// The lengths, in blocks, at which later requests are likely to leave this one's tokens. They
/// decide which of the blocks that leave a window are worth keeping.
#[derive(Clone, Copy, Debug)]
struct ResumePoints {
    /// The next turn leaves here, if it does not repeat the answer as it was generated.
    prompt_end: usize,
    /// Where this request left what the full groups had cached, such as a shared system prompt.
    /// With no full group that cannot be known, and so any block may be at such a point.
    fork: Option<usize>,
}

impl ResumePoints {
    fn reuse(self, set: GroupSet, index: usize) -> Reuse {
        let (Some(reach), Some(fork)) = (set.reach(), self.fork) else { return Reuse::Likely };
        let margin = PROMPT_END_BLOCKS_MIN.max(reach / PROMPT_END_WINDOW_PARTS);
        let serves = |end: usize, margin| index < end && end <= index + reach + margin;
        // At a fork, the margin is for a drafter that has the last cached block computed again.
        if serves(self.prompt_end, margin) || serves(fork, 1) {
            Reuse::Likely
        } else {
            Reuse::Unlikely
        }
    }
}

#[derive(Debug)]
pub(crate) struct PageTables {
    tables: Vec<Table>,
    /// `None` if the model has no recurrent state.
    pub state: Option<StateBlocks>,
    /// The executor has been told the blocks below this index.
    sent: usize,
    /// The blocks below this index came from the cache or have been offered to it.
    offered: usize,
    /// It outlives preemption, so no page is hashed twice. `None` when prefix caching is off.
    chain: Option<PageChain>,
    resume_points: ResumePoints,
    /// Whether it does without the last block that the cache has for it, if it can resume before that.
    pub recomputes_last_hit: bool,
    /// The blocks that it has in common with a running sequence, which may not be cached yet.
    pub shared_with_running: usize,
    /// Its blocks that have yet to come from a tier, by their position.
    pub loading: BTreeSet<(usize, PageId)>,
    /// Runs of tokens that all see each other. Neither a hit nor a chunk ends inside one.
    pub uncut: Vec<Range<u32>>,
}

impl PageTables {
    /// With no `chain`, the sequence neither reads nor fills the cache.
    pub fn new(groups: &CacheGroups, chain: Option<PageChain>, prompt_len: u32) -> Self {
        let table = |&set| Table { set, first: 0, blocks: Vec::new() };
        let prompt_end = prompt_len as usize / PAGE_TOKENS;
        Self {
            tables: groups.sets().iter().map(table).collect(),
            state: None,
            sent: 0,
            offered: 0,
            chain,
            resume_points: ResumePoints { prompt_end, fork: None },
            recomputes_last_hit: false,
            shared_with_running: 0,
            loading: BTreeSet::new(),
            uncut: Vec::new(),
        }
    }

    pub fn blocks(&self) -> impl Iterator<Item = PageId> {
        let in_tables = self.tables.iter().flat_map(|table| table.blocks.iter().copied());
        in_tables.chain(self.state.iter().flat_map(StateBlocks::blocks))
    }

    /// A page for each 16 positions from the first, or none at all if every group slides.
    pub fn unbroken_pages(&self) -> &[PageId] {
        let table = &self.tables[0];
        if table.set.slides { &[] } else { &table.blocks }
    }

    /// Every group has room for the positions below this.
    pub fn capacity(&self) -> u32 {
        (self.tables.iter().map(Table::end).min().unwrap_or(0) * PAGE_TOKENS) as u32
    }

    /// Whether it still holds every block that `position` attends to.
    pub fn reaches_back_from(&self, position: u32) -> bool {
        let index = position as usize / PAGE_TOKENS;
        self.tables.iter().all(|table| table.first <= table.set.first_read(index))
    }

    /// The most pages that it takes from the pool on its way to `positions` positions. Those that it
    /// gives up meanwhile do not count, since others may go on holding them.
    pub fn pages_to_come(&self, positions: u32) -> usize {
        let missing = |table: &Table| pages_for(positions).saturating_sub(table.end());
        self.tables.iter().map(|table| table.set.width * table.set.held_of(missing(table))).sum()
    }

    /// Takes as much as it may hold of a prefill to `positions`, as far as the pool has it.
    pub fn reserve(&mut self, pool: &mut KvPool, positions: u32) {
        for table in &mut self.tables {
            table.grow(pool, table.reserved_end(pages_for(positions)));
        }
    }

    /// Covers `positions` positions, or returns false once the pool is empty.
    pub fn grow(&mut self, pool: &mut KvPool, positions: u32) -> bool {
        self.tables.iter_mut().all(|table| table.grow(pool, pages_for(positions)))
    }

    /// Grows towards `positions` with at most `allowed` of the pool's available pages. Returns how
    /// many it took.
    pub fn grow_within(&mut self, pool: &mut KvPool, positions: u32, allowed: usize) -> usize {
        let mut taken = 0;
        for end in pages_for(self.capacity()) + 1..=pages_for(positions) {
            let short = self.tables.iter().filter(|table| table.end() < end);
            let cost: usize = short.map(|table| table.set.width).sum();
            if taken + cost > allowed || !self.grow(pool, (end * PAGE_TOKENS) as u32) {
                break;
            }
            taken += cost;
        }
        taken
    }

    /// Gives back the blocks beyond `positions` positions, which only drafts were in.
    pub fn trim(&mut self, pool: &mut KvPool, positions: u32) {
        let end = pages_for(positions);
        for table in &mut self.tables {
            let beyond = table.blocks.drain(end - table.first..).rev();
            beyond.for_each(|block| pool.release(block, Reuse::Unlikely));
        }
        self.sent = self.sent.min(end);
    }

    /// Adds the pages that the executor lacks for `positions` positions to a row's `updates`.
    pub fn send(&mut self, pool: &KvPool, positions: u32, updates: &mut Vec<TableUpdate>) {
        let (sent, end) = (self.sent, pages_for(positions));
        if sent == end {
            return;
        }
        self.sent = end;
        let mut group = 0;
        for table in &self.tables {
            let (first, groups_end) = (sent.max(table.first), group + table.set.width);
            if updates.len() < groups_end {
                updates.resize(groups_end, TableUpdate { first: first as u32, pages: Vec::new() });
            }
            for &block in &table.blocks[first - table.first..end - table.first] {
                let pages = updates[group..].iter_mut().zip(pool.pages(block));
                pages.for_each(|(update, page)| update.pages.push(page));
            }
            group = groups_end;
        }
    }

    /// `None` unless `tokens` fill that block and the sequence uses the cache.
    pub fn block_name(&mut self, tokens: &[TokenId], index: usize) -> Option<PageHash> {
        self.chain.as_mut()?.get(tokens, index)
    }

    /// Offers the cache every block that `computed` fills.
    pub fn publish(&mut self, pool: &mut KvPool, computed: &[TokenId]) {
        let Some(chain) = &mut self.chain else { return };
        while let Some(name) = chain.get(computed, self.offered) {
            for &Table { set, first, ref blocks } in &self.tables {
                let reuse = self.resume_points.reuse(set, self.offered);
                pool.publish(blocks[self.offered - first], name.in_kind(set.kind), reuse);
            }
            self.offered += 1;
        }
    }

    /// Gives up the blocks that no position from `computed` on attends to. They must have been
    /// published, and no step in flight may start before `computed`.
    pub fn slide(&mut self, pool: &mut KvPool, computed: u32) {
        for table in &mut self.tables {
            let first = table.set.first_held(computed as usize / PAGE_TOKENS);
            if first > table.first {
                let left = table.blocks.drain(..first - table.first);
                left.for_each(|block| pool.release(block, Reuse::Unlikely));
                table.first = first;
            }
        }
    }

    /// The next turn, or this sequence after a preemption, is likely to resume from these blocks.
    ///
    /// They are evicted in the order in which they go back here: the state and the windows first,
    /// since they are of no use without the full groups, and each table from its end, so that what
    /// stays is a prefix.
    pub fn release(&mut self, pool: &mut KvPool, tokens: &[TokenId]) {
        if let Some(state) = &mut self.state {
            state.release(pool, |blocks| snapshot(&mut self.chain, tokens, blocks));
        }
        for table in self.tables.iter_mut().rev() {
            table.blocks.drain(..).rev().for_each(|block| pool.release(block, Reuse::Likely));
            table.first = 0;
        }
        (self.sent, self.offered, self.loading) = Default::default();
    }
}
