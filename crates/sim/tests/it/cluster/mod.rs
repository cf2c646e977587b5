//! Gateways and workers on a simulated network, all drawn from one seed. Every token is checked
//! against an undisturbed run, every scheduler after every step, and all books at the end.

mod gateway;
mod node;
mod world;

use std::ops::Range;
use std::time::Duration;

use baton_core::{QUEUED_TOKENS_DEFAULT, Request, SchedulerConfig, TokenId};
use baton_router::{AffinityKey, CRASHES_MAX};
use baton_sim::{Setup, VOCAB_SIZE};
use rand::Rng;

use self::world::{Event, Fault, Tally, World};
use crate::{for_each_seed, seeds_asked_for};

const SECOND: Duration = Duration::from_secs(1);

fn setup(kv_pages: u32, max_queued_tokens: u64) -> Setup {
    let scheduler = SchedulerConfig { max_queued_tokens, ..SchedulerConfig::new(4, 64, 384) };
    Setup { scheduler, ..Setup::new(kv_pages) }
}

fn tokens(world: &mut World, len: usize) -> Vec<TokenId> {
    (0..len).map(|_| world.rng.random_range(0..VOCAB_SIZE)).collect()
}

/// A prefix and 16 tokens of its own.
fn request(world: &mut World, prefix: &[TokenId], max_tokens: u32) -> Request {
    let prompt = [prefix, &tokens(world, 16)].concat();
    let mut request = Request { max_tokens: Some(max_tokens), ..Request::new(prompt) };
    request.sampling.seed = world.rng.random();
    request
}

fn moment(world: &mut World, within: Duration) -> Duration {
    within.mul_f64(world.rng.random())
}

/// Two versions of a model, sessions and shared prefixes, and a fault for every other worker.
fn chaos(seed: u64, workers: usize, streams: usize) -> Tally {
    const SPAN: Duration = Duration::from_secs(2);
    const GATEWAYS: usize = 2;
    let setup = setup(24, 256).with_groups_from(seed).with_state_from(seed);
    let mut world = World::new(seed, setup, workers, GATEWAYS);
    world.delay_max = Duration::from_millis(world.rng.random_range(1..100));
    world.nodes.iter_mut().step_by(4).for_each(|node| node.fingerprint = "v2");
    world.link_all();

    let prefixes: Vec<_> = (0..workers).map(|_| tokens(&mut world, 32)).collect();
    for index in 0..streams {
        let prefix = world.rng.random_range(0..prefixes.len());
        let max_tokens = world.rng.random_range(1..32);
        let mut request = request(&mut world, &prefixes[prefix], max_tokens);
        request.sampling.frequency_penalty = (index % 2) as f32;
        let patience = (index % 10 == 0).then(|| moment(&mut world, SECOND));
        let (time, gateway) = (moment(&mut world, SPAN), world.rng.random_range(0..GATEWAYS));
        let stream = world.add_stream(time, gateway, request, patience);
        stream.affinity = (index % 3 == 0).then_some(AffinityKey(prefix as u64));
        stream.fingerprint = if prefix % 4 == 0 { "v2" } else { "v1" };
    }
    for _ in 0..workers / 2 {
        let (lasting, gateway) =
            (moment(&mut world, 10 * SECOND), world.rng.random_range(0..GATEWAYS));
        let partition = Fault::Partition { gateway, lasting };
        let faults = [Fault::Crash, Fault::Drain, Fault::Freeze(lasting), partition];
        let fault = faults[world.rng.random_range(0..faults.len())];
        let (time, node) = (moment(&mut world, SPAN), world.rng.random_range(0..workers));
        world.at(time, Event::Fault(node, fault));
    }
    world.run()
}

fn check_chaos(seeds: Range<u64>, workers: usize, streams: usize) {
    let mut totals = [0; 6];
    let seeds = seeds_asked_for().unwrap_or(seeds);
    let all = (seeds.end - seeds.start) as u32 * streams as u32;
    for_each_seed(seeds, |seed| {
        let tally = chaos(seed, workers, streams);
        let Tally { failovers, handovers, silent_links, refused, failed, .. } = tally;
        let counts =
            [tally.finished.len() as u32, failovers, handovers, silent_links, refused, failed];
        totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    });
    let [finished, failovers, handovers, silent_links, refused, failed] = totals;
    println!(
        "{workers} workers: of {all} streams {finished} finished, {refused} were refused and \
         {failed} failed; {failovers} moves, {handovers} for drains; {silent_links} silent links"
    );
    // A stream that meets three crashes in a row is given up, innocent or not.
    assert!(failed <= all / 500, "{failed} streams failed");
    if seeds_asked_for().is_none() {
        assert!(handovers.min(silent_links) >= 20, "the faults have become too tame");
    }
}

