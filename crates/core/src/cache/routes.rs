//! The routed experts of blocks that have been computed, so that a cache hit can report them.
//!
//! They are kept on the host under the blocks' names, whichever tier has the keys and values. A request
//! that wants the experts of a block which is not here computes that block again.

use std::collections::HashMap;

use super::lru::Lru;
use crate::{PageHash, PageId};

/// A block's experts take under a hundredth of its KV, so there is room for blocks in the tiers too.
const BLOCKS_PER_POOL_PAGE: u32 = 4;

#[derive(Debug, Default)]
pub(crate) struct RouteCache {
    /// Zero if no experts are reported.
    pub position_bytes: usize,
    capacity: u32,
    entries: Vec<(PageHash, Box<[u8]>)>,
    /// Indices into `entries`.
    by_name: HashMap<PageHash, PageId>,
    /// Made with the first entry.
    order: Option<Lru>,
}

impl RouteCache {
    pub fn new(position_bytes: usize, pool_pages: u32) -> Self {
        let capacity = pool_pages.saturating_mul(BLOCKS_PER_POOL_PAGE);
        Self { position_bytes, capacity, ..Self::default() }
    }

    pub fn emptied(&self) -> Self {
        Self { position_bytes: self.position_bytes, capacity: self.capacity, ..Self::default() }
    }

    pub fn has(&self, name: &PageHash) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn read(&mut self, name: &PageHash) -> Option<&[u8]> {
        let (&entry, order) = self.by_name.get(name).zip(self.order.as_mut())?;
        order.remove(entry);
        order.push_newest(entry);
        Some(&self.entries[entry.0 as usize].1)
    }

    /// Forgets the block that was used least recently, if there is no room.
    pub fn insert(&mut self, name: PageHash, experts: &[u8]) {
        if self.read(&name).is_some() {
            return;
        }
        let order = self.order.get_or_insert_with(|| Lru::new(self.capacity));
        let mut entry = PageId(self.entries.len() as u32);
        if entry.0 < self.capacity {
            self.entries.push((name, experts.into()));
        } else {
            entry = order.oldest_first().next().expect("a pool has pages");
            order.remove(entry);
            self.by_name.remove(&self.entries[entry.0 as usize].0);
            self.entries[entry.0 as usize] = (name, experts.into());
        }
        order.push_newest(entry);
        self.by_name.insert(name, entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_block_that_was_used_least_recently_makes_room() {
        let (mut cache, name) = (RouteCache::new(1, 1), |id| PageHash([id; 32]));
        (0..4).for_each(|id| cache.insert(name(id), &[id]));
        assert_eq!(cache.read(&name(0)), Some(&[0][..]));
        [1, 4, 5].into_iter().for_each(|id| cache.insert(name(id), &[id]));
        let kept = (0..6).filter_map(|id| Some(cache.read(&name(id))?[0]));
        assert_eq!(Vec::from_iter(kept), [0, 1, 4, 5]);
    }
}
