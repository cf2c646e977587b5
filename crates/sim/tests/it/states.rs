//! Recurrent states: where snapshots are taken, what they may evict, and how many sequences fit.

use baton_core::{ConfigError, Request, RequestId, SchedulerConfig, TokenId};
use baton_engine::DrafterInfo;
use baton_sim::{FakeDrafterConfig, Rig, Setup};

use crate::{Names, both_depths, prompt, request, run, setup, submit};

/// As in Qwen3.5-27B. A snapshot is then worth keeping if it saves 160 tokens.
const WIDTH: u32 = 150;

fn hybrid(kv_pages: u32) -> Setup {
    Setup { state_pages: WIDTH as usize, ..setup(4, 2048, kv_pages) }
}

fn steps(rig: &mut Rig) -> Vec<String> {
    let mut names = Names::default();
    rig.drain().iter().map(|plan| names.show(plan)).collect()
}

/// A request that goes on from `history` with 30 new tokens.
fn next_turn(history: &[TokenId]) -> Request {
    Request { max_tokens: Some(20), ..Request::new([history, &[1; 30]].concat()) }
}

#[test]
fn the_next_turn_resumes_at_the_end_of_the_answer() {
    for drafter_config in [None, Some(FakeDrafterConfig::perfect(3))] {
        for setup in both_depths(Setup { drafter_config, ..hybrid(1000) }) {
            let (mut rig, first) = (Rig::new(&setup), request('A', 800, 330));
            let id = submit(&mut rig, first.clone());
            rig.drain();
            let history = [first.tokens, rig.got(id).token_ids()].concat();
            assert_eq!(run(&mut rig, next_turn(&history)), 1120);
        }
    }
}

#[test]
fn a_next_turn_that_drops_the_last_tokens_of_the_prompt_resumes_before_them() {
    for (len, cached) in [(799, 784), (800, 784), (807, 784), (808, 800)] {
        for setup in both_depths(hybrid(1000)) {
            let (mut rig, first) = (Rig::new(&setup), request('A', len, 40));
            submit(&mut rig, first.clone());
            assert_eq!(steps(&mut rig)[0], format!("A{len}"), "the snapshot costs no step");
            assert_eq!(run(&mut rig, next_turn(&first.tokens[..len - 8])), cached);
        }
    }
}

#[test]
fn a_system_prompt_has_a_snapshot_once_a_second_request_has_left_it() {
    for (looks_ahead, cached) in [(false, 320), (true, 304)] {
        let info = DrafterInfo { looks_ahead, ..DrafterInfo::chain(2) };
        let drafter_config = Some(FakeDrafterConfig { info, ..FakeDrafterConfig::perfect(2) });
        let mut rig = Rig::new(&Setup { drafter_config, ..hybrid(1000) });
        let mut ask = |name| run(&mut rig, prompt(&[('S', 330), (name, 40)]));
        assert_eq!(['A', 'B', 'C', 'D'].map(&mut ask), [0, 0, cached, cached]);
    }
}

#[test]
fn several_answers_to_one_prompt_wait_for_its_snapshot() {
    for setup in both_depths(hybrid(2000)) {
        let mut rig = Rig::new(&setup);
        let ids = [(); 4].map(|()| submit(&mut rig, request('A', 500, 40)));
        rig.drain();
        assert_eq!(ids.map(|id| rig.got(id).cached_tokens), [0, 480, 480, 480]);
    }
}

#[test]
fn users_who_arrive_together_compute_their_system_prompt_twice() {
    for setup in both_depths(hybrid(2000)) {
        let mut rig = Rig::new(&setup);
        let ids = ['A', 'B', 'C', 'D'].map(|x| submit(&mut rig, prompt(&[('S', 330), (x, 40)])));
        rig.drain();
        assert_eq!(ids.map(|id| rig.got(id).cached_tokens), [0, 0, 320, 320]);
    }
}

#[test]
fn a_paused_request_goes_on_from_its_latest_state() {
    let mut rig = Rig::new(&hybrid(1000));
    let id = submit(&mut rig, request('A', 100, 400));
    (0..300).for_each(|_| _ = rig.step());
    rig.set_paused([id].into());
    rig.step();
    assert_eq!(rig.engine().stats().pool.held, 0);
    rig.set_paused([].into());
    rig.drain();
    assert_eq!(rig.engine().stats().prefill_tokens, 100 + 400 - 384);
}

#[test]
fn a_request_that_a_stop_string_cancels_leaves_its_state_too() {
    let (mut rig, first) = (Rig::new(&hybrid(1000)), request('A', 100, 400));
    let id = submit(&mut rig, first.clone());
    (0..300).for_each(|_| _ = rig.step());
    rig.cancel(id);
    rig.drain();
    let history = [first.tokens, rig.got(id).token_ids()].concat();
    assert_eq!(run(&mut rig, next_turn(&history)), 384);
}

#[test]
fn snapshots_take_nothing_from_running_requests() {
    // Four states, and 45 pages of KV for each.
    for setup in both_depths(hybrid(4 * (WIDTH + 45))) {
        let mut rig = Rig::new(&setup);
        ('A'..='L').for_each(|name| _ = submit(&mut rig, request(name, 400, 320)));
        let most = rig.drain().iter().map(|plan| plan.rows.len()).max();
        let stats = rig.engine().stats();
        assert_eq!((most, stats.preemptions, stats.prefill_tokens), (Some(4), 0, 12 * 400));
    }
}

#[test]
fn snapshots_that_save_little_do_not_evict_one_that_saves_much() {
    let mut rig = Rig::new(&hybrid(4 * WIDTH));
    run(&mut rig, prompt(&[('L', 1000)]));
    ('a'..='j').for_each(|name| _ = run(&mut rig, request(name, 60, 60)));
    assert_eq!(run(&mut rig, prompt(&[('L', 1000), ('M', 30)])), 992);
}

#[test]
fn the_context_is_what_two_states_leave_of_the_pool() {
    let too_small = hybrid(2 * WIDTH).engine().err();
    assert_eq!(too_small, Some(ConfigError::NoRoomForState { pool_tokens: 4800, needed: 4816 }));
    for setup in both_depths(hybrid(2 * WIDTH + 50)) {
        let mut rig = Rig::new(&setup);
        assert_eq!(rig.engine().limits().max_model_len, 800);
        let cached =
            [(400, 400), (790, 10)].map(|(len, max)| run(&mut rig, request('A', len, max)));
        assert_eq!((cached, rig.engine().stats().preemptions), ([0, 384], 0));
    }
}

#[test]
fn with_prefix_caching_off_a_request_holds_one_state_and_leaves_none() {
    let mut setup = hybrid(1000);
    setup.scheduler = SchedulerConfig { prefix_caching: false, ..setup.scheduler };
    let mut rig = Rig::new(&setup);
    submit(&mut rig, request('A', 800, 40));
    rig.step();
    assert_eq!(rig.engine().stats().pool.held, WIDTH + 50);
    rig.drain();
    assert_eq!((rig.got(RequestId(0)).tokens.len(), rig.engine().stats().pool.free), (40, 1000));
}
