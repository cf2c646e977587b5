//! The pages of KV memory and the prefix cache over them.
//!
//! Pages are held, cached and evicted in [blocks](super::groups), and a block goes by the id of its
//! first page. Taking, finding or giving back a block takes constant time for each of its pages.

mod offload;

use std::collections::{BTreeSet, HashMap};
use std::{iter, mem};

use super::RouteCache;
use super::lru::Lru;
use super::tiers::TierIndex;
use crate::{PageHash, PageId};

/// Every page is in exactly one of three states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolUsage {
    pub free: u32,
    /// In use by a sequence, cached or not.
    pub held: u32,
    /// Cached, and in use by no sequence.
    pub evictable: u32,
}

impl PoolUsage {
    pub fn total(&self) -> u32 {
        self.free + self.held + self.evictable
    }
}

/// What entered and left the cache, tiers included, by [`PageHash::prefix`]. The losses came first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PageChanges {
    pub lost: Vec<u64>,
    pub gained: Vec<u64>,
}

/// Whether a later request is expected to read a cached block. The unlikely ones are evicted first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reuse {
    #[default]
    Unlikely,
    /// The oldest of the likely ones, which the host tier has been offered. Only the pool says this.
    Fading,
    Likely,
}

impl Reuse {
    const ALL: [Self; 3] = [Self::Unlikely, Self::Fading, Self::Likely];
}

#[derive(Clone, Debug, Default)]
struct Block {
    holders: u32,
    width: u32,
    name: Option<PageHash>,
    reuse: Reuse,
    /// Whether it has entered the cache since the changes were last taken, and is still there.
    is_unreported: bool,
}

/// Cached blocks that nothing holds, in order of last use.
#[derive(Debug)]
struct Evictable {
    blocks: Lru,
    pages: u32,
}

#[derive(Debug)]
pub(crate) struct KvPool {
    /// By page. Only the entry of a block's first page is in use.
    blocks: Vec<Block>,
    /// For each page of a block, the next one.
    next: Vec<Option<PageId>>,
    free: Vec<PageId>,
    /// By [`Reuse`].
    evictable: [Evictable; Reuse::ALL.len()],
    cached: HashMap<PageHash, PageId>,
    /// Since the changes were last taken. A block can come and go in that time.
    published: Vec<PageId>,
    lost: Vec<u64>,
    /// The quickest first.
    tiers: Vec<TierIndex>,
    pub routes: RouteCache,
}

impl KvPool {
    pub fn new(pages: u32) -> Self {
        Self {
            blocks: vec![Block::default(); pages as usize],
            next: vec![None; pages as usize],
            free: (0..pages).rev().map(PageId).collect(),
            evictable: Reuse::ALL.map(|_| Evictable { blocks: Lru::new(pages), pages: 0 }),
            // Sized once, since growing a large table would delay a step.
            cached: HashMap::with_capacity(2 * pages as usize),
            published: Vec::new(),
            lost: Vec::new(),
            tiers: Vec::new(),
            routes: RouteCache::default(),
        }
    }

    /// Frees every page. The tiers keep what they have.
    pub fn clear(&mut self) {
        let mut tiers = mem::take(&mut self.tiers);
        tiers.iter_mut().for_each(TierIndex::withdraw_all);
        *self =
            Self { tiers, routes: self.routes.emptied(), ..Self::new(self.blocks.len() as u32) };
    }

    pub fn usage(&self) -> PoolUsage {
        let free = self.free.len() as u32;
        let evictable = self.evictable.iter().map(|list| list.pages).sum();
        PoolUsage { free, evictable, held: self.blocks.len() as u32 - free - evictable }
    }

    /// The pages that `allocate` can hand out.
    pub fn available(&self) -> usize {
        self.available_up_to(Reuse::Likely)
    }

    /// Those of them that it hands out before it evicts anything that is likely to be read again.
    pub fn expendable(&self) -> usize {
        self.available_up_to(Reuse::Unlikely)
    }

    fn available_up_to(&self, reuse: Reuse) -> usize {
        let lists = self.evictable[..=reuse as usize].iter();
        self.free.len() + lists.map(|list| list.pages as usize).sum::<usize>()
    }

