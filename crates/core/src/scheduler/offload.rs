//! Saves blocks to the tiers, and loads them for the sequences that resume from there.
//!
//! A sequence that needs a load takes its slot and pages as any other does, but gets no row until
//! they are filled. If a load fails, the tier forgets that block and the sequence starts over. It also
//! starts over, without that tier, if the tier is paused for being slow.
//! A copy pins its blocks itself, so the sequence may be cancelled or preempted at any time.

use std::collections::{BTreeMap, HashMap};
use std::mem;

use super::{DecodeFirstScheduler, Place};
use crate::cache::{KvPool, Reuse, Unloaded};
use crate::{
    BlockPages, CopyEvent, CopyJob, PageHash, PageId, RequestId, SlotId, Tier, TierConfig,
};

#[derive(Debug)]
struct Save {
    /// With their pages.
    blocks: Vec<(PageHash, u32)>,
    /// Empty once they are exported.
    pinned: Vec<PageId>,
}

#[derive(Clone, Copy, Debug)]
struct Load {
    tier: Tier,
    unloaded: Unloaded,
    /// The sequence that waits for it, and which of its stays in a slot this is.
    id: RequestId,
    admission: u64,
}

/// The copies under way.
#[derive(Debug, Default)]
pub(super) struct Copies {
    saves: BTreeMap<Tier, Save>,
    loads: HashMap<PageId, Load>,
    unstarted_loads: Vec<CopyJob>,
}

impl Copies {
    pub fn pinned(&self) -> impl Iterator<Item = PageId> {
        self.saves.values().flat_map(|save| &save.pinned).chain(self.loads.keys()).copied()
    }

    /// Whether some block has no holders but copies. One that a sequence holds too stays taken when
    /// its copy ends, so waiting for that would only stall the streams.
    pub fn will_free_pages(&self, pool: &KvPool) -> bool {
        let mut pins = HashMap::<PageId, u32>::new();
        self.pinned().for_each(|block| *pins.entry(block).or_default() += 1);
        pins.into_iter().any(|(block, pins)| pool.holders(block) == pins)
    }
}

impl DecodeFirstScheduler {
    /// From now on the caller must run the jobs of [`Self::take_loads`] and [`Self::take_saves`].
    pub fn add_tier(&mut self, config: TierConfig) {
        self.pool.add_tier(config);
    }

    /// Whether an answer to some job is due.
    pub fn awaits_copies(&self) -> bool {
        let is_due = |(&tier, save): (_, &Save)| {
            !save.pinned.is_empty() || self.pool.tier(tier).is_some_and(|index| !index.is_paused)
        };
        !self.copies.loads.is_empty() || self.copies.saves.iter().any(is_due)
    }

    /// The loads that the sequences admitted since the last call need.
    pub fn take_loads(&mut self) -> Vec<CopyJob> {
        mem::take(&mut self.copies.unstarted_loads)
    }

    pub(super) fn begin_loads(&mut self, slot: SlotId, blocks: Vec<Unloaded>) {
        let sequence = &mut self.slots[slot];
        let (id, admission, count) = (sequence.id, sequence.admission, blocks.len() as u64);
        let hit = &sequence.request.tokens[..sequence.launched as usize];
        let in_pool = sequence.tables.tokens_in_pool(&self.pool, &self.groups, hit);
        let spared = u64::from(sequence.launched - in_pool);
        let mut by_tier = BTreeMap::<Tier, Vec<_>>::new();
        for unloaded @ Unloaded { name, block, .. } in blocks {
            let tier = self.pool.quickest_tier(&name).expect("the hit counted on it");
            self.pool.share(block);
            self.copies.loads.insert(block, Load { tier, unloaded, id, admission });
            let pages = self.pool.pages(block).collect();
            by_tier.entry(tier).or_default().push(BlockPages { name, pages });
        }
        for (tier, blocks) in by_tier {
            let tokens = (spared * blocks.len() as u64 / count) as u32;
            self.copies.unstarted_loads.push(CopyJob::Load { tier, blocks, tokens });
        }
    }

    /// The next save of each tier that has none. Call it only when every committed step is known
    /// to be good, since a tier outlives [`Self::clear`].
    pub fn take_saves(&mut self) -> Vec<CopyJob> {
        Tier::ALL.into_iter().filter_map(|tier| self.begin_save(tier)).collect()
    }

