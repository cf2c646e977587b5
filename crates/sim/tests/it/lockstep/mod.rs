//! Real engines as the ranks of a group. One seed draws the load, the order in which ranks move,
//! the delay of every wake-up and abort, and the faults.

mod wire;

use std::collections::BTreeMap;
use std::mem;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use baton_core::{
    BatchMode, FinishReason, Placement, Request, RequestId, SchedulerConfig, TokenId,
};
use baton_engine::{Engine, JoinContext, Launch, LockstepAction, ProgressCounter};
use baton_sim::{FakeDrafterConfig, Setup, VOCAB_SIZE, expected};
use rand::prelude::*;

use self::wire::{Fault, Port, Record, Wire};
use crate::{for_each_seed, seeds_asked_for};

const SEEDS: Range<u64> = 0..120;
const EVENTS: usize = 2000;
/// No run needs this many to finish what it has begun.
const DRAIN_EVENTS_MAX: usize = 200_000;

/// How often the interesting things happened.
#[derive(Debug, Default, PartialEq)]
struct Coverage {
    padding_steps: u64,
    eager_steps: u64,
    preemptions: u64,
    wakes_before_sleep: u64,
    wakes_in_sleep: u64,
    spoilt_tokens: u64,
    resumed: u64,
    accepted_drafts: u64,
}

/// An unfinished request, as its gateway knows it.
struct Stream {
    rank: usize,
    /// With the tokens that have come.
    request: Request,
    to_come: Vec<TokenId>,
}

enum Event {
    LockstepAction(usize),
    Wake(usize),
    /// The rank learns that the epoch is over.
    Abort(usize),
    Reform,
}

struct Simulation<'a> {
    rng: StdRng,
    setup: Setup,
    wire: Arc<Mutex<Wire>>,
    ranks: Vec<Engine>,
    epoch: u64,
    streams: BTreeMap<RequestId, Stream>,
    arrivals: u64,
    coverage: &'a mut Coverage,
}

impl<'a> Simulation<'a> {
    fn run(seed: u64, coverage: &'a mut Coverage) {
        let mut sim = Self::new(StdRng::seed_from_u64(seed), coverage);
        let arrival_rate = sim.rng.random_range(0.002..0.04);
        let fault_rate = *[0.0, 0.001, 0.005].choose(&mut sim.rng).unwrap();
        for _ in 0..EVENTS {
            if sim.rng.random_bool(arrival_rate) {
                sim.arrive();
            }
            if sim.rng.random_bool(arrival_rate / 5.0) {
                sim.cancel();
            }
            if sim.rng.random_bool(fault_rate) {
                sim.fault();
            }
            sim.advance();
        }
        assert!((0..DRAIN_EVENTS_MAX).any(|_| !sim.advance()), "the group never comes to rest");
        sim.check_at_rest();
    }

    fn new(mut rng: StdRng, coverage: &'a mut Coverage) -> Self {
        let budget = *[12, 64, 600].choose(&mut rng).unwrap();
        let scheduler = SchedulerConfig::new(rng.random_range(1..=10), budget, 600);
        let drafter_config =
            rng.random_bool(0.5).then(|| FakeDrafterConfig::from_seed(rng.random()));
        let ridge_tokens = NonZeroU32::new(8).filter(|_| rng.random());
        let setup = Setup { ridge_tokens, ..Setup::new(rng.random_range(4..50)) };
        let setup = Setup { scheduler, overlap: rng.random(), drafter_config, ..setup }
            .with_groups_from(rng.random())
            .with_state_from(rng.random())
            .with_tiers_from(rng.random());
        let size = rng.random_range(2..=4);
        let (wire, ranks, streams) = Default::default();
        let mut sim = Self { rng, setup, wire, ranks, epoch: 0, streams, arrivals: 0, coverage };
        let placements = (0..size).map(|rank| Placement { rank, size, expert_parallel: true });
        sim.ranks = placements.map(|placement| sim.start(placement)).collect();
        sim.reform();
        sim
    }