    /// In the order of their groups.
    pub fn pages(&self, block: PageId) -> impl Iterator<Item = PageId> {
        iter::successors(Some(block), |page| self.next[page.0 as usize])
    }

    /// Holds a block of `width` pages, and evicts as many blocks as that takes.
    pub fn allocate(&mut self, width: usize) -> Option<PageId> {
        if self.available() < width {
            return None;
        }
        while self.free.len() < width {
            self.evict();
        }
        let mut first = None;
        for page in self.free.drain(self.free.len() - width..) {
            self.next[page.0 as usize] = first.replace(page);
        }
        let id = first?;
        self.blocks[id.0 as usize] = Block { holders: 1, width: width as u32, ..Block::default() };
        Some(id)
    }

    /// Holds exactly these pages of a new pool, each as a block. It visits every free page.
    pub fn claim(&mut self, ids: &BTreeSet<PageId>) {
        self.free.retain(|id| !ids.contains(id));
        for id in ids {
            self.blocks[id.0 as usize] = Block { holders: 1, width: 1, ..Block::default() };
        }
    }

    /// Frees every block that nothing holds.
    pub fn evict_all(&mut self) {
        while self.usage().evictable > 0 {
            self.evict();
        }
    }

    fn evict(&mut self) {
        let oldest = self.evictable.iter().find_map(|list| list.blocks.oldest_first().next());
        let id = oldest.expect("some block is evictable");
        self.fade(id);
        self.unlist(id);
        let name = self.discard(id).name.expect("an evictable block is cached");
        self.cached.remove(&name);
        self.tiers.iter_mut().for_each(|tier| tier.withdraw(&name));
        if !self.has(&name) {
            self.lost.push(name.prefix());
        }
    }

    fn list(&mut self, id: PageId) {
        let block = &self.blocks[id.0 as usize];
        let list = &mut self.evictable[block.reuse as usize];
        list.blocks.push_newest(id);
        list.pages += block.width;
    }

    /// Takes a block out of its list of evictable ones.
    fn unlist(&mut self, id: PageId) {
        let block = &self.blocks[id.0 as usize];
        let list = &mut self.evictable[block.reuse as usize];
        list.blocks.remove(id);
        list.pages -= block.width;
    }

    /// Frees a block's pages, and returns what it was.
    fn discard(&mut self, id: PageId) -> Block {
        self.free.extend(iter::successors(Some(id), |page| self.next[page.0 as usize]));
        mem::take(&mut self.blocks[id.0 as usize])
    }

    pub fn find(&self, name: &PageHash) -> Option<PageId> {
        self.cached.get(name).copied()
    }

    /// Whether the block is in the pool or in a tier.
    fn has(&self, name: &PageHash) -> bool {
        self.cached.contains_key(name) || self.tiers.iter().any(|tier| tier.has(name))
    }

    /// The same, but a paused tier does not count.
    pub fn can_supply(&self, name: &PageHash) -> bool {
        self.cached.contains_key(name) || self.tiers.iter().any(|tier| tier.can_supply(name))
    }

    pub fn holders(&self, id: PageId) -> u32 {
        self.blocks[id.0 as usize].holders
    }

    pub fn is_held(&self, id: PageId) -> bool {
        self.holders(id) > 0
    }

    /// Holds a block that `find` returned. What is read twice is likely to be read again.
    pub fn share(&mut self, id: PageId) {
        self.pin(id);
        self.blocks[id.0 as usize].reuse = Reuse::Likely;
    }

    /// Holds a block for a copy, which is no use of it.
    pub fn pin(&mut self, id: PageId) {
        if !self.is_held(id) {
            self.unlist(id);
        }
        self.blocks[id.0 as usize].holders += 1;
    }

    /// The block counts as likely to be read again if any of its holders has said so.
    pub fn release(&mut self, id: PageId, reuse: Reuse) {
        let block = &mut self.blocks[id.0 as usize];
        block.reuse = block.reuse.max(reuse);
        self.offer_to_tiers(id);
        self.unpin(id);
    }

    pub fn unpin(&mut self, id: PageId) {
        let block = &mut self.blocks[id.0 as usize];
        block.holders -= 1;
        match (block.holders, block.name) {
            (0, Some(_)) => self.list(id),
            (0, None) => _ = self.discard(id),
            _ => {}
        }
    }

