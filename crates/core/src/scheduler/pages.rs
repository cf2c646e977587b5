//! One sequence's pages, and its dealings with the prefix cache.

use crate::cache::KvPool;
use crate::{PAGE_TOKENS, PageHash, PageId, TableUpdate, TokenId};

/// Pages that hold `positions` positions.
pub(super) fn pages_for(positions: u32) -> usize {
    (positions as usize).div_ceil(PAGE_TOKENS)
}

#[derive(Debug)]
pub(super) struct PageTable {
    pages: Vec<PageId>,
    /// How many of `pages` the executor has been told.
    sent: usize,
    /// How many of `pages` came from the cache or have been offered to it.
    offered: usize,
    /// The root, then the names of full pages as far as they have been needed. It outlives
    /// preemption, so no page is hashed twice. Empty when prefix caching is off.
    chain: Vec<PageHash>,
    /// Whether it does without the last page that the cache has for it.
    pub recomputes_last_hit: bool,
}

impl PageTable {
    /// With no `root`, the sequence neither reads nor fills the cache.
    pub fn new(root: Option<PageHash>) -> Self {
        let chain = Vec::from_iter(root);
        Self { pages: Vec::new(), sent: 0, offered: 0, chain, recomputes_last_hit: false }
    }

    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// The name of page `index`, if `tokens` fill it.
    fn hash(&mut self, tokens: &[TokenId], index: usize) -> Option<PageHash> {
        let (full_pages, _) = tokens.as_chunks::<PAGE_TOKENS>();
        full_pages.get(index)?;
        while self.chain.len() <= index + 1 {
            let next = self.chain.last()?.child(&full_pages[self.chain.len() - 1]);
            self.chain.push(next);
        }
        Some(self.chain[index + 1])
    }

    /// The pages of `reusable` that it would take from the cache.
    pub fn hits(&mut self, pool: &KvPool, reusable: &[TokenId]) -> Vec<PageId> {
        let mut hits: Vec<_> = (0..).map_while(|at| pool.find(&self.hash(reusable, at)?)).collect();
        hits.pop_if(|_| self.recomputes_last_hit);
        hits
    }

    /// Takes pages for `positions` positions, from the cache as far as it has `reusable`, provided
    /// that `headroom` pages stay available. Returns the positions found in the cache.
    pub fn acquire(
        &mut self,
        pool: &mut KvPool,
        reusable: &[TokenId],
        positions: u32,
        headroom: usize,
    ) -> Option<u32> {
        let hits = self.hits(pool, reusable);
        let at_no_cost = hits.iter().filter(|&&page| pool.is_held(page)).count();
        if pages_for(positions) - at_no_cost + headroom > pool.available() {
            return None;
        }
        hits.iter().for_each(|&page| pool.share(page));
        self.offered = hits.len();
        self.pages = hits;
        assert!(self.grow(pool, positions), "the pool has the pages that it counted");
        Some((self.offered * PAGE_TOKENS) as u32)
    }

    /// Covers `positions` positions, or returns false once the pool is empty.
    pub fn grow(&mut self, pool: &mut KvPool, positions: u32) -> bool {
        while self.pages.len() < pages_for(positions) {
            let Some(page) = pool.allocate() else { return false };
            self.pages.push(page);
        }
        true
    }

    /// Gives back the pages beyond `positions` positions, which only drafts were in.
    pub fn trim(&mut self, pool: &mut KvPool, positions: u32) {
        self.pages.drain(pages_for(positions)..).rev().for_each(|page| pool.release(page));
        self.sent = self.sent.min(self.pages.len());
    }

    /// The pages that the executor lacks for `positions` positions.
    pub fn send(&mut self, positions: u32) -> Option<TableUpdate> {
        let first = std::mem::replace(&mut self.sent, pages_for(positions));
        let pages = self.pages[first..self.sent].to_vec();
        (!pages.is_empty()).then_some(TableUpdate { first: first as u32, pages })
    }

    /// Offers the cache every page that `computed` fills.
    pub fn publish(&mut self, pool: &mut KvPool, computed: &[TokenId]) {
        while let Some(hash) = self.hash(computed, self.offered) {
            pool.publish(self.pages[self.offered], hash);
            self.offered += 1;
        }
    }

    /// Last page first, so that the cache evicts a page before those that lead to it.
    pub fn release(&mut self, pool: &mut KvPool) {
        self.pages.drain(..).rev().for_each(|page| pool.release(page));
        (self.sent, self.offered) = (0, 0);
    }
}
