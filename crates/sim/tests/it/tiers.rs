//! Blocks that leave the pool, and come back from a tier.

use baton_core::{CacheKey, CacheKind, Request, TierStats};
use baton_sim::{FakeTiers, Rig, Setup};

use crate::{both_depths, prompt, request, run, setup, submit};

/// The pool holds one prompt of 400 tokens and little else.
fn with_tiers(tiers: FakeTiers) -> Setup {
    Setup { tiers: Some(tiers), ..setup(4, 64, 32) }
}

fn stats(rig: &Rig) -> [TierStats; 2] {
    rig.engine().stats().tiers.map(Option::unwrap_or_default)
}

/// Asks with each letter in turn, and returns the cached tokens of each.
fn ask(rig: &mut Rig, names: &str) -> Vec<u32> {
    names.chars().map(|name| run(rig, request(name, 401, 1))).collect()
}

#[test]
fn a_conversation_that_left_the_pool_is_not_computed_again_whatever_its_cache_groups() {
    let (full, window) = (CacheKind::Full, CacheKind::Window(48));
    let layouts = [(vec![full], 0), (vec![full, window], 0), (vec![window], 0), (vec![full], 3)];
    for (groups, state_pages) in layouts {
        let tiered = with_tiers(FakeTiers::host(1000));
        for setup in both_depths(Setup { groups, state_pages, kv_pages: 50, ..tiered }) {
            let (mut rig, first) = (Rig::new(&setup), request('A', 400, 70));
            let id = submit(&mut rig, first.clone());
            rig.drain();
            ask(&mut rig, "BCD");
            let next_turn = [first.tokens, rig.got(id).token_ids(), vec![1; 9]].concat();
            let cached = run(&mut rig, Request { max_tokens: Some(9), ..Request::new(next_turn) });
            assert_eq!(cached, 464, "{setup:?}");
            assert!(stats(&rig)[0].loaded > 0);
        }
    }
}

#[test]
fn a_tier_evicts_what_was_used_longest_ago() {
    let mut rig = Rig::new(&with_tiers(FakeTiers::host(75)));
    assert_eq!(ask(&mut rig, "ABCADAB"), [0, 0, 0, 400, 0, 400, 0]);
}

#[test]
fn a_host_tier_that_is_smaller_than_the_pool_adds_to_it() {
    // The pool holds ten prompts, and half of the tier two.
    let mut rig = Rig::new(&Setup { kv_pages: 256, ..with_tiers(FakeTiers::host(110)) });
    ask(&mut rig, "ABCDEFG");
    assert_eq!(stats(&rig)[0].saved, 0);
    ask(&mut rig, "HIJKL");
    assert_eq!(ask(&mut rig, "ABCDEFGHIJKL"), [400; 12]);
}

#[test]
fn what_the_host_has_evicted_comes_from_the_disk_and_is_on_the_host_again() {
    let mut rig = Rig::new(&with_tiers(FakeTiers { capacities: [50, 500], ..FakeTiers::host(50) }));
    assert_eq!(ask(&mut rig, "ABCDA").last(), Some(&400));
    assert_eq!(stats(&rig).map(|tier| tier.loaded), [0, 25]);
    assert_eq!(ask(&mut rig, "EA"), [0, 400]);
    assert_eq!(stats(&rig).map(|tier| tier.loaded > 0), [true, true]);
    assert_eq!(stats(&rig)[1].loaded, 25);
}

#[test]
fn a_full_disk_keeps_the_latest_prompts_whole() {
    let mut rig = Rig::new(&with_tiers(FakeTiers { space_pages: 60, ..FakeTiers::host(1000) }));
    assert_eq!(ask(&mut rig, "ABCDEDE"), [0, 0, 0, 0, 0, 400, 400]);
    assert!(stats(&rig)[0].failed > 0);
}

