//! Random limits, arrivals, cancellations, failed copies and crashes, all drawn from one seed. The rig checks the
//! invariants after every step. `SIMULATION_SEEDS=FIRST..END` runs other seeds.

use std::mem;
use std::num::NonZeroU32;
use std::ops::Range;

use baton_core::{
    CacheKey, FinishReason, PAGE_TOKENS, Request, RequestId, SamplingParams, SchedulerConfig,
    TenantId,
};
use baton_engine::AdmitError;
use baton_sim::{FakeDrafterConfig, Rig, Setup, VOCAB_SIZE, fake_adapter};
use rand::prelude::*;

use crate::{for_each_seed, seeds_asked_for};

const SEEDS: Range<u64> = 0..200;
const STEPS: usize = 250;
/// With windows alone, a pool may allow any context.
const RESERVED_CONTEXT_MAX: u32 = 400;

/// How often the interesting things happened.
#[derive(Debug, Default, PartialEq)]
struct Coverage {
    preemptions: u64,
    cached_tokens: u64,
    resumed_from_snapshots: u64,
    refusals: u64,
    resumed: u64,
    stopped: u64,
    cancelled: u64,
    accepted_drafts: u64,
    loaded_pages: u64,
    failed_copies: u64,
    adapter_swaps: u64,
}

struct Simulation<'a> {
    rng: StdRng,
    setup: Setup,
    rig: Rig,
    /// The requests that the current rig has accepted.
    accepted: Vec<(RequestId, Request)>,
    coverage: &'a mut Coverage,
}

fn random_setup(rng: &mut StdRng) -> Setup {
    let seqs = rng.random_range(1..=10);
    let budget = seqs + [0, 5, 30, 200].choose(rng).unwrap();
    let scheduler = SchedulerConfig {
        max_queued_tokens: rng.random_range(1..1000),
        prefix_caching: rng.random_bool(0.8),
        reserve_kv: rng.random_bool(0.15),
        ..SchedulerConfig::new(seqs, budget, rng.random_range(20..200))
    };
    let kv_pages = rng.random_range(1..25) + if scheduler.reserve_kv { seqs } else { 0 };
    let overlap = rng.random_bool(0.7);
    let drafter_config = rng.random_bool(0.5).then(|| FakeDrafterConfig::from_seed(rng.random()));
    let adapter_slots = *[0, 0, 1, 2, 3].choose(rng).unwrap();
    let setup = Setup { scheduler, adapter_slots, overlap, drafter_config, ..Setup::new(kv_pages) };
    let mut setup = setup.with_groups_from(rng.random()).with_state_from(rng.random());
    if setup.scheduler.reserve_kv {
        let share = setup.cache_groups().longest_context(setup.kv_pages, seqs);
        setup.scheduler.max_model_len = share.min(RESERVED_CONTEXT_MAX);
    }
    setup.ridge_tokens = NonZeroU32::new(*[0, 0, 1, 8, 32].choose(rng).unwrap());
    setup.with_tiers_from(rng.random())
}

impl<'a> Simulation<'a> {
    fn run(seed: u64, coverage: &'a mut Coverage) {
        let mut rng = StdRng::seed_from_u64(seed);
        let setup = random_setup(&mut rng);
        let arrival_rate = rng.random_range(0.05..0.5);
        let mut sim = Self { rng, rig: Rig::new(&setup), setup, accepted: Vec::new(), coverage };
        for _ in 0..STEPS {
            while sim.rng.random_bool(arrival_rate) {
                let request = sim.random_request();
                sim.submit(request);
            }
            if sim.rng.random_bool(0.08) {
                sim.cancel();
            }
            if sim.rng.random_bool(0.003) {
                sim.crash();
            }
            if sim.rng.random_bool(0.05) {
                sim.pause_some();
            }
            sim.rig.step();
        }
        sim.rig.set_paused(Default::default());
        sim.rig.drain();
        sim.tally();
    }

