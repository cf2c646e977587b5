//! An engine over the fake executor, with every invariant checked after every step.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::num::NonZeroU32;
use std::sync::mpsc;

use baton_core::{
    BatchExecutionDescriptor, CacheGroups, CacheKind, ConfigError, FinishReason, PageChanges,
    Request, RequestId, RequestOutput, SchedulerConfig, SchedulerStats, StepPlan, capture_list,
    capture_list_with_trees,
};
use baton_engine::{
    AdmitError, Completion, DeviceError, Engine, EngineConfig, Executor, Speculation,
};

use crate::copier::FakeCopier;
use crate::drafter::FakeDrafter;
use crate::executor::{Device, FakeExecutor};
use crate::model::mix;
use crate::{FakeDrafterConfig, FakeTiers, VOCAB_SIZE, WireFault, expected};

/// No test needs more steps than this to drain an engine.
const DRAIN_STEPS_MAX: usize = 20_000;

#[derive(Clone, Debug)]
pub struct Setup {
    pub scheduler: SchedulerConfig,
    pub kv_pages: u32,
    pub groups: Vec<CacheKind>,
    /// The pages of a recurrent state, or zero.
    pub state_pages: usize,
    pub adapter_slots: u32,
    pub ridge_tokens: Option<NonZeroU32>,
    pub overlap: bool,
    pub drafter_config: Option<FakeDrafterConfig>,
    pub tiers: Option<FakeTiers>,
    pub wire_fault: Option<WireFault>,
}

impl Setup {
    /// 8 sequences, 64 tokens a step and a context of 8,192, with one full group and no overlap.
    pub fn new(kv_pages: u32) -> Self {
        Self {
            scheduler: SchedulerConfig::new(8, 64, 8192),
            kv_pages,
            groups: vec![CacheKind::Full],
            state_pages: 0,
            adapter_slots: 0,
            ridge_tokens: None,
            overlap: false,
            drafter_config: None,
            tiers: None,
            wire_fault: None,
        }
    }

    /// The same with groups drawn from `seed`: one full group, only windows, or both kinds. The pool
    /// gets its pages once for each group.
    pub fn with_groups_from(self, seed: u64) -> Self {
        let draw = |what: u64, count: u64| mix(mix(seed, what), what) % count;
        let windows = |what: u64| {
            let tokens = [2, 7, 16, 17, 18, 33, 48, 70][draw(what, 8) as usize];
            vec![CacheKind::Window(tokens); 1 + draw(what + 1, 3) as usize]
        };
        let full = vec![CacheKind::Full; 1 + draw(0, 2) as usize];
        let mut groups = match draw(1, 6) {
            0 | 1 => vec![CacheKind::Full],
            2 => windows(2),
            3 | 4 => [full, windows(2)].concat(),
            _ => [&full[1..], &windows(2), &windows(4)].concat(),
        };
        groups.sort();
        Self { kv_pages: self.kv_pages * groups.len() as u32, groups, ..self }
    }

    /// For half of the seeds, the same with a recurrent state, room for a few of them, and a drafter
    /// that makes only chains.
    pub fn with_state_from(mut self, seed: u64) -> Self {
        let draw = |what: u64, count: u64| (mix(mix(seed, what), what) % count) as u32;
        let width = [0, 0, 0, 1, 3, 40][draw(6, 6) as usize];
        let reserved = if self.scheduler.reserve_kv { self.scheduler.max_num_seqs } else { 1 };
        self.state_pages = width as usize;
        self.kv_pages += width * (2 * reserved + draw(7, 8));
        if let Some(drafter_config) = self.drafter_config.as_mut().filter(|_| width > 0) {
            drafter_config.info.nodes_per_draft = 1;
        }
        self
    }

    /// For half of the seeds, the same with tiers.
    pub fn with_tiers_from(self, seed: u64) -> Self {
        Self { tiers: FakeTiers::from_seed(seed, self.kv_pages), ..self }
    }

    /// The groups as its scheduler sees them.
    pub fn cache_groups(&self) -> CacheGroups {
        let groups = CacheGroups::new(&self.groups).with_state(self.state_pages);
        let lends =
            self.drafter_config.is_some_and(|drafter_config| drafter_config.info.borrows_pages);
        if lends { groups.with_drafter() } else { groups }
    }

