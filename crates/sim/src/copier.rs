//! Tiers whose copies take a seeded number of turns and may fail, and which may pause or shrink.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use baton_core::{BlockPages, CopyEvent, CopyJob, PageHash, Tier, TierConfig};
use baton_engine::{Copier, PageStore};

use crate::model::mix;

#[derive(Clone, Copy, Debug)]
pub struct FakeTiers {
    /// In pages and in the order of [`Tier::ALL`]. Zero leaves a tier out.
    pub capacities: [u64; 2],
    /// What each can really take, which may be less.
    pub space_pages: u64,
    pub batch_pages: u64,
    /// The chance that a copy moves on when the engine asks.
    pub progress_percent: u64,
    pub failure_percent: u64,
    /// The chance, at each turn, that a tier is paused or resized, or gets over that.
    pub upset_percent: u64,
    pub seed: u64,
}

impl FakeTiers {
    /// A host tier whose copies end at once, and never fail.
    pub fn host(pages: u64) -> Self {
        let (capacities, space_pages, batch_pages) = ([pages, 0], u64::MAX, pages);
        Self {
            capacities,
            space_pages,
            batch_pages,
            progress_percent: 100,
            failure_percent: 0,
            upset_percent: 0,
            seed: 0,
        }
    }

    /// For half of the seeds, one or two tiers of up to a few times `pool_pages`.
    pub fn from_seed(seed: u64, pool_pages: u32) -> Option<Self> {
        let draw = |what: u64, count: u64| mix(mix(seed, what), what) % count;
        let capacity =
            |what| (1 + draw(what, 6 * u64::from(pool_pages))) * draw(what + 1, 3).min(1);
        (draw(0, 2) == 0).then(|| Self {
            capacities: [capacity(1), capacity(3)],
            space_pages: [pool_pages.into(), u64::MAX, u64::MAX][draw(8, 3) as usize],
            batch_pages: [1, 4, 100][draw(5, 3) as usize],
            progress_percent: [10, 50, 100][draw(6, 3) as usize],
            failure_percent: [0, 3, 30][draw(7, 3) as usize],
            upset_percent: [0, 0, 1, 5][draw(9, 4) as usize],
            seed,
        })
    }

    pub(crate) fn configs(self) -> Vec<TierConfig> {
        let Self { capacities, batch_pages, .. } = self;
        let tiers = Tier::ALL.into_iter().zip(capacities).filter(|&(_, capacity)| capacity > 0);
        let config = |(tier, capacity)| TierConfig { tier, capacity, batch_pages, blocks: vec![] };
        tiers.map(config).collect()
    }
}

enum Stage {
    Save { tier: Tier, evicted: Vec<PageHash>, blocks: Vec<BlockPages> },
    Exported(Tier, Vec<(PageHash, Vec<u8>)>),
    Load(Tier, BlockPages),
}

/// Panics if a tier is made to hold more than it may, or to delete what it lacks.
pub(crate) struct FakeCopier {
    tiers: FakeTiers,
    pool: Arc<dyn PageStore>,
    stored: [HashMap<PageHash, Vec<u8>>; 2],
    paused: [bool; 2],
    under_way: Vec<Stage>,
    draws: u64,
}

impl FakeCopier {
    pub fn new(tiers: FakeTiers, pool: Arc<dyn PageStore>) -> Self {
        let (stored, paused, under_way) = Default::default();
        Self { tiers, pool, stored, paused, under_way, draws: 0 }
    }

    fn draw(&mut self) -> u64 {
        self.draws += 1;
        mix(mix(self.tiers.seed, self.draws), self.draws)
    }

    fn happens(&mut self, percent: u64) -> bool {
        self.draw() % 100 < percent
    }

    fn succeeds(&mut self) -> bool {
        !self.happens(self.tiers.failure_percent)
    }

    fn advance(&mut self, stage: Stage) -> CopyEvent {
        match stage {
            Stage::Save { tier, evicted, blocks } => {
                let stored = &mut self.stored[tier as usize];
                evicted.iter().for_each(|name| _ = stored.remove(name).expect("it was stored"));
                let export = |block: BlockPages| {
                    (block.name, (*self.pool.export(&block.pages).unwrap()).as_ref().to_vec())
                };
                self.under_way
                    .push(Stage::Exported(tier, blocks.into_iter().map(export).collect()));
                CopyEvent::Exported(tier)
            }
            Stage::Exported(tier, blocks) => self.store(tier, blocks),
            Stage::Load(tier, block) => {
                let bytes = self.stored[tier as usize].get(&block.name).cloned();
                let bytes = bytes.filter(|_| !self.paused[tier as usize] && self.succeeds());
                let rubbish = vec![0xee; block.pages.len() * self.page_bytes()];
                self.pool.import(&block.pages, bytes.as_ref().unwrap_or(&rubbish)).unwrap();
                CopyEvent::Loaded { block: block.pages[0], is_whole: bytes.is_some() }
            }
        }
    }

    fn upset(&mut self, TierConfig { tier, capacity, .. }: TierConfig) -> Option<CopyEvent> {
        if !self.happens(self.tiers.upset_percent) {
            return None;
        }
        if self.happens(30) {
            let parts = [0, 1, 3, 3, 3][(self.draw() % 5) as usize];
            return Some(CopyEvent::Resized { tier, capacity: capacity * parts / 3 });
        }
        self.paused[tier as usize] = self.happens(30);
        Some(CopyEvent::Paused { tier, is_paused: self.paused[tier as usize] })
    }

    fn store(&mut self, tier: Tier, blocks: Vec<(PageHash, Vec<u8>)>) -> CopyEvent {
        let (mut stored, mut is_full) = (0, false);
        for (name, bytes) in blocks {
            let used: usize = self.stored[tier as usize].values().map(Vec::len).sum();
            let pages = ((used + bytes.len()) / self.page_bytes()) as u64;
            assert!(pages <= self.tiers.capacities[tier as usize], "{tier:?} leaks");
            is_full = pages > self.tiers.space_pages;
            if is_full || !self.succeeds() {
                break;
            }
            assert!(self.stored[tier as usize].insert(name, bytes).is_none(), "saved twice");
            stored += 1;
        }
        CopyEvent::Saved { tier, blocks: stored, is_full }
    }

    fn page_bytes(&self) -> usize {
        self.pool.layout().page_bytes()
    }
}

impl Copier for FakeCopier {
    fn start(&mut self, job: CopyJob) {
        match job {
            CopyJob::Save { tier, evicted, blocks } => {
                self.under_way.push(Stage::Save { tier, evicted, blocks });
            }
            CopyJob::Load { tier, blocks, .. } => {
                assert!(!self.paused[tier as usize], "{tier:?} is paused");
                self.under_way.extend(blocks.into_iter().map(|block| Stage::Load(tier, block)));
            }
        }
    }

    fn poll(&mut self, _: Duration) -> Vec<CopyEvent> {
        let tiers = self.tiers.configs().into_iter();
        let mut events: Vec<_> = tiers.filter_map(|tier| self.upset(tier)).collect();
        for stage in mem::take(&mut self.under_way) {
            // A paused tier may have hung.
            let hangs = matches!(stage, Stage::Exported(tier, _) if self.paused[tier as usize]);
            if !hangs && self.happens(self.tiers.progress_percent) {
                events.push(self.advance(stage));
            } else {
                self.under_way.push(stage);
            }
        }
        events
    }
}
