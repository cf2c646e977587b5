//! Runs the scheduler's copies on threads of their own, and pauses a tier that is too slow.

use std::io::{self, ErrorKind};
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_core::{BlockPages, CopyEvent, CopyJob, PageHash, StepSample, Tier};
use baton_engine::Copier;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::host::GrowthThread;
use crate::loads::{Loads, SLACK_MAX};
use crate::{BlockStore, lock};

/// Each new try may cost some request half a second.
const PAUSE: Duration = Duration::from_secs(60);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// A step with fewer prompt tokens says little of what each costs.
const TIMED_TOKENS_MIN: u32 = 64;
/// The estimate of a token's time follows about this many of the latest.
const TIMED_TOKENS: f64 = 16_384.0;

/// What the threads of one tier share.
struct Lane {
    tier: Tier,
    store: Arc<dyn BlockStore>,
    loads: Mutex<Loads>,
    saving_since: Mutex<Option<Instant>>,
    /// Bounded by the scheduler's jobs.
    events: Sender<CopyEvent>,
    warned_at: Mutex<Option<Instant>>,
}

pub(crate) struct TierThreads {
    lane: Arc<Lane>,
    /// Apart from the loads, so that a save never pins pages behind a long one.
    saves: ThreadPool,
    loads: ThreadPool,
    paused_until: Option<Instant>,
}

pub(crate) struct Threads {
    tiers: Vec<TierThreads>,
    events: Receiver<CopyEvent>,
    /// What it takes to compute a prompt's token. Until that is known, loading counts as quicker.
    token_time: Option<Duration>,
    _growth: Option<GrowthThread>,
}

impl Threads {
    pub fn new(
        tiers: Vec<TierThreads>,
        events: Receiver<CopyEvent>,
        growth: Option<GrowthThread>,
    ) -> Self {
        Self { tiers, events, token_time: None, _growth: growth }
    }

    fn tier(&self, tier: Tier) -> &TierThreads {
        self.tiers.iter().find(|it| it.lane.tier == tier).expect("the scheduler has the same tiers")
    }
}

impl Copier for Threads {
    fn start(&mut self, job: CopyJob) {
        match job {
            CopyJob::Save { tier, evicted, blocks } => {
                let threads = self.tier(tier);
                let lane = threads.lane.clone();
                *lock(&lane.saving_since) = Some(Instant::now());
                threads.saves.spawn(move || lane.save(evicted, &blocks));
            }
            CopyJob::Load { tier, blocks, tokens } => {
                let threads = self.tier(tier);
                let saves = self.token_time.unwrap_or(SLACK_MAX) * tokens;
                lock(&threads.lane.loads).push(blocks, saves, Instant::now());
                let lane = threads.lane.clone();
                threads.loads.spawn_broadcast(move |_| lane.load_all());
            }
        }
    }

    fn poll(&mut self, patience: Duration) -> Vec<CopyEvent> {
        let first = self.events.recv_timeout(patience).ok();
        let mut events: Vec<_> = first.into_iter().chain(self.events.try_iter()).collect();
        self.tiers.iter_mut().for_each(|tier| tier.watch(Instant::now(), &mut events));
        events
    }

    fn observe_step(&mut self, step: StepSample) {
        if step.prefill_tokens >= TIMED_TOKENS_MIN {
            let time = step.time / (step.prefill_tokens + step.sequences);
            let weight = (f64::from(step.prefill_tokens) / TIMED_TOKENS).min(1.0);
            let blend = |old: Duration| old.mul_f64(1.0 - weight) + time.mul_f64(weight);
            self.token_time = Some(self.token_time.map_or(time, blend));
        }
    }
}

impl TierThreads {
    pub fn start(
        tier: Tier,
        store: Arc<dyn BlockStore>,
        events: Sender<CopyEvent>,
    ) -> Result<Self> {
        let threads = |count| {
            let name = move |_| format!("baton-kv-{}", tier.name());
            ThreadPoolBuilder::new().num_threads(count).thread_name(name).build()
        };
        let (saves, load_threads) = (threads(1)?, threads(store.load_threads())?);
        let (loads, (saving_since, warned_at)) = (Loads::new(Instant::now()), Default::default());
        let lane = Lane { tier, store, loads: Mutex::new(loads), saving_since, events, warned_at };
        Ok(Self { lane: Arc::new(lane), saves, loads: load_threads, paused_until: None })
    }

    /// Pauses the tier while it is late, and for a while after that.
    fn watch(&mut self, now: Instant, events: &mut Vec<CopyEvent>) {
        let (lane, was_paused) = (&self.lane, self.paused_until.is_some());
        let given_up = lock(&lane.loads).give_up_if_late(now);
        let has_hung = lock(&lane.saving_since).is_some_and(|since| now - since > SLACK_MAX);
        self.paused_until = match has_hung || !given_up.is_empty() {
            true => Some(now + PAUSE),
            false => self.paused_until.filter(|&until| now < until),
        };
        if self.paused_until.is_some() != was_paused {
            events.push(CopyEvent::Paused { tier: lane.tier, is_paused: !was_paused });
            if !was_paused {
                let tier = lane.tier.name();
                tracing::warn!(tier, "computing prefixes for a minute, as loading them is slower");
            }
        }
        events
            .extend(given_up.into_iter().map(|block| CopyEvent::Loaded { block, is_whole: false }));
    }
}

impl Lane {
    fn save(&self, evicted: Vec<PageHash>, blocks: &[BlockPages]) {
        let exported = || self.tell(CopyEvent::Exported(self.tier));
        let (blocks, outcome) = self.store.save(evicted, blocks, &exported);
        let error = outcome.inspect_err(|error| self.warn("save", error)).err();
        let kind = error.and_then(|error| error.downcast_ref().map(io::Error::kind));
        let is_full = matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded));
        *lock(&self.saving_since) = None;
        self.tell(CopyEvent::Saved { tier: self.tier, blocks, is_full });
    }

    fn load_all(&self) {
        let next = || lock(&self.loads).next(self.store.piece_pages());
        while let Some(piece) = next() {
            let found = self.store.find(&piece.blocks);
            if lock(&self.loads).claim(&piece, Instant::now()) {
                let outcome = found.and_then(|import| import());
                let is_whole = outcome.inspect_err(|error| self.warn("load", error)).is_ok();
                for block in &piece.blocks {
                    self.tell(CopyEvent::Loaded { block: block.pages[0], is_whole });
                }
            }
        }
    }

    fn warn(&self, action: &str, error: &anyhow::Error) {
        let mut warned_at = lock(&self.warned_at);
        if warned_at.is_none_or(|then| then.elapsed() > WARNING_INTERVAL) {
            *warned_at = Some(Instant::now());
            tracing::warn!(tier = self.tier.name(), %error, "cannot {action} a block of the KV cache");
        }
    }

    /// An error only says that the engine has gone.
    fn tell(&self, event: CopyEvent) {
        self.events.send(event).ok();
    }
}
