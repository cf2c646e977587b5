//! The scheduler's holds: seeded hand-offs between two engines, and which loads they suit.

use std::collections::BTreeMap;

use baton_core::{PageHash, PageId, Request, RequestId, SchedulerConfig, TokenId, page_names};
use baton_engine::Engine;
use baton_sim::sizing::{Layout, Load, meets_goal};
use baton_sim::{Setup, expected};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{for_each_seed, request, seeds_asked_for};

const CONTEXT: u32 = 160;
const REQUESTS: u64 = 30;
const TURNS_MAX: usize = 20_000;

fn names(engine: &Engine, request: &Request) -> Vec<PageHash> {
    let mut names = page_names(&engine.info().numerics_class(), request);
    names.truncate(engine.info().groups.blocks_handed_off(request.tokens.len()));
    names
}

/// The pages that the hand-off of a request's prompt brings.
fn pages_handed_off(engine: &Engine, request: &Request) -> usize {
    let groups = &engine.info().groups;
    groups.pages_to_resume(groups.blocks_handed_off(request.prompt_len as usize))
}

/// A hand-off under way.
struct Moving {
    /// On the prefill engine, and on the generation engine for the last of them.
    pinned: Vec<PageId>,
    reserved: Vec<PageId>,
    landed: usize,
}

struct World {
    prefill: Engine,
    generation: Engine,
    /// With the tokens that each has got so far.
    requests: BTreeMap<RequestId, Request>,
    moving: BTreeMap<RequestId, Moving>,
}

impl World {
    /// With windows, an export can pin pages that a running prompt counts on getting back. So a prefill
    /// worker takes a prompt only if it has room for all prompts and their exports. The simulation
    /// does that only where nothing may be preempted, or where a snapshot needs the room.
    fn prefill_has_room(&self, request: &Request) -> bool {
        let info = self.prefill.info();
        let pages = |request: &Request| {
            info.groups.pages_needed(request.prompt_len as usize)
                + pages_handed_off(&self.prefill, request)
        };
        let taken: usize = self.moving.keys().map(|id| pages(&self.requests[id])).sum();
        let is_strict = (info.scheduler.reserve_kv && info.groups.has_window())
            || info.groups.state_pages() > 0;
        !is_strict || taken + pages(request) <= info.executor.kv_pages as usize
    }

    fn arrive(&mut self, id: RequestId, request: Request, hands_off: bool) {
        let hands_off = hands_off && self.prefill_has_room(&request);
        let names = names(&self.generation, &request);
        let import = || self.generation.scheduler_mut().begin_import(id, &names);
        match hands_off.then(import).flatten() {
            Some(reserved) => {
                let landed = pages_handed_off(&self.generation, &request) - reserved.len();
                self.moving.insert(id, Moving { pinned: Vec::new(), reserved, landed });
                self.prefill.scheduler_mut().begin_export(id, &names);
                self.prefill
                    .submit(id, Request { max_tokens: Some(1), ..request.clone() })
                    .unwrap();
            }
            None => self.generation.submit(id, request.clone()).unwrap(),
        }
        self.requests.insert(id, request);
    }

    /// Moves one page. With none to move, it ends the hand-off if that is complete.
    fn transfer(&mut self, id: RequestId) {
        let (moving, request) = (self.moving.get_mut(&id).unwrap(), &self.requests[&id]);
        let total = pages_handed_off(&self.generation, request);
        if let Some(&from) = moving.pinned.get(moving.landed) {
            let to = moving.reserved[moving.landed + moving.reserved.len() - total];
            let bytes = self.prefill.page_store().unwrap().export(&[from]).unwrap();
            self.generation.page_store().unwrap().import(&[to], (*bytes).as_ref()).unwrap();
            moving.landed += 1;
        } else if moving.landed == total && !request.output().is_empty() {
            self.end(id);
        }
    }

    fn end(&mut self, id: RequestId) {
        self.prefill.cancel(id);
        self.prefill.scheduler_mut().release_hold(id);
        self.generation.scheduler_mut().land(id, self.moving.remove(&id).unwrap().landed);
        self.generation.submit(id, self.requests[&id].clone()).unwrap();
        self.generation.scheduler_mut().release_hold(id);
    }