    pub fn engine(&self) -> Result<Engine, ConfigError> {
        self.engine_on(|| Ok(()))
    }

    /// `device` runs at the start of each `collect`; it may block, fail or panic.
    pub fn engine_on(
        &self,
        device: impl FnMut() -> Result<(), DeviceError> + Send + 'static,
    ) -> Result<Engine, ConfigError> {
        self.build(Box::new(device), mpsc::channel().0)
    }

    pub(crate) fn capture(&self) -> Vec<BatchExecutionDescriptor> {
        let SchedulerConfig { max_num_seqs: seqs, max_num_batched_tokens: tokens, .. } =
            self.scheduler;
        match self.drafter_config {
            Some(FakeDrafterConfig { info, .. }) => {
                capture_list_with_trees(seqs, tokens, info.row_tokens(), self.logits_max())
            }
            None => capture_list(seqs, tokens),
        }
    }

    pub(crate) fn logits_max(&self) -> u32 {
        let limits =
            self.drafter_config.map(|x| x.info.limits(&self.scheduler, x.policy.running_max));
        limits.map_or(self.scheduler.max_num_seqs, |limits| limits.logits_max)
    }

    fn build(&self, device: Device, plans: mpsc::Sender<StepPlan>) -> Result<Engine, ConfigError> {
        self.engine_over(Box::new(FakeExecutor::new(self, device, plans)))
    }

    pub(crate) fn engine_over(&self, executor: Box<dyn Executor>) -> Result<Engine, ConfigError> {
        let config = EngineConfig {
            scheduler: self.scheduler.clone(),
            capture: self.capture(),
            vocab_size: VOCAB_SIZE,
            fingerprint: "fake-model".into(),
            overlap: self.overlap,
        };
        let mut engine = Engine::new(executor, config)?;
        if let Some((tiers, pool)) = self.tiers.zip(engine.page_store()) {
            engine = engine.with_tiers(tiers.configs(), Box::new(FakeCopier::new(tiers, pool)));
        }
        let Some(drafter_config) = self.drafter_config else { return Ok(engine) };
        let drafter = Box::new(FakeDrafter::new(drafter_config, engine.limits().max_model_len));
        Ok(engine.with_speculation(Speculation::new(
            drafter,
            drafter_config.policy,
            self.logits_max(),
        )))
    }
}

struct Tracked {
    request: Request,
    expected: Completion,
    got: Completion,
}

/// Panics as soon as the engine breaks an invariant, or a request departs from [`expected`].
pub struct Rig {
    engine: Engine,
    plans: mpsc::Receiver<StepPlan>,
    requests: BTreeMap<RequestId, Tracked>,
    cancelled: BTreeSet<RequestId>,
    /// The requests that got a token from the last step collected, and go on.
    decoding: BTreeSet<RequestId>,
    /// The cache as a gateway would know it.
    cached: BTreeSet<u64>,
}

