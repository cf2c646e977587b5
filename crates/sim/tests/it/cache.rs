//! The prefix cache.

use baton_core::{CacheKey, PoolUsage, Request};
use baton_sim::{Rig, Setup};

use crate::{both_depths, request, run, setup, submit};

#[test]
fn full_pages_are_reused_but_the_last_token_is_always_fed() {
    for (len, want) in [(15, 0), (16, 0), (17, 16), (32, 16), (33, 32), (100, 96)] {
        let mut rig = Rig::new(&Setup::new(64));
        assert_eq!(run(&mut rig, request('A', len, 1)), 0);
        assert_eq!(run(&mut rig, request('A', len, 1)), want, "{len} tokens");
        assert_eq!(rig.engine().stats().prefill_tokens, 2 * len as u64 - u64::from(want));
    }
}

#[test]
fn a_page_is_reused_only_after_the_same_pages() {
    let prompt = |pages: &str| Request {
        max_tokens: Some(1),
        ..Request::new(pages.chars().flat_map(|name| [name.into(); 16]).collect())
    };
    let mut rig = Rig::new(&Setup::new(64));
    let got = ["ABC", "ABD", "ACB", "BBC"].map(|pages| run(&mut rig, prompt(pages)));
    assert_eq!(got, [0, 32, 16, 0]);
}

#[test]
fn generated_pages_are_cached_but_the_newest_token_is_pending() {
    for setup in both_depths(Setup::new(64)) {
        for (generated, want) in [(27, 16), (28, 32)] {
            let mut rig = Rig::new(&setup);
            let first = request('A', 5, generated);
            let id = submit(&mut rig, first.clone());
            rig.drain();
            let history = [first.tokens, rig.got(id).token_ids(), vec![1, 2]].concat();
            let next_turn = Request { max_tokens: Some(1), ..Request::new(history) };
            assert_eq!(run(&mut rig, next_turn), want);
        }
    }
}

#[test]
fn tenants_and_salts_share_nothing() {
    let mut rig = Rig::new(&Setup::new(64));
    let keys = [("a", ""), ("b", ""), ("a", "b"), ("ab", ""), ("", "ab"), ("a", "b")];
    let got = keys.map(|(tenant, salt)| {
        run(&mut rig, Request { cache_key: CacheKey::new(tenant, salt), ..request('A', 40, 1) })
    });
    assert_eq!(got, [0, 0, 0, 0, 0, 32]);
}

#[test]
fn with_caching_off_nothing_is_kept() {
    let mut setup = Setup::new(8);
    setup.scheduler.prefix_caching = false;
    let mut rig = Rig::new(&setup);
    assert_eq!([0, 1].map(|_| run(&mut rig, request('A', 40, 30))), [0, 0]);
    assert_eq!(rig.engine().stats().pool, PoolUsage { free: 8, held: 0, evictable: 0 });
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut rig = Rig::new(&Setup::new(5));
    // A and B leave two cached pages each. C needs the free page and one more.
    let prompts = [('A', 33), ('B', 33), ('A', 33), ('C', 17), ('A', 33), ('B', 33)];
    let got = prompts.map(|(name, len)| run(&mut rig, request(name, len, 1)));
    assert_eq!(got, [0, 0, 32, 0, 32, 16]);
}

#[test]
fn pages_of_an_aborted_request_are_reused_only_once_written() {
    // (tokens a step, overlap, cached tokens of the same prompt sent right after the abort)
    for (budget, overlap, want) in [(64, true, 0), (8, false, 0), (40, false, 32)] {
        let mut rig = Rig::new(&Setup { overlap, ..setup(8, budget, 64) });
        let aborted = submit(&mut rig, request('A', 64, 9));
        rig.step();
        assert_eq!(rig.engine().stats().pool.held, 4);
        rig.cancel(aborted);
        assert_eq!(run(&mut rig, request('A', 64, 9)), want);
    }
}

#[test]
fn a_prompt_that_is_scored_reads_nothing_from_the_cache() {
    let mut rig = Rig::new(&Setup::new(64));
    run(&mut rig, request('A', 50, 1));
    for max_tokens in [0, 3] {
        let id =
            submit(&mut rig, Request { prompt_logprobs: true, ..request('A', 50, max_tokens) });
        rig.drain();
        let got = rig.got(id);
        assert_eq!((got.cached_tokens, got.prompt_logprobs.len()), (0, 49));
        assert_eq!(got.tokens.len(), max_tokens as usize);
    }
}