    /// Like a step loop, it leaves an idle engine alone, so one that is idle too soon never ends.
    fn step(&mut self, on_prefill: bool) {
        let engine = if on_prefill { &mut self.prefill } else { &mut self.generation };
        if engine.is_idle() {
            return;
        }
        let report = engine.step().unwrap();
        engine.scheduler().assert_consistent();
        for output in report.outputs {
            if on_prefill == self.moving.contains_key(&output.id) {
                let tokens = output.tokens.iter().map(|token| token.id);
                self.requests.get_mut(&output.id).unwrap().tokens.extend(tokens);
            }
        }
        for pinned in report.pinned {
            self.moving.get_mut(&pinned.id).unwrap().pinned.extend(pinned.pages);
        }
        for (id, moving) in
            self.moving.iter().filter(|(id, _)| !self.requests[id].output().is_empty())
        {
            let total = pages_handed_off(&self.prefill, &self.requests[id]);
            assert_eq!(moving.pinned.len(), total, "{id:?} has its answer but not all its pages");
        }
    }
}

/// Returns the tokens that the prefill engine computed.
fn simulate(seed: u64) -> u64 {
    let mut rng = StdRng::seed_from_u64(seed);
    let layout = rng.random();
    let [prefill, generation] = [(); 2].map(|()| {
        let (seqs, reserve_kv) = (rng.random_range(1..5), rng.random_bool(0.3));
        let scheduler = SchedulerConfig::new(seqs, rng.random_range(8..100), CONTEXT);
        let kv_pages = rng.random_range(10..40);
        let scheduler = SchedulerConfig { reserve_kv, ..scheduler };
        let mut setup = Setup { scheduler, overlap: rng.random(), ..Setup::new(kv_pages) }
            .with_groups_from(layout)
            .with_state_from(layout);
        if reserve_kv {
            setup.kv_pages = seqs * setup.cache_groups().pages_needed(CONTEXT as usize) as u32;
        }
        setup.with_tiers_from(rng.random()).engine().unwrap()
    });
    let mut world =
        World { prefill, generation, requests: BTreeMap::new(), moving: BTreeMap::new() };
    let mut arrivals = (0..REQUESTS).map(RequestId).peekable();
    for turn in 0.. {
        assert!(turn < TURNS_MAX, "no end");
        let some = world.moving.keys().nth(rng.random_range(0..=world.moving.len())).copied();
        match (rng.random_range(0..100), some) {
            (0..4, _) if arrivals.peek().is_some() => {
                // Prompts of one letter share their pages.
                let (name, len) = (rng.random_range('a'..'g'), rng.random_range(1..120));
                let request = request(name, len, rng.random_range(1..40));
                world.arrive(arrivals.next().unwrap(), request, rng.random_bool(0.8));
            }
            (4, Some(id)) => world.end(id),
            (5..40, Some(id)) => world.transfer(id),
            _ => world.step(rng.random_bool(0.3)),
        }
        let is_idle = world.prefill.is_idle() && world.generation.is_idle();
        if is_idle && world.moving.is_empty() && arrivals.peek().is_none() {
            break;
        }
    }
    for request in world.requests.values() {
        let prompt = request.tokens[..request.prompt_len as usize].to_vec();
        let want: Vec<TokenId> =
            expected(&Request { tokens: prompt, ..request.clone() }, CONTEXT).token_ids();
        assert_eq!(request.output(), want);
    }
    for engine in [&world.prefill, &world.generation] {
        assert_eq!(engine.stats().pool.held, 0);
        assert!(!engine.info().scheduler.reserve_kv || engine.stats().preemptions == 0);
    }
    world.prefill.stats().prefill_tokens
}

#[test]
fn hand_offs_that_end_at_any_point_keep_the_tokens_and_the_books() {
    let mut remote_tokens = 0;
    for_each_seed(seeds_asked_for().unwrap_or(0..100), |seed| remote_tokens += simulate(seed));
    assert!(remote_tokens > 0);
}