#[test]
fn saves_keep_up_with_prompts_that_evict_each_other_without_a_pause() {
    for setup in both_depths(with_tiers(FakeTiers::host(1000))) {
        let mut rig = Rig::new(&setup);
        "ABCD".chars().for_each(|name| _ = submit(&mut rig, request(name, 401, 1)));
        rig.drain();
        assert_eq!(ask(&mut rig, "ABCD"), [400; 4]);
    }
}

#[test]
fn tenants_share_nothing_in_a_tier() {
    let mut rig = Rig::new(&with_tiers(FakeTiers::host(1000)));
    ask(&mut rig, "ABC");
    let stranger = Request { cache_key: CacheKey::new("stranger", ""), ..request('A', 401, 1) };
    assert_eq!(run(&mut rig, stranger), 0);
}

#[test]
fn several_answers_load_their_prompt_once() {
    let mut rig =
        Rig::new(&with_tiers(FakeTiers { progress_percent: 30, ..FakeTiers::host(1000) }));
    ask(&mut rig, "ABC");
    let ids = [(); 4].map(|()| submit(&mut rig, request('A', 401, 5)));
    rig.drain();
    assert_eq!((ids.map(|id| rig.got(id).cached_tokens), stats(&rig)[0].loaded), ([400; 4], 25));
}

#[test]
fn a_request_that_waits_for_a_load_holds_up_no_other() {
    let mut rig = Rig::new(&with_tiers(FakeTiers { progress_percent: 5, ..FakeTiers::host(1000) }));
    ask(&mut rig, "ABC");
    let loading = submit(&mut rig, request('A', 401, 1));
    let other = submit(&mut rig, prompt(&[('D', 30)]));
    rig.step();
    assert_eq!([loading, other].map(|id| rig.got(id).tokens.len()), [0, 1]);
}

/// The load takes hundreds of turns.
fn with_slow_tier(kv_pages: u32, seed: u64) -> Rig {
    let tiers = FakeTiers { progress_percent: 1, seed, ..FakeTiers::host(1000) };
    let mut rig = Rig::new(&Setup { kv_pages, ..with_tiers(tiers) });
    ask(&mut rig, "ABC");
    rig
}

#[test]
fn a_stream_that_runs_out_of_pages_does_not_wait_for_the_end_of_a_load() {
    let mut rig = with_slow_tier(28, 0);
    let stream = submit(&mut rig, request('D', 15, 40));
    rig.step();
    submit(&mut rig, request('A', 401, 1));
    (0..39).for_each(|_| _ = rig.step());
    assert_eq!((rig.got(stream).tokens.len(), rig.engine().stats().preemptions), (40, 1));
    rig.drain();
}

#[test]
fn a_request_waits_only_for_the_part_of_a_load_that_it_shares() {
    // Blocks arrive in any order here, so the shared one may be the last.
    let ends_before_the_load = |&seed: &u64| {
        let mut rig = with_slow_tier(32, seed);
        submit(&mut rig, request('A', 401, 1));
        let short = submit(&mut rig, prompt(&[('A', 16), ('D', 8)]));
        while rig.got(short).finish.is_none() {
            rig.step();
        }
        assert_eq!(rig.got(short).cached_tokens, 16);
        stats(&rig)[0].loaded < 25
    };
    assert!((0..8).filter(ends_before_the_load).count() >= 5);
}

#[test]
fn a_request_that_is_cancelled_in_mid_load_frees_its_slot_and_leaves_the_blocks_cached() {
    let mut rig = Rig::new(&with_tiers(FakeTiers { progress_percent: 5, ..FakeTiers::host(1000) }));
    ask(&mut rig, "ABC");
    let id = submit(&mut rig, request('A', 401, 1));
    rig.step();
    rig.cancel(id);
    rig.step();
    assert_eq!(rig.engine().stats().running, 0);
    rig.drain();
    assert_eq!((ask(&mut rig, "A"), stats(&rig)[0].loaded), (vec![400], 25));
}
