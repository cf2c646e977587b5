//! Which of the pool's blocks the tiers are offered, and when.

use super::{Block, KvPool, Reuse};
use crate::cache::tiers::TierIndex;
use crate::{PageHash, PageId, Tier, TierConfig};

impl KvPool {
    pub fn add_tier(&mut self, config: TierConfig) {
        self.tiers.push(TierIndex::new(config));
        self.tiers.sort_by_key(|index| index.tier);
    }

    pub fn tier(&self, tier: Tier) -> Option<&TierIndex> {
        self.tiers.iter().find(|index| index.tier == tier)
    }

    pub fn tier_mut(&mut self, tier: Tier) -> &mut TierIndex {
        self.tiers.iter_mut().find(|index| index.tier == tier).expect("the tier was added")
    }

    pub fn empty_tiers(&mut self) {
        for tier in &mut self.tiers {
            tier.withdraw_all();
            tier.shrink_to(0);
        }
    }

    /// Where to load a block from. It counts as a use, so that no save evicts it meanwhile.
    pub fn quickest_tier(&mut self, name: &PageHash) -> Option<Tier> {
        let mut unpaused = self.tiers.iter_mut().filter(|index| !index.is_paused);
        unpaused.find_map(|index| index.touch(name).then_some(index.tier))
    }

    /// Follows each use of a block, which puts it behind all that is available.
    pub(super) fn offer_to_tiers(&mut self, id: PageId) {
        let ahead = self.available() as u64;
        if let Block { name: Some(name), reuse: Reuse::Likely, width, .. } =
            self.blocks[id.0 as usize]
        {
            for tier in &mut self.tiers {
                if ahead < tier.lead() { tier.offer(name, width) } else { tier.demote(&name) }
            }
        }
    }

    /// Tells the host tier of an evictable block whose turn is near.
    pub(super) fn fade(&mut self, id: PageId) {
        if let Block { name: Some(name), reuse: Reuse::Likely, width, .. } =
            self.blocks[id.0 as usize]
            && self.tier(Tier::Host).is_some()
        {
            self.tier_mut(Tier::Host).offer(name, width);
            self.unlist(id);
            self.blocks[id.0 as usize].reuse = Reuse::Fading;
            self.list(id);
        }
    }

    fn fade_oldest(&mut self) {
        let lead = self.tier_mut(Tier::Host).lead();
        while (self.available_up_to(Reuse::Fading) as u64) < lead {
            let oldest = self.evictable[Reuse::Likely as usize].blocks.oldest_first().next();
            let Some(id) = oldest else { break };
            self.fade(id);
        }
    }

    /// Holds the next blocks that `tier` lacks, as far as `headroom` pages stay available.
    pub fn pin_unsaved(&mut self, tier: Tier, headroom: usize) -> Vec<(PageHash, PageId)> {
        if tier == Tier::Host {
            self.fade_oldest();
        }
        let index = self.tier_mut(tier);
        let (pages_max, mut pages) = (index.batch_pages.min(index.stats.capacity), 0);
        let mut pinned = Vec::new();
        while let Some(name) = self.tier_mut(tier).next_unsaved() {
            let id = self.find(&name).expect("an evicted block is withdrawn");
            let width = self.blocks[id.0 as usize].width;
            pages += u64::from(width);
            let is_spare = self.is_held(id) || self.available() >= headroom + width as usize;
            if !is_spare || (pages > pages_max && !pinned.is_empty()) {
                break;
            }
            self.tier_mut(tier).withdraw(&name);
            self.pin(id);
            pinned.push((name, id));
        }
        pinned
    }
}
