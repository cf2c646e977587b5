//! Cache groups with windows: what a sequence holds, what stays cached, and how many sequences fit.

use std::ops::Range;

use baton_core::CacheKind::{self, Full, Window};
use baton_core::{
    CacheGroups, CacheLayer, CacheLayout, ConfigError, DecodeFirstScheduler, PAGE_TOKENS, Request,
    RequestId, Row, RowOutput, SampledToken, SchedulerConfig, StepOutput,
};
use baton_engine::DrafterInfo;
use baton_sim::{FakeDrafterConfig, Rig, Setup};

use crate::{both_depths, prompt, request, run, setup, submit};

/// A window is 4 blocks, and a prompt reserves 5 more.
const WINDOW: CacheKind = Window(64);
const MIXED: [CacheKind; 3] = [Full, WINDOW, WINDOW];

fn grouped(groups: &[CacheKind], kv_pages: u32) -> Setup {
    Setup { groups: groups.to_vec(), ..setup(4, 256, kv_pages) }
}

#[test]
fn pages_that_leave_the_window_are_given_up_in_prefill_and_in_decoding() {
    let mut rig = Rig::new(&grouped(&MIXED, 1000));
    submit(&mut rig, request('A', 1024, 600));
    let mut held_after = |steps: Range<u32>| {
        steps.for_each(|_| _ = rig.step());
        rig.engine().stats().pool.held
    };
    // The full group has the whole prompt from the start.
    assert_eq!([held_after(0..1), held_after(1..4)], [64 + 2 * 4; 2]);
    assert_eq!(held_after(4..4 + 513), 97 + 2 * 5);
    assert_eq!(rig.engine().stats().pool.evictable, 2 * 92);
}

#[test]
fn the_context_is_capped_by_what_a_sequence_holds_at_once() {
    let drafter = DrafterInfo { borrows_pages: true, ..DrafterInfo::chain(2) };
    let drafter = Some(FakeDrafterConfig { info: drafter, ..FakeDrafterConfig::perfect(2) });
    // (groups, pages, drafter, context)
    let cases = [
        (&MIXED[..], 3 * 5, None, 5 * 16),
        (&MIXED, 50 + 2 * 9, None, 50 * 16),
        (&MIXED, 50 + 2 * 9, drafter, 50 * 16),
        (&[WINDOW], 8, None, 8 * 16),
        (&[WINDOW], 9, None, 8192),
        (&[WINDOW], 20, drafter, 20 * 16),
    ];
    for (groups, pages, drafter_config, context) in cases {
        for setup in both_depths(Setup { drafter_config, ..grouped(groups, pages) }) {
            let mut rig = Rig::new(&setup);
            assert_eq!(rig.engine().limits().max_model_len, context);
            let len = context.min(800);
            let ids = [('A', len - 1), ('B', 3), ('C', len / 2)].map(|(name, prompt)| {
                submit(&mut rig, request(name, prompt as usize, len - prompt))
            });
            rig.drain();
            assert_eq!(rig.got(ids[1]).tokens.len() as u32, len - 3);
        }
    }
}

#[test]
fn reserved_kv_counts_a_window_once_for_each_slot() {
    let mut setup = grouped(&MIXED, 4 * (50 + 2 * 9));
    setup.scheduler = SchedulerConfig { max_model_len: 801, reserve_kv: true, ..setup.scheduler };
    assert!(matches!(setup.engine(), Err(ConfigError::Overcommitted { share: 800, .. })));
    setup.scheduler.max_model_len = 800;
    for setup in both_depths(setup) {
        let mut rig = Rig::new(&setup);
        for name in 'A'..='D' {
            submit(&mut rig, request(name, 700, 100));
        }
        assert!(rig.drain().iter().any(|plan| plan.rows.len() == 4));
    }
}