#[test]
fn an_engine_sleeps_while_a_hold_has_the_pages_that_it_needs() {
    let mut engine = Setup::new(10).engine().unwrap();
    let names = names(&engine, &request('a', 128, 1));
    engine.scheduler_mut().begin_import(RequestId(0), &names).unwrap();
    engine.submit(RequestId(1), request('b', 64, 1)).unwrap();
    assert_eq!(engine.step().unwrap().launch, None);
    assert!(engine.is_idle());
    engine.scheduler_mut().release_hold(RequestId(0));
    assert!(!engine.is_idle() && engine.step().unwrap().launch.is_some());
}

#[test]
fn with_reserved_pages_a_prompt_never_waits_for_the_pages_of_its_own_export() {
    let scheduler = SchedulerConfig { reserve_kv: true, ..SchedulerConfig::new(1, 64, CONTEXT) };
    let mut engine = Setup { scheduler, ..Setup::new(10) }.engine().unwrap();
    let prompt = request('a', 64, 1);
    // The second time, the export pins the last page and the request computes it again.
    for id in [0, 1].map(RequestId) {
        let names = names(&engine, &prompt);
        engine.scheduler_mut().begin_export(id, &names);
        engine.submit(id, prompt.clone()).unwrap();
        while !engine.is_idle() {
            engine.step().unwrap();
        }
        assert!(!engine.scheduler().is_unfinished(id), "{id:?} waits");
        engine.scheduler_mut().release_hold(id);
    }
}

#[test]
fn pages_that_land_and_are_evicted_between_two_steps_are_not_reported_as_gained() {
    let mut engine = Setup::new(5).engine().unwrap();
    for name in ['a', 'b', 'a'] {
        let (id, names) = (RequestId(0), names(&engine, &request(name, 64, 1)));
        engine.scheduler_mut().begin_import(id, &names).unwrap();
        engine.scheduler_mut().land(id, 4);
        engine.scheduler_mut().release_hold(id);
    }
    engine.submit(RequestId(1), request('c', 1, 1)).unwrap();
    let (mut gained, mut cached) =
        (engine.step().unwrap().pages.gained, engine.scheduler().cached_pages());
    gained.sort();
    cached.sort();
    assert_eq!((gained, 4), (cached.clone(), cached.len()));
}

#[test]
fn pages_that_a_copy_may_write_outlive_the_end_of_an_epoch_and_are_never_cached() {
    let mut engine = Setup::new(10).engine().unwrap();
    let (id, names) = (RequestId(9), names(&engine, &request('a', 64, 1)));
    let reserved = engine.scheduler_mut().begin_import(id, &names).unwrap();
    engine.leave().unwrap();
    engine.scheduler().assert_consistent();
    engine.scheduler_mut().land(id, 4);
    assert_eq!((engine.stats().pool.held, engine.scheduler().cached_pages().len()), (4, 0));

    let other = request('a', 80, 9);
    engine.submit(RequestId(0), other.clone()).unwrap();
    let mut got = Vec::new();
    while !engine.is_idle() {
        engine.page_store().unwrap().import(&reserved, &[7; 4 * 128]).unwrap();
        got.extend(engine.step().unwrap().outputs.into_iter().flat_map(|output| output.tokens));
    }
    assert_eq!(got, expected(&other, CONTEXT).tokens);
    engine.scheduler_mut().release_hold(id);
    assert_eq!(engine.stats().pool.held, 0);
}

/// Two rows of the sizing table, each at a rate between its two figures.
#[test]
fn pools_win_on_long_prompts_with_short_pauses_and_lose_when_pauses_do_not_matter() {
    let mixed = |budget| Layout::Mixed { workers: 8, budget };
    let load = Load { prompt_tokens: 16_000, output_tokens: 250 };
    let pools = Layout::Pools { prefill: 5, generation: 3 };
    let layouts = [pools, mixed(512), mixed(2048)];
    assert_eq!(layouts.map(|layout| meets_goal(layout, load, 5.0, 20.0)), [true, false, false]);
    assert_eq!(layouts.map(|layout| meets_goal(layout, load, 8.5, 250.0)), [false, false, true]);
}