#[test]
fn a_thousand_workers_come_through_crashes_delays_and_partitions() {
    check_chaos(0..1, 1000, 3000);
}

#[test]
fn small_crowded_clusters_come_through_them_too() {
    check_chaos(0..30, 8, 100);
}

#[test]
fn a_seed_replays() {
    assert_eq!(chaos(1, 8, 100), chaos(1, 8, 100));
}

#[test]
fn a_poisonous_request_takes_three_workers_and_no_other_request() {
    for_each_seed(seeds_asked_for().unwrap_or(0..30), |seed| {
        let mut world = World::new(seed, setup(48, 1024), 8, 2);
        world.link_all();
        for index in 0..100 {
            let (time, request) = (moment(&mut world, 4 * SECOND), request(&mut world, &[], 24));
            world.add_stream(time, index % 2, request, None);
        }
        let poison = request(&mut world, &[], 24);
        world.add_stream(SECOND, 0, poison, None).poisonous = true;
        let tally = world.run();
        assert_eq!((tally.poison_crashes, tally.failed), (CRASHES_MAX, 1));
        assert!(tally.finished.len() == 100 && tally.suspects >= 1);
    });
}

/// The prompt tokens that four workers compute for 16 prefixes, of which each can cache five.
fn shared_prefixes(seed: u64, round_robin: bool) -> u64 {
    const WORKERS: usize = 4;
    const REQUESTS: usize = 400;
    let gateways = if round_robin { WORKERS } else { 2 };
    let mut world = World::new(seed, setup(96, QUEUED_TOKENS_DEFAULT), WORKERS, gateways);
    if round_robin {
        // Gateways with one worker each have no choice to make.
        (0..WORKERS).for_each(|index| world.dial(index, index));
    } else {
        world.link_all();
    }
    let prefixes: Vec<_> = (0..16).map(|_| tokens(&mut world, 256)).collect();
    for index in 0..REQUESTS {
        let prefix = world.rng.random_range(0..prefixes.len());
        let request = request(&mut world, &prefixes[prefix], 8);
        world.add_stream(SECOND / 16 * index as u32, index % gateways, request, None);
    }
    let tally = world.run();
    assert_eq!(tally.finished.len(), REQUESTS);
    tally.prefill_tokens
}

#[test]
fn routing_by_prefix_computes_at_most_half_of_what_round_robin_does() {
    for_each_seed(seeds_asked_for().unwrap_or(0..3), |seed| {
        let [routed, round_robin] = [false, true].map(|blind| shared_prefixes(seed, blind));
        println!("prompt tokens computed: {routed} routed, {round_robin} round-robin");
        assert!(routed * 2 <= round_robin);
    });
}

const LOADED_WORKERS: usize = 20;
/// Two requests for each slot.
const SHORT_QUEUE: u64 = 8 * 32;

/// Answers a second and living worker that are complete within their clients' three seconds, with
/// `offered` requests a second for each worker. It counts from the moment at which `killed` die.
fn goodput(seed: u64, offered: f64, killed: usize, max_queued_tokens: u64) -> f64 {
    const WINDOW: Range<Duration> = Duration::from_secs(4)..Duration::from_secs(10);
    let mut world = World::new(seed, setup(24, max_queued_tokens), LOADED_WORKERS, 2);
    world.link_all();
    for index in 0..(offered * LOADED_WORKERS as f64 * WINDOW.end.as_secs_f64()) as usize {
        let (time, prefix) = (moment(&mut world, WINDOW.end), tokens(&mut world, 16));
        let request = request(&mut world, &prefix, 16);
        world.add_stream(time, index % 2, request, Some(3 * SECOND));
    }
    (0..killed).for_each(|node| world.at(WINDOW.start, Event::Fault(node, Fault::Kill)));
    let answers = world.run().finished.iter().filter(|time| WINDOW.contains(time)).count();
    answers as f64 / (WINDOW.end - WINDOW.start).as_secs_f64() / (LOADED_WORKERS - killed) as f64
}

#[test]
fn survivors_keep_their_goodput_at_twice_the_capacity_with_half_the_workers_killed() {
    for_each_seed(seeds_asked_for().unwrap_or(0..1), |seed| {
        const SATURATING: f64 = 12.0;
        let capacity = goodput(seed, SATURATING, 0, SHORT_QUEUE);
        assert!(capacity < 0.9 * SATURATING, "{capacity} is not yet the capacity");
        let [kept, unshed] = [SHORT_QUEUE, QUEUED_TOKENS_DEFAULT]
            .map(|queue| goodput(seed, 2.0 * capacity, LOADED_WORKERS / 2, queue) / capacity);
        println!("capacity {capacity:.2}/s; kept {kept:.3}, and {unshed:.3} with a long queue");
        assert!(kept >= 0.7);
        assert!(unshed < kept, "the measure does not show what refusing is for");
    });
}
