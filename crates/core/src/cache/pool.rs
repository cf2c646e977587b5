//! The pages of KV memory and the prefix cache over them. Taking, finding or giving back a page
//! takes constant time.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::mem;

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

impl PageChanges {
    /// Adds the changes that came next.
    pub fn extend(&mut self, later: Self) {
        for page in later.lost {
            match self.gained.iter().position(|&gained| gained == page) {
                Some(at) => _ = self.gained.remove(at),
                None => self.lost.push(page),
            }
        }
        self.gained.extend(later.gained);
    }
}

#[derive(Clone, Debug, Default)]
struct Page {
    holders: u32,
    hash: Option<PageHash>,
    /// Whether it has entered the cache since the changes were last taken, and is still there.
    is_news: bool,
}

#[derive(Debug)]
pub(crate) struct KvPool {
    pages: Vec<Page>,
    free: Vec<PageId>,
    evictable: Lru,
    cached: HashMap<PageHash, PageId>,
    /// Since the changes were last taken. A page that a hand-off brought can come and go in that time.
    published: Vec<PageId>,
    lost: Vec<u64>,
}

impl KvPool {
    pub fn new(pages: u32) -> Self {
        Self {
            pages: vec![Page::default(); pages as usize],
            free: (0..pages).rev().map(PageId).collect(),
            evictable: Lru::new(pages),
            // Sized once, since growing a large table would delay a step.
            cached: HashMap::with_capacity(2 * pages as usize),
            published: Vec::new(),
            lost: Vec::new(),
        }
    }

    pub fn usage(&self) -> PoolUsage {
        let (free, evictable) = (self.free.len() as u32, self.evictable.len());
        PoolUsage { free, evictable, held: self.pages.len() as u32 - free - evictable }
    }

    /// How many times `allocate` would succeed.
    pub fn available(&self) -> usize {
        self.free.len() + self.evictable.len() as usize
    }

    /// Holds a free page, or else the cached page that has been unused for longest.
    pub fn allocate(&mut self) -> Option<PageId> {
        let id = self.free.pop().or_else(|| self.evict())?;
        self.pages[id.0 as usize].holders = 1;
        Some(id)
    }

    /// Holds exactly these pages, which must be free. It visits every free page.
    pub fn claim(&mut self, ids: &BTreeSet<PageId>) {
        self.free.retain(|id| !ids.contains(id));
        ids.iter().for_each(|id| self.pages[id.0 as usize].holders = 1);
    }

    fn evict(&mut self) -> Option<PageId> {
        let id = self.evictable.oldest_first().next()?;
        self.evictable.remove(id);
        let page = mem::take(&mut self.pages[id.0 as usize]);
        let hash = page.hash.expect("an evictable page is cached");
        self.cached.remove(&hash);
        self.lost.push(hash.prefix());
        Some(id)
    }

    pub fn find(&self, hash: &PageHash) -> Option<PageId> {
        self.cached.get(hash).copied()
    }

    pub fn is_held(&self, id: PageId) -> bool {
        self.pages[id.0 as usize].holders > 0
    }

    /// Holds a page that `find` returned.
    pub fn share(&mut self, id: PageId) {
        if !self.is_held(id) {
            self.evictable.remove(id);
        }
        self.pages[id.0 as usize].holders += 1;
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id.0 as usize];
        page.holders -= 1;
        match (page.holders, page.hash) {
            (0, Some(_)) => self.evictable.push_newest(id),
            (0, None) => self.free.push(id),
            _ => {}
        }
    }

    /// Offers a held page that is full and computed. If its twin got there first, it stays private.
    pub fn publish(&mut self, id: PageId, hash: PageHash) {
        if let Entry::Vacant(entry) = self.cached.entry(hash) {
            entry.insert(id);
            let page = &mut self.pages[id.0 as usize];
            (page.hash, page.is_news) = (Some(hash), true);
            self.published.push(id);
        }
    }

    pub fn take_changes(&mut self) -> PageChanges {
        let gained = self.published.drain(..).filter_map(|id| {
            let page = &mut self.pages[id.0 as usize];
            page.hash.filter(|_| mem::take(&mut page.is_news)).map(|hash| hash.prefix())
        });
        PageChanges { gained: gained.collect(), lost: mem::take(&mut self.lost) }
    }

    pub fn cached_prefixes(&self) -> Vec<u64> {
        self.pages.iter().filter_map(|page| page.hash.as_ref().map(PageHash::prefix)).collect()
    }

    /// Panics unless the books balance against `held`, which has a page once for each holder.
    pub fn assert_consistent(&self, held: impl Iterator<Item = PageId>) {
        let mut holders = vec![0; self.pages.len()];
        held.for_each(|id| holders[id.0 as usize] += 1);
        let mut listed = vec![0; self.pages.len()];
        let free = self.free.iter().map(|&id| (id, false));
        for (id, cached) in free.chain(self.evictable.oldest_first().map(|id| (id, true))) {
            assert_eq!(self.pages[id.0 as usize].hash.is_some(), cached, "{id:?} is misfiled");
            listed[id.0 as usize] += 1;
        }
        for (at, page) in self.pages.iter().enumerate() {
            assert_eq!(page.holders, holders[at], "holders of page {at}");
            assert_eq!(listed[at], u32::from(page.holders == 0), "listings of page {at}");
            match page.hash {
                Some(hash) => assert_eq!(self.find(&hash), Some(PageId(at as u32))),
                None => assert!(page.holders <= 1, "page {at} is shared but not cached"),
            }
        }
        assert_eq!(self.cached.len(), self.cached_prefixes().len(), "stale cache entries");
        assert_eq!(self.evictable.len() as usize, self.evictable.oldest_first().count());
    }
}