    /// Mostly valid, and often the continuation of part of an earlier conversation.
    fn random_request(&mut self) -> Request {
        let rng = &mut self.rng;
        let context = self.rig.engine().limits().max_model_len;
        // The older ones have left the pool.
        let recent = *[8, 8, 40].choose(rng).unwrap();
        let mut tokens = match self.accepted.iter().rev().take(recent).choose(rng) {
            Some((id, earlier)) => [earlier.tokens.clone(), self.rig.got(*id).token_ids()].concat(),
            None => Vec::new(),
        };
        tokens.truncate(rng.random_range(0..=context as usize));
        let fresh = rng.random_range(0..2 * PAGE_TOKENS);
        tokens.extend((0..fresh).map(|_| rng.random_range(0..VOCAB_SIZE)));
        let room = context.saturating_sub(tokens.len() as u32);
        let stop_tokens = if rng.random() { 8 } else { 0 };
        Request {
            max_tokens: rng.random_bool(0.9).then(|| rng.random_range(0..=room.min(60))),
            min_tokens: if rng.random_bool(0.2) { rng.random_range(0..10) } else { 0 },
            stop_tokens: (0..stop_tokens).collect(),
            sampling: SamplingParams {
                seed: rng.random_range(0..3),
                presence_penalty: if rng.random_bool(0.3) { 1.0 } else { 0.0 },
                logprobs: rng.random_bool(0.3).then_some(0),
                ..SamplingParams::default()
            },
            tenant: TenantId(*[0, 0, 0, 1, 2].choose(rng).unwrap()),
            priority: *[-1, 0, 0, 0, 1].choose(rng).unwrap(),
            cache_key: CacheKey([u8::from(rng.random_bool(0.2)); 32]),
            prompt_logprobs: rng.random_bool(0.15),
            routed_experts_from: rng
                .random_bool(0.4)
                .then(|| rng.random_range(0..=tokens.len() as u32) / rng.random_range(1..9)),
            adapter: (self.setup.adapter_slots > 0 && rng.random_bool(0.7))
                .then(|| fake_adapter(rng.random_range(1..=4))),
            ..Request::new(tokens)
        }
    }

    fn submit(&mut self, request: Request) {
        let before = self.rig.engine().stats();
        match self.rig.submit(request.clone()) {
            Ok(id) => self.accepted.push((id, request)),
            Err(error) => {
                assert_eq!(self.rig.engine().stats(), before, "a refusal changed something");
                self.coverage.refusals += u64::from(matches!(error, AdmitError::Overloaded(_)));
            }
        }
    }

    fn cancel(&mut self) {
        if let Some((id, _)) = self.accepted.iter().rev().take(12).choose(&mut self.rng) {
            self.rig.cancel(*id);
        }
    }

    /// Those that were paused before are resumed, unless they are drawn again.
    fn pause_some(&mut self) {
        let recent = self.accepted.iter().rev().take(12).map(|&(id, _)| id);
        self.rig.set_paused(recent.filter(|_| self.rng.random_bool(0.2)).collect());
    }

    /// The worker is lost, and a fresh one takes up its unfinished requests from their tokens.
    fn crash(&mut self) {
        self.tally();
        let lost = mem::replace(&mut self.rig, Rig::new(&self.setup));
        for (id, mut request) in mem::take(&mut self.accepted) {
            if lost.got(id).finish.is_none() {
                self.coverage.resumed += u64::from(!lost.got(id).tokens.is_empty());
                request.tokens.extend(lost.got(id).token_ids());
                self.submit(request);
            }
        }
    }

    fn tally(&mut self) {
        self.coverage.preemptions += self.rig.engine().stats().preemptions;
        self.coverage.adapter_swaps += self.rig.engine().stats().adapter_swaps;
        self.coverage.accepted_drafts += self.rig.engine().speculation().accepted_tokens;
        for tier in self.rig.engine().stats().tiers.into_iter().flatten() {
            self.coverage.loaded_pages += tier.loaded;
            self.coverage.failed_copies += tier.failed;
        }
        for got in self.accepted.iter().map(|(id, _)| self.rig.got(*id)) {
            self.coverage.cached_tokens += u64::from(got.cached_tokens);
            let used_snapshot = self.setup.state_pages > 0 && got.cached_tokens > 0;
            self.coverage.resumed_from_snapshots += u64::from(used_snapshot);
            self.coverage.stopped += u64::from(got.finish == Some(FinishReason::Stop));
            self.coverage.cancelled += u64::from(got.finish == Some(FinishReason::Cancelled));
        }
    }
}

fn simulate(seeds: Range<u64>) -> Coverage {
    let mut coverage = Coverage::default();
    for_each_seed(seeds, |seed| Simulation::run(seed, &mut coverage));
    coverage
}

#[test]
fn invariants_hold_under_random_load() {
    if let Some(seeds) = seeds_asked_for() {
        println!("{:?}", simulate(seeds));
        return;
    }
    let coverage = simulate(SEEDS);
    let Coverage { preemptions, cached_tokens, refusals, resumed, stopped, cancelled, .. } =
        coverage;
    let counts = [
        preemptions,
        cached_tokens,
        refusals,
        resumed,
        stopped,
        cancelled,
        coverage.accepted_drafts,
        coverage.resumed_from_snapshots,
        coverage.loaded_pages,
        coverage.failed_copies,
        coverage.adapter_swaps,
    ];
    assert!(counts.iter().all(|&count| count >= 50), "the load has become too tame: {coverage:?}");
}

#[test]
fn a_seed_replays() {
    assert_eq!(simulate(0..5), simulate(0..5));
}
