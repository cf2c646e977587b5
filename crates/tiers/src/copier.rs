//! Runs the scheduler's copies on threads of their own.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_core::{BlockPages, CopyEvent, CopyJob, PageHash, PageId, Tier};
use baton_engine::{Copier, DeviceError, PageStore};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::BlockStore;

/// For each tier. One thread copies memory more slowly than the bus or a disk array takes it.
const LOAD_THREADS: usize = 6;
/// The device moves a large block, such as a recurrent state, in pieces of about this size.
const PIECE_BYTES: usize = 4 << 20;
/// Requests wait for copies, so a tier that answers nothing for this long fails the worker.
const SILENCE_MAX: Duration = Duration::from_secs(120);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// What the threads of one tier work with.
struct Lane {
    tier: Tier,
    pool: Arc<dyn PageStore>,
    store: Arc<dyn BlockStore>,
    /// Bounded by the scheduler's jobs, of which each has at most two.
    events: Sender<(Tier, CopyEvent)>,
    warned_at: Mutex<Option<Instant>>,
}

struct TierThreads {
    lane: Arc<Lane>,
    /// Apart from the loads, so that a save never pins pages behind a long one.
    saves: ThreadPool,
    loads: ThreadPool,
    events_due: usize,
    /// While any are due, the time since which none has come.
    silent_since: Instant,
}

pub(crate) struct Threads {
    tiers: BTreeMap<Tier, TierThreads>,
    events: Receiver<(Tier, CopyEvent)>,
}

impl Threads {
    pub fn start(
        pool: Arc<dyn PageStore>,
        stores: impl Iterator<Item = (Tier, Arc<dyn BlockStore>)>,
    ) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let mut tiers = BTreeMap::new();
        for (tier, store) in stores {
            let threads = |count| {
                let name = move |_| format!("baton-kv-{}", tier.name());
                ThreadPoolBuilder::new().num_threads(count).thread_name(name).build()
            };
            let (pool, events, warned_at) = (pool.clone(), sender.clone(), Mutex::default());
            let lane = Arc::new(Lane { tier, pool, store, events, warned_at });
            let (saves, loads, silent_since) =
                (threads(1)?, threads(LOAD_THREADS)?, Instant::now());
            tiers.insert(tier, TierThreads { lane, saves, loads, events_due: 0, silent_since });
        }
        pool.prepare(tiers.len() * (1 + LOAD_THREADS), piece_pages(&*pool))?;
        Ok(Self { tiers, events })
    }

    fn tier(&mut self, tier: Tier) -> &mut TierThreads {
        self.tiers.get_mut(&tier).expect("the scheduler has the same tiers")
    }

    fn expect(&mut self, tier: Tier, events: usize) -> (&TierThreads, Arc<Lane>) {
        let threads = self.tier(tier);
        if threads.events_due == 0 {
            threads.silent_since = Instant::now();
        }
        threads.events_due += events;
        (threads, threads.lane.clone())
    }
}

impl Copier for Threads {
    fn start(&mut self, job: CopyJob) {
        match job {
            CopyJob::Save { tier, evicted, blocks } => {
                let (threads, lane) = self.expect(tier, 2);
                threads.saves.spawn(move || lane.save(evicted, &blocks));
            }
            CopyJob::Load { tier, block } => {
                let (threads, lane) = self.expect(tier, 1);
                threads.loads.spawn(move || lane.load(&block));
            }
        }
    }

    fn poll(&mut self, patience: Duration) -> Result<Vec<CopyEvent>, DeviceError> {
        let first = self.events.recv_timeout(patience).ok();
        let events: Vec<_> = first.into_iter().chain(self.events.try_iter()).collect();
        let now = Instant::now();
        for &(tier, _) in &events {
            let threads = self.tier(tier);
            (threads.events_due, threads.silent_since) = (threads.events_due - 1, now);
        }
        for (tier, threads) in &self.tiers {
            if threads.events_due > 0 && now - threads.silent_since > SILENCE_MAX {
                let (tier, limit) = (tier.name(), SILENCE_MAX.as_secs());
                return Err(DeviceError(format!(
                    "the KV cache's {tier} tier has hung for {limit} s"
                )));
            }
        }
        Ok(events.into_iter().map(|(_, event)| event).collect())
    }
}

fn piece_pages(pool: &dyn PageStore) -> usize {
    (PIECE_BYTES / pool.layout().page_bytes()).max(1)
}

impl Lane {
    fn save(&self, evicted: Vec<PageHash>, blocks: &[BlockPages]) {
        let export = |block: &BlockPages| {
            self.export(&block.pages).inspect_err(|error| self.warn("save", error)).ok()
        };
        let exported: Vec<_> = blocks.iter().map_while(export).collect();
        self.tell(CopyEvent::Exported(self.tier));

        evicted.into_iter().for_each(|name| self.store.delete(name));
        let (mut stored, mut is_full) = (0, false);
        for (block, bytes) in blocks.iter().zip(exported) {
            if let Err(error) = self.store.put(block.name, bytes) {
                is_full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
                self.warn("save", &error.into());
                break;
            }
            stored += 1;
        }
        self.tell(CopyEvent::Saved { tier: self.tier, blocks: stored, is_full });
    }

    fn export(&self, pages: &[PageId]) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(pages.len() * self.pool.layout().page_bytes());
        for piece in pages.chunks(piece_pages(&*self.pool)) {
            bytes.extend_from_slice((*self.pool.export(piece)?).as_ref());
        }
        Ok(bytes)
    }

    fn load(&self, block: &BlockPages) {
        let is_whole = self.import(block).inspect_err(|error| self.warn("load", error)).is_ok();
        self.tell(CopyEvent::Loaded { block: block.pages[0], is_whole });
    }

    fn import(&self, BlockPages { name, pages }: &BlockPages) -> Result<()> {
        let (page_bytes, piece) = (self.pool.layout().page_bytes(), piece_pages(&*self.pool));
        let bytes = self.store.get(*name, pages.len() * page_bytes)?;
        let mut pieces = pages.chunks(piece).zip(bytes.chunks(piece * page_bytes));
        Ok(pieces.try_for_each(|(pages, bytes)| self.pool.import(pages, bytes))?)
    }

    fn warn(&self, action: &str, error: &anyhow::Error) {
        let mut warned_at = self.warned_at.lock().unwrap_or_else(PoisonError::into_inner);
        if warned_at.is_none_or(|then| then.elapsed() > WARNING_INTERVAL) {
            *warned_at = Some(Instant::now());
            tracing::warn!(tier = self.tier.name(), %error, "cannot {action} a block of the KV cache");
        }
    }

    /// An error only says that the engine has gone.
    fn tell(&self, event: CopyEvent) {
        self.events.send((self.tier, event)).ok();
    }
}
