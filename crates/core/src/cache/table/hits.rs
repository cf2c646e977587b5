//! What a sequence takes from the prefix cache: what is there, and what others are about to bring.

use super::{PageTables, Table, pages_for};
use crate::cache::groups::GroupSet;
use crate::cache::{KvPool, Snapshot, StateBlocks};
use crate::image::span_cut_at;
use crate::{BlockKind, CacheGroups, CacheKind, PAGE_TOKENS, PageChain, PageHash, PageId, TokenId};

/// What the cache has of a sequence, in blocks.
#[derive(Clone, Copy, Debug)]
struct Hit {
    /// Every group can resume after this many.
    blocks: usize,
    /// The full groups have this many, if there are any.
    in_full_groups: Option<usize>,
}

/// What a sequence got from the cache with its pages.
#[derive(Debug)]
pub(crate) struct Acquired {
    pub positions: u32,
    pub to_load: Vec<Unloaded>,
}

/// A sequence's block that has yet to be filled from a tier.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unloaded {
    pub name: PageHash,
    /// In the sequence, counted in blocks. A snapshot has that of the last block that it covers.
    pub position: usize,
    pub block: PageId,
}

impl PageTables {
    /// The positions of `reusable` that it would take from the cache.
    pub fn cached_tokens(
        &mut self,
        pool: &KvPool,
        groups: &CacheGroups,
        reusable: &[TokenId],
    ) -> u32 {
        (self.hit(groups, reusable, |name| pool.can_supply(name)).blocks * PAGE_TOKENS) as u32
    }

    /// Those that it would take if there were no tiers.
    pub fn tokens_in_pool(
        &mut self,
        pool: &KvPool,
        groups: &CacheGroups,
        reusable: &[TokenId],
    ) -> u32 {
        (self.hit(groups, reusable, |name| pool.find(name).is_some()).blocks * PAGE_TOKENS) as u32
    }

    fn hit(
        &mut self,
        groups: &CacheGroups,
        reusable: &[TokenId],
        has: impl Fn(&PageHash) -> bool,
    ) -> Hit {
        let hit_max = self.within_hit_max(reusable.len() / PAGE_TOKENS);
        let mut is_cached = |kind, index| {
            name(&mut self.chain, reusable, kind, index).is_some_and(|name| has(&name))
        };
        let in_full_groups = groups
            .has_full()
            .then(|| (0..).take_while(|&index| is_cached(CacheKind::Full.into(), index)).count());
        let limit = in_full_groups.map_or(hit_max, |blocks| blocks.min(hit_max));
        let mut longest_hit = |mut limit| loop {
            let blocks = groups.longest_hit(limit, &mut is_cached);
            let Some(span) = span_cut_at(&self.uncut, (blocks * PAGE_TOKENS) as u32) else {
                break blocks;
            };
            limit = span.start as usize / PAGE_TOKENS;
        };
        let mut blocks = longest_hit(limit);
        if self.recomputes_last_hit
            && let Some(shorter) = blocks.checked_sub(1)
            && longest_hit(shorter) == shorter
        {
            blocks = shorter;
        }
        Hit { blocks, in_full_groups }
    }

    /// Names all full blocks of `tokens`. Returns how many of them the cache may supply, given that
    /// only the first `reusable` tokens may come from there.
    pub fn name_blocks(&mut self, tokens: &[TokenId], reusable: usize) -> usize {
        if let Some(chain) = &mut self.chain {
            chain.get(tokens, (tokens.len() / PAGE_TOKENS).saturating_sub(1));
        }
        self.within_hit_max(reusable / PAGE_TOKENS)
    }

    /// The name of the last full block of `tokens`, which stands for all before it too.
    pub fn last_name(&mut self, tokens: &[TokenId]) -> Option<PageHash> {
        self.chain.as_mut()?.get(tokens, (tokens.len() / PAGE_TOKENS).checked_sub(1)?)
    }

    fn within_hit_max(&self, blocks: usize) -> usize {
        self.state.as_ref().and_then(StateBlocks::hit_max).map_or(blocks, |max| max.min(blocks))
    }

    /// Among the blocks that both have named.
    pub fn common_blocks(&self, other: &Self) -> usize {
        let chains = self.chain.as_ref().zip(other.chain.as_ref());
        chains.map_or(0, |(own, theirs)| own.common_pages(theirs))
    }

    /// The longest hit, up to `limit` blocks, that it has yet to bring into the cache.
    pub fn upcoming(&self, limit: usize) -> Option<usize> {
        let is_loading = self.loading.first().is_some_and(|&(position, _)| position < limit);
        let loaded = is_loading.then_some(self.offered);
        match &self.state {
            Some(state) => state.upcoming().chain(loaded).filter(|&blocks| blocks <= limit).max(),
            None => (is_loading || self.offered < limit).then_some(limit),
        }
    }