#[test]
fn while_the_pool_has_room_a_request_resumes_anywhere() {
    for groups in [&MIXED[..], &[WINDOW]] {
        let mut rig = Rig::new(&grouped(groups, 1000));
        run(&mut rig, prompt(&[('A', 1000)]));
        let hits = [1000, 500, 20].map(|len| run(&mut rig, prompt(&[('A', len), ('B', 9)])));
        assert_eq!(hits, [992, 496, 16]);
    }
}

/// The first turn takes 70 pages of the full group and 2 × 13 worth keeping. The long prompt would
/// take 300 if its windows were kept.
#[test]
fn a_long_prompt_evicts_neither_the_end_of_a_prompt_nor_that_of_an_answer() {
    for repeats_answer in [true, false] {
        let mut rig = Rig::new(&grouped(&MIXED, 256));
        let first = request('A', 800, 321);
        let id = submit(&mut rig, first.clone());
        rig.drain();
        run(&mut rig, prompt(&[('L', 1600)]));

        let (history, want) = match repeats_answer {
            true => ([first.tokens, rig.got(id).token_ids()].concat(), 1120),
            false => (first.tokens[..790].to_vec(), 784),
        };
        let next_turn = Request::new([history, vec![1; 30]].concat());
        assert_eq!(run(&mut rig, Request { max_tokens: Some(1), ..next_turn }), want);
    }
}

#[test]
fn a_shared_opening_is_kept_once_a_second_request_has_left_it() {
    let mut rig = Rig::new(&grouped(&MIXED, 120));
    let hits = ['A', 'B', 'C', 'D'].map(|name| run(&mut rig, prompt(&[('S', 320), (name, 700)])));
    assert_eq!(hits, [0, 0, 320, 320]);
}

/// How many of 40 requests with 32,000 tokens each decode in one step, at most.
fn concurrency(groups: &[CacheKind], kv_pages: u32) -> usize {
    const CONTEXT: u32 = 32_000;
    const OUTPUT: u32 = 300;
    let config = SchedulerConfig::new(256, 8448, CONTEXT);
    let config = SchedulerConfig { prefix_caching: false, ..config };
    let groups = CacheGroups::new(groups);
    let mut scheduler = DecodeFirstScheduler::new(config, kv_pages, groups, String::new()).unwrap();
    if scheduler.config().max_model_len < CONTEXT {
        return 0;
    }
    for id in 0..40 {
        scheduler.submit(RequestId(id), request('A', (CONTEXT - OUTPUT) as usize, OUTPUT));
    }
    let mut most = 0;
    while let Some(plan) = scheduler.schedule() {
        let output = |row: &Row| {
            let token = row.sample.then_some(SampledToken { id: 0, logprobs: None });
            RowOutput { tokens: Vec::from_iter(token), ..RowOutput::default() }
        };
        most = most.max(plan.rows.iter().filter(|row| row.sample).count());
        scheduler.commit(StepOutput { rows: plan.rows.iter().map(output).collect() });
    }
    let stats = scheduler.stats();
    assert_eq!((stats.running, stats.waiting.requests, stats.preemptions), (0, 0, 0));
    most
}

#[test]
fn gemma_4_31b_runs_six_times_as_many_long_requests_as_with_no_window_freed() {
    let layer = |kind, kv_heads: usize, head_dim: usize| {
        let bf16_keys_and_values = 2 * 2;
        CacheLayer { kind, page_bytes: PAGE_TOKENS * kv_heads * head_dim * bf16_keys_and_values }
    };
    let layers = [vec![layer(Window(1024), 16, 256); 50], vec![layer(Full, 4, 512); 10]];
    let layout = CacheLayout::new(&layers.concat());
    let unfreed = vec![Full; layout.groups.len()];
    let got = [12, 60].map(|gigabytes: usize| {
        let pages = (gigabytes * 1_000_000_000 / layout.page_bytes()) as u32;
        (concurrency(&layout.groups, pages), concurrency(&unfreed, pages))
    });
    assert_eq!(got, [(3, 0), (17, 2)]);
}