    fn wire(&self) -> MutexGuard<'_, Wire> {
        self.wire.lock().unwrap()
    }

    fn start(&self, placement: Placement) -> Engine {
        self.setup.rank(placement, Port { wire: self.wire.clone(), placement })
    }

    /// Prompts repeat, so that the cache is used.
    fn arrive(&mut self) {
        let context = self.ranks[0].limits().max_model_len;
        let longest = if self.rng.random_bool(0.2) { context - 20 } else { 30 };
        let len = self.rng.random_range(longest * 3 / 4..longest);
        let first = self.rng.random_range(0..4);
        let prompt = Request::new((0..len).map(|at| (first + at) % VOCAB_SIZE).collect());
        let max_tokens = Some(self.rng.random_range(1..(context - len).min(40)));
        let request = Request { max_tokens, ..prompt };
        let to_come = expected(&request, context).token_ids();
        self.submit(Stream { rank: 0, request, to_come });
    }

    /// Low ranks get more, so that high ones are often idle.
    fn submit(&mut self, stream: Stream) {
        let among = self.rng.random_range(1..=self.ranks.len());
        let (id, rank) = (RequestId(self.arrivals), self.rng.random_range(0..among));
        self.arrivals += 1;
        self.ranks[rank].submit(id, stream.request.clone()).unwrap();
        self.streams.insert(id, Stream { rank, ..stream });
    }

    fn cancel(&mut self) {
        if let Some((&id, stream)) = self.streams.iter().choose(&mut self.rng) {
            self.ranks[stream.rank].cancel(id);
        }
    }

    fn fault(&mut self) {
        let rank = self.rng.random_range(0..self.ranks.len());
        match self.rng.random_range(0..4) {
            0 => self.wire().ranks[rank].fault = Some(Fault::Error),
            1 => self.wire().ranks[rank].fault = Some(Fault::WrongStep),
            2 => self.wire().ranks[rank].abort.fire("its watchdog fired"),
            _ => {
                self.wire().ranks[rank].abort.fire("it was killed");
                self.ranks[rank] = self.start(self.ranks[rank].info().placement);
            }
        }
    }

    /// Lets one of the things that can happen, happen. False if there is none.
    fn advance(&mut self) -> bool {
        let Some(event) = self.possible_events().into_iter().choose(&mut self.rng) else {
            return false;
        };
        match event {
            Event::LockstepAction(rank) => self.step(rank),
            // Slow, so that the others get far without knowing.
            Event::Wake(_) | Event::Abort(_) if self.rng.random_bool(0.8) => {}
            Event::Wake(index) => {
                let (rank, at) = self.wire().wakes.swap_remove(index);
                match self.ranks[rank].next_action() {
                    Some(LockstepAction::Sleep) => self.coverage.wakes_in_sleep += 1,
                    _ => self.coverage.wakes_before_sleep += 1,
                }
                self.ranks[rank].wake(at);
            }
            Event::Abort(rank) => self.wire().ranks[rank].abort.fire("it lost a rank"),
            Event::Reform => self.reform(),
        }
        true
    }

    fn possible_events(&self) -> Vec<Event> {
        let wire = self.wire();
        let mut events: Vec<_> = (0..wire.wakes.len()).map(Event::Wake).collect();
        let broken = wire.ranks.iter().any(Record::has_aborted);
        for (rank, engine) in self.ranks.iter().enumerate() {
            if !engine.is_idle() && !wire.would_wait(rank, engine.next_action().unwrap()) {
                events.push(Event::LockstepAction(rank));
            }
            if broken && !wire.ranks[rank].has_aborted() {
                events.push(Event::Abort(rank));
            }
        }
        events.extend(wire.ranks.iter().all(Record::has_aborted).then_some(Event::Reform));
        events
    }

    fn step(&mut self, rank: usize) {
        let report = self.ranks[rank].step().unwrap();
        self.ranks[rank].scheduler().assert_consistent();
        if let Some(LockstepAction::Agree(proposal)) = self.ranks[rank].next_action() {
            self.wire().ranks[rank].proposals.push(proposal);
        }
        if let Some(launch) = report.launch {
            self.check_launch(rank, launch);
        }
        for output in report.outputs {
            let stream = self.streams.get_mut(&output.id).expect("an unfinished request");
            let tokens: Vec<_> = output.tokens.iter().map(|token| token.id).collect();
            assert_eq!(tokens, stream.to_come.drain(..tokens.len()).as_slice());
            stream.request.tokens.extend(tokens);
            if let Some(finish) = output.finish {
                assert!(stream.to_come.is_empty() || finish == FinishReason::Cancelled);
                self.streams.remove(&output.id);
            }
        }
    }

    fn check_launch(&mut self, rank: usize, launch: Launch) {
        self.coverage.padding_steps += u64::from(launch.num_rows == 0);
        self.coverage.eager_steps += u64::from(launch.descriptor.mode == BatchMode::Eager);
        let (mut wire, own) = (self.wire(), (launch.at, launch.descriptor));
        let index = wire.ranks[rank].launches.len();
        for other in wire.ranks.iter().filter_map(|other| other.launches.get(index)) {
            assert_eq!(*other, own, "ranks launched different steps");
        }
        wire.ranks[rank].launches.push(own);
    }

    /// Starts the next epoch, and resumes every stream from its tokens.
    fn reform(&mut self) {
        self.epoch += 1;
        self.ranks.iter_mut().for_each(|engine| engine.leave().unwrap());
        self.wire().ranks = self.ranks.iter().map(|_| Record::default()).collect();
        for engine in &mut self.ranks {
            let (wire, placement) = (self.wire.clone(), engine.info().placement);
            let context = JoinContext {
                epoch: self.epoch,
                ticket: Vec::new(),
                deadline: Instant::now(),
                abort: wire.lock().unwrap().ranks[placement.rank as usize].abort.clone(),
                progress: ProgressCounter::default(),
                exchange: Arc::new(Port { wire: wire.clone(), placement }),
            };
            let wake_peers = move |at| {
                wire.lock().unwrap().wakes.extend(placement.peers().map(|to| (to as usize, at)));
            };
            engine.join(&context, Box::new(wake_peers)).unwrap();
        }
        for stream in mem::take(&mut self.streams).into_values() {
            self.coverage.resumed += u64::from(!stream.request.output().is_empty());
            self.submit(stream);
        }
    }

    /// Nothing can happen any more, so a rank that is not asleep would wait for ever.
    fn check_at_rest(&mut self) {
        assert_eq!(self.streams.len(), 0, "requests are left");
        for engine in &self.ranks {
            assert_eq!(engine.next_action(), Some(LockstepAction::Sleep));
            assert_eq!(engine.stats().pool.held, 0, "the pool is not whole");
            self.coverage.preemptions += engine.stats().preemptions;
            self.coverage.accepted_drafts += engine.speculation().accepted_tokens;
        }
        self.coverage.spoilt_tokens += self.wire.lock().unwrap().spoilt_tokens;
    }
}

fn simulate(seeds: Range<u64>) -> Coverage {
    let mut coverage = Coverage::default();
    for_each_seed(seeds, |seed| Simulation::run(seed, &mut coverage));
    coverage
}

#[test]
fn ranks_stay_in_step_and_never_hang_whatever_the_timing_and_the_faults() {
    if let Some(seeds) = seeds_asked_for() {
        println!("{:?}", simulate(seeds));
        return;
    }
    let seen = simulate(SEEDS);
    let steps = [seen.padding_steps, seen.eager_steps, seen.preemptions, seen.accepted_drafts];
    let faults = [seen.spoilt_tokens, seen.resumed];
    let counts = [&steps[..], &faults, &[seen.wakes_before_sleep, seen.wakes_in_sleep]].concat();
    assert!(counts.iter().all(|&count| count >= 20), "the load has become too tame: {seen:?}");
}

#[test]
fn a_seed_replays() {
    assert_eq!(simulate(0..3), simulate(0..3));
}
