//! The pages of KV memory and the prefix cache over them.
//!
//! Pages are held, cached and evicted in [blocks](super::groups), and a block goes by the id of its
//! first page. Taking, finding or giving back a block takes constant time for each of its pages.

use std::collections::{BTreeSet, HashMap};
use std::{iter, mem};

use super::lru::Lru;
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

/// What entered and left the cache, by [`PageHash::prefix`]. The losses came first.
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
    Likely,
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
    evictable: [Evictable; 2],
    cached: HashMap<PageHash, PageId>,
    /// Since the changes were last taken. A block can come and go in that time.
    published: Vec<PageId>,
    lost: Vec<u64>,
}

impl KvPool {
    pub fn new(pages: u32) -> Self {
        Self {
            blocks: vec![Block::default(); pages as usize],
            next: vec![None; pages as usize],
            free: (0..pages).rev().map(PageId).collect(),
            evictable: [(); 2].map(|()| Evictable { blocks: Lru::new(pages), pages: 0 }),
            // Sized once, since growing a large table would delay a step.
            cached: HashMap::with_capacity(2 * pages as usize),
            published: Vec::new(),
            lost: Vec::new(),
        }
    }

    pub fn usage(&self) -> PoolUsage {
        let free = self.free.len() as u32;
        let evictable = self.evictable.iter().map(|list| list.pages).sum();
        PoolUsage { free, evictable, held: self.blocks.len() as u32 - free - evictable }
    }

    /// The pages that `allocate` can hand out.
    pub fn available(&self) -> usize {
        self.expendable() + self.evictable[Reuse::Likely as usize].pages as usize
    }

    /// Those of them that it hands out before it evicts anything that is likely to be read again.
    pub fn expendable(&self) -> usize {
        self.free.len() + self.evictable[Reuse::Unlikely as usize].pages as usize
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

    fn evict(&mut self) {
        let oldest = self.evictable.iter().find_map(|list| list.blocks.oldest_first().next());
        let id = oldest.expect("some block is evictable");
        self.unlist(id);
        let name = self.discard(id).name.expect("an evictable block is cached");
        self.cached.remove(&name);
        self.lost.push(name.prefix());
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

    pub fn is_held(&self, id: PageId) -> bool {
        self.blocks[id.0 as usize].holders > 0
    }

    /// Holds a block that `find` returned. What is read twice is likely to be read again.
    pub fn share(&mut self, id: PageId) {
        if !self.is_held(id) {
            self.unlist(id);
        }
        let block = &mut self.blocks[id.0 as usize];
        (block.holders, block.reuse) = (block.holders + 1, Reuse::Likely);
    }

    /// The block counts as likely to be read again if any of its holders has said so.
    pub fn release(&mut self, id: PageId, reuse: Reuse) {
        let block = &mut self.blocks[id.0 as usize];
        (block.holders, block.reuse) = (block.holders - 1, block.reuse.max(reuse));
        match (block.holders, block.name) {
            (0, Some(_)) => {
                let list = &mut self.evictable[block.reuse as usize];
                list.blocks.push_newest(id);
                list.pages += block.width;
            }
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
    }

    pub fn take_changes(&mut self) -> PageChanges {
        let gained = self.published.drain(..).filter_map(|id| {
            let block = &mut self.blocks[id.0 as usize];
            block.name.filter(|_| mem::take(&mut block.is_unreported)).map(|name| name.prefix())
        });
        PageChanges { gained: gained.collect(), lost: mem::take(&mut self.lost) }
    }

    pub fn cached_prefixes(&self) -> Vec<u64> {
        self.blocks.iter().filter_map(|block| block.name.as_ref().map(PageHash::prefix)).collect()
    }

    /// Panics unless the accounts balance against `held`, which has a block once for each holder.
    pub fn assert_consistent(&self, held: impl Iterator<Item = PageId>) {
        let mut holders = vec![0; self.blocks.len()];
        held.for_each(|id| holders[id.0 as usize] += 1);
        let mut uses = vec![0; self.blocks.len()];
        self.free.iter().for_each(|page| uses[page.0 as usize] += 1);
        let mut count_pages = |id: PageId| {
            let pages = self.pages(id).inspect(|page| uses[page.0 as usize] += 1).count() as u32;
            assert_eq!(pages, self.blocks[id.0 as usize].width, "the width of {id:?}");
            pages
        };
        for (list, reuse) in self.evictable.iter().zip([Reuse::Unlikely, Reuse::Likely]) {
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
                None => assert!(block.holders <= 1, "{id:?} is shared but not cached"),
            }
        }
        assert!(uses.iter().all(|&uses| uses == 1), "pages are lost or used twice: {uses:?}");
        assert_eq!(self.cached.len(), self.cached_prefixes().len(), "stale cache entries");
    }
}
