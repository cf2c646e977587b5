//! What host memory and disk keep of the prefix cache, after the device has evicted it.
//!
//! A block is saved while the pool still has it, so that no request waits for an eviction. A tier
//! evicts in the order in which the pool does, only later.

use std::mem;

use lru::LruCache;

use crate::PageHash;

/// The quicker one is first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    Host,
    Disk,
}

impl Tier {
    pub const ALL: [Self; 2] = [Self::Host, Self::Disk];

    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Disk => "disk",
        }
    }
}

#[derive(Clone, Debug)]
pub struct TierConfig {
    pub tier: Tier,
    /// In pages.
    pub capacity: u64,
    /// The most pages in one save, unless a single block has more.
    pub batch_pages: u64,
    /// The blocks that it has from an earlier process, oldest first, with their pages.
    pub blocks: Vec<(PageHash, u32)>,
}

/// Counted in pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TierStats {
    pub capacity: u64,
    pub used: u64,
    pub saved: u64,
    pub loaded: u64,
    /// Of saves and loads.
    pub failed: u64,
}

/// The names in one tier. Its bytes are the business of whoever does the copies.
#[derive(Debug)]
pub(crate) struct TierIndex {
    pub tier: Tier,
    pub stats: TierStats,
    pub batch_pages: u64,
    pub is_paused: bool,
    /// The pages of each block.
    stored: LruCache<PageHash, u32>,
    /// The blocks of the pool that it should have and lacks, in the order in which they were offered.
    unsaved: LruCache<PageHash, ()>,
    /// No longer stored, though their bytes have yet to be deleted.
    evicted: Vec<PageHash>,
    /// What has come or gone since the changes were last taken.
    changed: Vec<PageHash>,
}

impl TierIndex {
    pub fn new(TierConfig { tier, capacity, batch_pages, blocks }: TierConfig) -> Self {
        let mut index = Self {
            tier,
            stats: TierStats { capacity, ..TierStats::default() },
            batch_pages,
            is_paused: false,
            stored: LruCache::unbounded(),
            unsaved: LruCache::unbounded(),
            evicted: Vec::new(),
            changed: Vec::new(),
        };
        blocks.into_iter().for_each(|(name, pages)| index.insert(name, pages));
        index.make_room(0);
        index.changed = Vec::new();
        index
    }

    pub fn has(&self, name: &PageHash) -> bool {
        self.stored.contains(name)
    }

    pub fn can_supply(&self, name: &PageHash) -> bool {
        !self.is_paused && self.has(name)
    }

    /// A block is saved once the pool would hand out fewer pages than this before it. So half of the
    /// host tier is for what has left the pool, however large that is. The disk takes every block at
    /// once, to have it after a restart.
    pub fn lead(&self) -> u64 {
        match self.tier {
            Tier::Host => self.stats.capacity / 2,
            Tier::Disk => u64::MAX,
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &PageHash> {
        self.stored.iter().map(|(name, _)| name)
    }

    /// Counts as a use of the block. Returns whether the tier has it.
    pub fn touch(&mut self, name: &PageHash) -> bool {
        self.stored.get(name).is_some()
    }

    /// The pool has used a block of `pages` that is worth keeping.
    pub fn offer(&mut self, name: PageHash, pages: u32) {
        let fits = u64::from(pages) <= self.stats.capacity;
        if !self.touch(&name) && !self.unsaved.contains(&name) && fits {
            self.unsaved.put(name, ());
        }
    }

    /// The pool will keep the block for long, so the tier's copy is the first to go.
    pub fn demote(&mut self, name: &PageHash) {
        self.stored.demote(name);
    }

    pub fn next_unsaved(&self) -> Option<PageHash> {
        self.unsaved.peek_lru().map(|(&name, ())| name)
    }

    /// The block is being saved, or the pool no longer has it.
    pub fn withdraw(&mut self, name: &PageHash) {
        self.unsaved.pop(name);
    }

    /// The pool has lost all its blocks.
    pub fn withdraw_all(&mut self) {
        self.unsaved.clear();
    }

    /// Evicts blocks until `pages` more would fit.
    pub fn make_room(&mut self, pages: u64) {
        self.shrink_to(self.stats.capacity.saturating_sub(pages));
    }

    pub fn shrink_to(&mut self, pages: u64) {
        while self.stats.used > pages
            && let Some((&oldest, _)) = self.stored.peek_lru()
        {
            self.evict(oldest);
        }
    }

    pub fn insert(&mut self, name: PageHash, pages: u32) {
        self.withdraw(&name);
        self.stored.put(name, pages);
        self.stats.used += u64::from(pages);
        self.changed.push(name);
    }

    pub fn evict(&mut self, name: PageHash) {
        if let Some(pages) = self.stored.pop(&name) {
            self.stats.used -= u64::from(pages);
            self.evicted.push(name);
            self.changed.push(name);
        }
    }

    pub fn take_evicted(&mut self) -> Vec<PageHash> {
        mem::take(&mut self.evicted)
    }

    pub fn take_changed(&mut self) -> Vec<PageHash> {
        mem::take(&mut self.changed)
    }

    pub fn assert_consistent(&self, is_in_pool: impl Fn(&PageHash) -> bool) {
        assert_eq!(self.stats.used, self.stored.iter().map(|(_, &pages)| u64::from(pages)).sum());
        assert!(self.stats.used <= self.stats.capacity, "{:?} is overfull", self.tier);
        assert!(self.unsaved.iter().all(|(name, ())| is_in_pool(name) && !self.has(name)));
    }
}