impl Rig {
    pub fn new(setup: &Setup) -> Self {
        let (sender, plans) = mpsc::channel();
        Self {
            engine: setup.build(Box::new(|| Ok(())), sender).expect("the set-up is valid"),
            plans,
            requests: BTreeMap::new(),
            cancelled: BTreeSet::new(),
            decoding: BTreeSet::new(),
            cached: BTreeSet::new(),
        }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn pacing_prompts_over(mut self, tokens: u32) -> Self {
        self.engine.scheduler_mut().pace_prompts_over(tokens);
        self
    }

    /// What a request has got so far.
    pub fn got(&self, id: RequestId) -> &Completion {
        &self.requests[&id].got
    }

    /// Ids count up from zero over the accepted requests.
    pub fn submit(&mut self, request: Request) -> Result<RequestId, AdmitError> {
        let id = RequestId(self.requests.len() as u64);
        self.engine.submit(id, request.clone())?;
        let expected = expected(&request, self.engine.limits().max_model_len);
        self.requests.insert(id, Tracked { request, expected, got: Completion::default() });
        Ok(id)
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.engine.cancel(id);
        self.cancelled.insert(id);
    }

    pub fn set_paused(&mut self, ids: HashSet<RequestId>) {
        self.engine.scheduler_mut().set_paused(ids);
    }

    /// Returns the plan that was launched, if any.
    pub fn step(&mut self) -> Option<StepPlan> {
        let preempted = |stats: SchedulerStats| stats.preemptions + stats.yields;
        let preempted_before = preempted(self.engine.stats());
        let in_flight = self.engine.scheduler().steps_in_flight();
        let report = self.engine.step().expect("the fake device does not fail");
        self.engine.scheduler().assert_consistent();

        if preempted(self.engine.stats()) > preempted_before {
            assert!(!self.engine.info().scheduler.reserve_kv, "a reserved page was taken away");
            self.decoding.clear();
        }
        let launched = usize::from(report.launch.is_some());
        if self.engine.scheduler().steps_in_flight() < in_flight + launched {
            self.check_no_decode_stalled(&report.outputs);
        }
        report.outputs.into_iter().for_each(|output| self.check_output(output));
        for id in std::mem::take(&mut self.cancelled) {
            assert!(self.got(id).finish.is_some(), "{id:?} outlived its cancellation");
        }
        self.check_cache(report.pages);
        self.plans.try_recv().ok()
    }

    /// Steps until idle, checks that nothing is left behind, and returns the plans launched.
    pub fn drain(&mut self) -> Vec<StepPlan> {
        let mut plans = Vec::new();
        for _ in 0..DRAIN_STEPS_MAX {
            if self.engine.is_idle() {
                assert_eq!(self.engine.stats().pool.held, 0, "the pool is not whole");
                assert!(self.requests.values().all(|tracked| tracked.got.finish.is_some()));
                return plans;
            }
            plans.extend(self.step());
        }
        panic!("no end after {DRAIN_STEPS_MAX} steps: {:?}", self.engine.stats());
    }

    fn check_no_decode_stalled(&mut self, outputs: &[RequestOutput]) {
        let advanced = outputs.iter().filter(|output| !output.tokens.is_empty());
        let advanced: BTreeSet<_> = advanced.map(|output| output.id).collect();
        for id in self.decoding.difference(&advanced) {
            assert!(!self.engine.scheduler().is_unfinished(*id), "{id:?} sat out a step");
        }
        self.decoding = advanced;
    }

    fn check_output(&mut self, output: RequestOutput) {
        let id = output.id;
        if let Some(cached_tokens) = output.cached_tokens {
            assert!(
                cached_tokens as usize <= self.shareable_prefix(id),
                "{id:?} read a stranger's"
            );
        }
        let Tracked { expected, got, .. } = self.requests.get_mut(&id).expect("a known request");
        let (tokens, scores) = (got.tokens.len(), got.prompt_logprobs.len());
        assert!(expected.tokens[tokens..].starts_with(&output.tokens), "tokens of {id:?}");
        assert!(expected.prompt_logprobs[scores..].starts_with(&output.prompt_logprobs), "{id:?}");
        got.extend(output);
        match got.finish {
            Some(FinishReason::Cancelled) => assert!(self.cancelled.contains(&id)),
            Some(_) => assert_eq!(Completion { cached_tokens: 0, ..got.clone() }, *expected),
            None => {}
        }
    }

    /// The longest prefix that a request has in common with any other under its cache key and adapter.
    fn shareable_prefix(&self, id: RequestId) -> usize {
        let request = &self.requests[&id].request;
        let peers = self.requests.iter().filter(|&(&other, tracked)| {
            other != id
                && tracked.request.cache_key == request.cache_key
                && tracked.request.adapter == request.adapter
        });
        let common = peers.map(|(_, peer)| {
            let theirs = peer.request.tokens.iter().chain(peer.got.tokens.iter().map(|t| &t.id));
            theirs.zip(&request.tokens).take_while(|(a, b)| a == b).count()
        });
        common.max().unwrap_or(0)
    }

    fn check_cache(&mut self, changes: PageChanges) {
        // The snapshot of a preempted request can come and go within one step, and a block can be
        // reported by both the pool and a tier.
        let has_state = self.engine.info().executor.state_pages > 0;
        let has_tiers = self.engine.stats().tiers.iter().any(Option::is_some);
        for page in changes.lost {
            assert!(self.cached.remove(&page) || has_state || has_tiers, "lost an unknown page");
        }
        for page in changes.gained {
            assert!(self.cached.insert(page) || has_tiers, "gained a page twice");
        }
        if self.engine.scheduler().steps_in_flight() == 0 {
            assert_eq!(self.cached, self.engine.scheduler().cached_pages().into_iter().collect());
        }
    }
}