    /// Offers a held block that is full and computed. If a twin got there first and is held, this
    /// one stays private. A twin that nothing holds is replaced, since it could be evicted at any time.
    pub fn publish(&mut self, id: PageId, name: PageHash, mut reuse: Reuse) {
        let mut is_unreported = true;
        if let Some(twin) = self.find(&name) {
            if self.is_held(twin) {
                let twin = &mut self.blocks[twin.0 as usize];
                twin.reuse = twin.reuse.max(reuse);
                return;
            }
            self.unlist(twin);
            let twin = self.discard(twin);
            (reuse, is_unreported) = (reuse.max(twin.reuse), twin.is_unreported);
        }
        self.cached.insert(name, id);
        let block = &mut self.blocks[id.0 as usize];
        (block.name, block.reuse, block.is_unreported) = (Some(name), reuse, is_unreported);
        self.published.push(id);
        self.offer_to_tiers(id);
    }

    pub fn take_changes(&mut self) -> PageChanges {
        let gained = self.published.drain(..).filter_map(|id| {
            let block = &mut self.blocks[id.0 as usize];
            block.name.filter(|_| mem::take(&mut block.is_unreported)).map(|name| name.prefix())
        });
        let mut changes = PageChanges { gained: gained.collect(), lost: mem::take(&mut self.lost) };
        let in_tiers: Vec<_> = self.tiers.iter_mut().flat_map(TierIndex::take_changed).collect();
        for name in in_tiers.iter().filter(|name| self.find(name).is_none()) {
            let side = if self.has(name) { &mut changes.gained } else { &mut changes.lost };
            side.push(name.prefix());
        }
        changes
    }

    /// A block that is in several places comes up once for each.
    pub fn cached_prefixes(&self) -> Vec<u64> {
        self.names()
            .chain(self.tiers.iter().flat_map(TierIndex::names))
            .map(PageHash::prefix)
            .collect()
    }

    fn names(&self) -> impl Iterator<Item = &PageHash> {
        self.blocks.iter().filter_map(|block| block.name.as_ref())
    }

    /// Panics unless the accounts balance against `held`, which has a block once for each holder,
    /// and `pinned`, which has it once for each copy.
    pub fn assert_consistent(&self, held: impl Iterator<Item = PageId>, pinned: &[PageId]) {
        let mut holders = vec![0; self.blocks.len()];
        held.chain(pinned.iter().copied()).for_each(|id| holders[id.0 as usize] += 1);
        let mut uses = vec![0; self.blocks.len()];
        self.free.iter().for_each(|page| uses[page.0 as usize] += 1);
        let mut count_pages = |id: PageId| {
            let pages = self.pages(id).inspect(|page| uses[page.0 as usize] += 1).count() as u32;
            assert_eq!(pages, self.blocks[id.0 as usize].width, "the width of {id:?}");
            pages
        };
        for (list, reuse) in self.evictable.iter().zip(Reuse::ALL) {
            let blocks = || list.blocks.oldest_first();
            assert_eq!(list.pages, blocks().map(&mut count_pages).sum::<u32>());
            let is_filed = |block: &Block| block.name.is_some() && block.reuse == reuse;
            assert!(blocks().all(|id| is_filed(&self.blocks[id.0 as usize])), "a misfiled block");
        }
        for (id, block) in (0..).map(PageId).zip(&self.blocks) {
            assert_eq!(block.holders, holders[id.0 as usize], "holders of {id:?}");
            if block.holders > 0 {
                count_pages(id);
            }
            match block.name {
                Some(name) => assert_eq!(self.find(&name), Some(id)),
                None => {
                    let holders_max = 1 + u32::from(pinned.contains(&id));
                    assert!(block.holders <= holders_max, "{id:?} is shared but not cached");
                }
            }
        }
        assert!(uses.iter().all(|&uses| uses == 1), "pages are lost or used twice: {uses:?}");
        assert_eq!(self.cached.len(), self.names().count(), "stale cache entries");
        self.tiers.iter().for_each(|tier| tier.assert_consistent(|name| self.find(name).is_some()));
    }
}
