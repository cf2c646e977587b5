//! Tiers whose copies take a seeded number of turns, and may fail.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use baton_core::{BlockPages, CopyEvent, CopyJob, PageHash, Tier, TierConfig};
use baton_engine::{Copier, DeviceError, PageStore};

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
    Queued(CopyJob),
    Exported(Tier, Vec<(PageHash, Vec<u8>)>),
}

/// Panics if a tier is made to hold more than it may, or to delete what it lacks.
pub(crate) struct FakeCopier {
    tiers: FakeTiers,
    pool: Arc<dyn PageStore>,
    stored: [HashMap<PageHash, Vec<u8>>; 2],
    under_way: Vec<Stage>,
    draws: u64,
}

impl FakeCopier {
    pub fn new(tiers: FakeTiers, pool: Arc<dyn PageStore>) -> Self {
        Self { tiers, pool, stored: Default::default(), under_way: Vec::new(), draws: 0 }
    }

    fn happens(&mut self, percent: u64) -> bool {
        self.draws += 1;
        mix(mix(self.tiers.seed, self.draws), self.draws) % 100 < percent
    }

    fn succeeds(&mut self) -> bool {
        !self.happens(self.tiers.failure_percent)
    }

    fn advance(&mut self, stage: Stage) -> Result<CopyEvent, DeviceError> {
        Ok(match stage {
            Stage::Queued(CopyJob::Save { tier, evicted, blocks }) => {
                let stored = &mut self.stored[tier as usize];
                evicted.iter().for_each(|name| _ = stored.remove(name).expect("it was stored"));
                let export = |block: BlockPages| {
                    Ok((block.name, (*self.pool.export(&block.pages)?).as_ref().to_vec()))
                };
                let blocks = blocks.into_iter().map(export).collect::<Result<_, DeviceError>>()?;
                self.under_way.push(Stage::Exported(tier, blocks));
                CopyEvent::Exported(tier)
            }
            Stage::Exported(tier, blocks) => self.store(tier, blocks),
            Stage::Queued(CopyJob::Load { tier, block }) => {
                let bytes = self.stored[tier as usize].get(&block.name).cloned();
                let bytes = bytes.filter(|_| self.succeeds());
                let rubbish = vec![0xee; block.pages.len() * self.page_bytes()];
                self.pool.import(&block.pages, bytes.as_ref().unwrap_or(&rubbish))?;
                CopyEvent::Loaded { block: block.pages[0], is_whole: bytes.is_some() }
            }
        })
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
        self.under_way.push(Stage::Queued(job));
    }

    fn poll(&mut self, _: Duration) -> Result<Vec<CopyEvent>, DeviceError> {
        let mut events = Vec::new();
        for stage in mem::take(&mut self.under_way) {
            if self.happens(self.tiers.progress_percent) {
                events.push(self.advance(stage)?);
            } else {
                self.under_way.push(stage);
            }
        }
        Ok(events)
    }
}