    /// Whether a hit of `blocks` would spare it enough of `reusable` to be worth waiting for.
    pub fn gains_by_waiting(
        &mut self,
        pool: &KvPool,
        groups: &CacheGroups,
        reusable: &[TokenId],
        blocks: usize,
    ) -> bool {
        let now = self.tokens_in_pool(pool, groups, reusable) as usize / PAGE_TOKENS;
        let is_worth = self.state.as_ref().is_none_or(|state| state.is_worth_keeping(now, blocks));
        is_worth
            && blocks > now
            && blocks >= self.hit(groups, reusable, |name| pool.can_supply(name)).blocks
    }

    /// Takes the pages for a prefill to `positions`, from the cache as far as it has the first
    /// `reusable` of `tokens`, provided that `headroom` pages stay available.
    pub fn acquire(
        &mut self,
        pool: &mut KvPool,
        groups: &CacheGroups,
        tokens: &[TokenId],
        reusable: usize,
        positions: u32,
        headroom: usize,
    ) -> Option<Acquired> {
        let hit = self.hit(groups, &tokens[..reusable], |name| pool.can_supply(name));
        let resumed =
            self.state.as_ref().and_then(|_| snapshot(&mut self.chain, tokens, hit.blocks));
        let mut names_in = |set: GroupSet| -> Vec<_> {
            let name = |index| name(&mut self.chain, tokens, set.kind.into(), index);
            (set.first_held(hit.blocks)..hit.blocks).filter_map(name).collect()
        };
        let names: Vec<_> = self.tables.iter().map(|table| names_in(table.set)).collect();

        let is_held = |name: &PageHash| pool.find(name).is_some_and(|block| pool.is_held(block));
        let states = 1 + usize::from(resumed.is_some_and(|snapshot| !is_held(&snapshot.name)));
        let mut needed = headroom + states * groups.state_pages();
        for (&Table { set, .. }, names) in self.tables.iter().zip(&names) {
            // A shared block that will leave the window has to be replaced from the pool.
            let at_no_cost = names.iter().filter(|name| !set.slides && is_held(name)).count();
            let blocks = set.held_of(pages_for(positions) - set.first_held(hit.blocks));
            needed += set.width * (blocks - at_no_cost);
        }
        if needed > pool.available() {
            return None;
        }

        // All that the pool has is held before anything is allocated, which could evict it.
        for name in names.iter().flatten().chain(resumed.as_ref().map(|snapshot| &snapshot.name)) {
            pool.find(name).into_iter().for_each(|block| pool.share(block));
        }
        let mut to_load = Vec::new();
        let mut block_for = |name, position, width, is_read| {
            pool.find(&name).unwrap_or_else(|| {
                let block = pool.allocate(width).expect("the pool has the pages that it counted");
                to_load.extend(bool::then_some(is_read, Unloaded { name, position, block }));
                block
            })
        };
        for (table, names) in self.tables.iter_mut().zip(names) {
            let set = table.set;
            table.first = set.first_held(hit.blocks);
            // Before the window, a table that is kept whole for a drafter can do with any block.
            let block =
                |(at, name)| block_for(name, at, set.width, at >= set.first_read(hit.blocks));
            table.blocks = (table.first..).zip(names).map(block).collect();
        }
        let resumed =
            resumed.map(|it| (it, block_for(it.name, it.blocks - 1, groups.state_pages(), true)));
        let fork = hit.in_full_groups.map(|blocks| blocks.max(self.shared_with_running));
        if let Some(state) = &mut self.state {
            let redone = usize::from(self.recomputes_last_hit);
            let fork = fork.map(|blocks| blocks.saturating_sub(redone));
            state.start(pool, resumed, fork, |blocks| snapshot(&mut self.chain, tokens, blocks));
        }
        self.reserve(pool, positions);
        (self.offered, self.resume_points.fork) = (hit.blocks, fork);
        self.loading = to_load.iter().map(|it| (it.position, it.block)).collect();
        Some(Acquired { positions: (hit.blocks * PAGE_TOKENS) as u32, to_load })
    }
}

/// Names the block of `kind` at `index` of `tokens`.
fn name(
    chain: &mut Option<PageChain>,
    tokens: &[TokenId],
    kind: BlockKind,
    index: usize,
) -> Option<PageHash> {
    Some(chain.as_mut()?.get(tokens, index)?.in_kind(kind))
}

/// The snapshot after `blocks` of `tokens`, cached or not.
pub(super) fn snapshot(
    chain: &mut Option<PageChain>,
    tokens: &[TokenId],
    blocks: usize,
) -> Option<Snapshot> {
    Some(Snapshot { blocks, name: name(chain, tokens, BlockKind::State, blocks.checked_sub(1)?)? })
}