    fn begin_save(&mut self, tier: Tier) -> Option<CopyJob> {
        // A sequence that finds no page waits for the saves, so no new one may keep it waiting.
        let is_short = self.pool.available() < self.groups.count();
        if self.pool.tier(tier).is_none() || self.copies.saves.contains_key(&tier) || is_short {
            return None;
        }
        let pinned = self.pool.pin_unsaved(tier, self.slots.growing() * self.groups.count());
        let with_pages = |&(name, id)| BlockPages { name, pages: self.pool.pages(id).collect() };
        let blocks: Vec<_> = pinned.iter().map(with_pages).collect();
        let index = self.pool.tier_mut(tier);
        index.make_room(blocks.iter().map(|block| block.pages.len() as u64).sum());
        let evicted = index.take_evicted();
        if blocks.is_empty() && evicted.is_empty() {
            return None;
        }
        let save = Save {
            blocks: blocks.iter().map(|block| (block.name, block.pages.len() as u32)).collect(),
            pinned: pinned.into_iter().map(|(_, block)| block).collect(),
        };
        self.copies.saves.insert(tier, save);
        Some(CopyJob::Save { tier, evicted, blocks })
    }

    pub fn finish_copy(&mut self, event: CopyEvent) {
        match event {
            CopyEvent::Exported(tier) => {
                let save = self.copies.saves.get_mut(&tier).expect("a save is under way");
                save.pinned.drain(..).rev().for_each(|block| self.pool.unpin(block));
            }
            CopyEvent::Saved { tier, blocks, is_full } => self.finish_save(tier, blocks, is_full),
            CopyEvent::Loaded { block, is_whole } => self.finish_load(block, is_whole),
            CopyEvent::Resized { tier, capacity } => {
                let index = self.pool.tier_mut(tier);
                index.stats.capacity = capacity;
                index.make_room(0);
            }
            CopyEvent::Paused { tier, is_paused } => self.pool.tier_mut(tier).is_paused = is_paused,
        }
    }

    fn finish_save(&mut self, tier: Tier, stored: usize, is_full: bool) {
        let save = self.copies.saves.remove(&tier).expect("a save is under way");
        let (stored, failed) = save.blocks.split_at(stored);
        let pages = |blocks: &[(_, u32)]| -> u64 {
            blocks.iter().map(|&(_, pages)| u64::from(pages)).sum()
        };
        let in_pool = failed.iter().filter(|(name, _)| self.pool.find(name).is_some());
        let in_pool: Vec<_> = in_pool.collect();
        let index = self.pool.tier_mut(tier);
        // Old blocks make way for another try. A gap would make the rest of a prefix useless.
        if is_full && index.stats.used > 0 {
            index.shrink_to(index.stats.used.saturating_sub(pages(failed)));
            in_pool.into_iter().for_each(|&(name, pages)| index.offer(name, pages));
        }
        // The start of a prefix is evicted last.
        stored.iter().rev().for_each(|&(name, pages)| index.insert(name, pages));
        // It may have been resized meanwhile.
        index.make_room(0);
        index.stats.saved += pages(stored);
        index.stats.failed += pages(failed);
    }

    fn finish_load(&mut self, block: PageId, is_whole: bool) {
        let Load { tier, unloaded: Unloaded { name, position, .. }, id, admission } =
            self.copies.loads.remove(&block).expect("a load is under way");
        let pages = self.pool.pages(block).count() as u64;
        let index = self.pool.tier_mut(tier);
        if is_whole {
            index.stats.loaded += pages;
            self.pool.publish(block, name, Reuse::Likely);
            self.holds.pin_exports(&mut self.pool);
        } else if !index.is_paused {
            index.stats.failed += pages;
            index.evict(name);
        }
        self.pool.unpin(block);

        let Some(&Place::Running(slot)) = self.places.get(&id) else { return };
        let sequence = &mut self.slots[slot];
        if sequence.admission != admission {
            return;
        }
        if !is_whole {
            return self.preempt(slot);
        }
        sequence.tables.loading.remove(&(position, block));
        if !sequence.is_loading() {
            sequence.served_at = self.steps;
            self.outputs.extend(sequence.start());
        }
    }
}
