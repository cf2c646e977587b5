//! Requests that have a prefix in common, and arrive before it is cached.

use baton_core::{CacheKey, CacheKind, Request, RequestId};
use baton_sim::{Rig, Setup};

use crate::{both_depths, prompt, request, setup, submit};

/// Submits all at once, and returns the prompt tokens that were computed.
fn computed(setup: &Setup, requests: impl IntoIterator<Item = Request>) -> u64 {
    let mut rig = Rig::new(setup);
    requests.into_iter().for_each(|request| _ = submit(&mut rig, request));
    rig.drain();
    rig.engine().stats().prefill_tokens
}

fn steps_to_first_token(rig: &mut Rig, id: RequestId) -> usize {
    let has_none = |_: &usize| {
        let waits = rig.got(id).tokens.is_empty();
        rig.step();
        waits
    };
    (0..1000).take_while(has_none).count()
}

#[test]
fn the_answers_to_a_prompt_compute_only_its_last_token_again() {
    let windowed = vec![CacheKind::Full, CacheKind::Window(48)];
    for groups in [vec![CacheKind::Full], windowed] {
        for budget in [64, 512, 8192] {
            for setup in both_depths(Setup { groups: groups.clone(), ..setup(32, budget, 2000) }) {
                let answers = ['A', 'B', 'C'].map(|name| vec![request(name, 257, 5); 9]);
                assert_eq!(computed(&setup, answers.concat()), 3 * (257 + 8), "{setup:?}");
            }
        }
    }
}

#[test]
fn the_answers_to_a_prompt_do_not_wait_for_prompts_that_arrived_among_them() {
    for setup in both_depths(setup(32, 64, 2000)) {
        let mut rig = Rig::new(&setup);
        let mut round = || ['A', 'B', 'C'].map(|name| submit(&mut rig, request(name, 257, 5)));
        let ([_, second_prompt, _], _, [last_answer, ..]) = (round(), round(), round());
        steps_to_first_token(&mut rig, last_answer);
        assert!(rig.got(second_prompt).tokens.is_empty(), "{setup:?}");
        rig.drain();
        assert_eq!(rig.engine().stats().prefill_tokens, 3 * (257 + 2));
    }
}

#[test]
fn separate_requests_compute_their_system_prompt_once() {
    for budget in [64, 8192] {
        for setup in both_depths(setup(32, budget, 2000)) {
            let users = ('a'..='t').map(|user| prompt(&[('S', 800), (user, 30)]));
            assert_eq!(computed(&setup, users), 800 + 20 * 30);
        }
    }
}

#[test]
fn a_request_does_not_wait_where_it_would_gain_nothing() {
    let (first, setup) = (prompt(&[('S', 100)]), setup(8, 512, 200));
    let seconds = [
        prompt(&[('S', 15), ('B', 85)]),
        Request { cache_key: CacheKey::new("another tenant", ""), ..first.clone() },
        Request { prompt_logprobs: true, ..first.clone() },
    ];
    for second in seconds {
        assert_eq!(computed(&setup, [first.clone(), second]), 200);
    }
}

#[test]
fn an_urgent_request_does_not_wait_for_a_less_urgent_one() {
    let mut rig = Rig::new(&setup(8, 64, 200));
    submit(&mut rig, prompt(&[('S', 1000)]));
    rig.step();
    let urgent = submit(&mut rig, Request { priority: -1, ..prompt(&[('S', 128), ('U', 1)]) });
    rig.drain();
    assert_eq!(rig.got(urgent).cached_tokens, 64);
}

#[test]
fn those_behind_a_waiting_request_go_ahead() {
    let mut rig = Rig::new(&setup(8, 64, 200));
    (0..2).for_each(|_| _ = submit(&mut rig, prompt(&[('S', 100)])));
    let other = submit(&mut rig, prompt(&[('O', 100)]));
    (0..2).for_each(|_| _ = rig.step());
    assert_eq!((rig.engine().stats().running, rig.engine().stats().paused), (1, 0));
    assert_eq!(steps_to_first_token(&mut rig, other), 2);
}

#[test]
fn a_waiting_request_takes_over_from_one_that_is_cancelled() {
    for setup in both_depths(setup(8, 64, 200)) {
        let mut rig = Rig::new(&setup);
        let leader = submit(&mut rig, prompt(&[('S', 1000), ('A', 500)]));
        rig.step();
        let followers = ['B', 'C'].map(|name| submit(&mut rig, prompt(&[('S', 1000), (name, 8)])));
        (0..4).for_each(|_| _ = rig.step());
        assert_eq!(rig.engine().stats().running, 1);
        rig.cancel(leader);
        rig.drain();
        assert_eq!(rig.got(followers[1]).cached_tokens, 992);
        assert!(rig.engine().stats().prefill_tokens <= 1008 + 64 + 16);
    }
}

#[test]
fn a_request_does_not_wait_for_one_that_gets_no_turn() {
    let mut rig = Rig::new(&setup(8, 64, 1000));
    // The first in line and a shorter prompt take every step from the one in between.
    submit(&mut rig, prompt(&[('A', 4000)]));
    submit(&mut rig, prompt(&[('S', 200), ('B', 3000)]));
    rig.step();
    submit(&mut rig, prompt(&[('C', 2000)]));
    let short = submit(&mut rig, prompt(&[('S', 200), ('D', 8)]));
    assert!(steps_to_first_token(&mut rig, short) <= 8);
}
