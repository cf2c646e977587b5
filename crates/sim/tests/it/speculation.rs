//! What drafts may take of a step and of the pool, and where an accepted run ends.

use baton_core::{FinishReason, Request, StepPlan};
use baton_engine::{DraftPolicy, DrafterInfo, StepCost};
use baton_sim::{FakeDrafterConfig, Rig, Setup, expected};

use crate::{Names, both_depths, request, run, setup, submit};

fn drafter_config(drafter_config: FakeDrafterConfig, setup: Setup) -> Setup {
    Setup { drafter_config: Some(drafter_config), ..setup }
}

fn shown(plans: &[StepPlan]) -> Vec<String> {
    let mut names = Names::default();
    plans.iter().map(|plan| names.show(plan)).collect()
}

#[track_caller]
fn check(setup: Setup, requests: impl IntoIterator<Item = Request> + Clone, want: &[&str]) {
    for setup in both_depths(setup) {
        let mut rig = Rig::new(&setup);
        requests.clone().into_iter().for_each(|request| _ = submit(&mut rig, request));
        assert_eq!(shown(&rig.drain()), want, "overlap: {}", setup.overlap);
    }
}

#[test]
fn drafts_get_what_prefill_leaves_and_share_it_evenly() {
    let setup = drafter_config(FakeDrafterConfig::perfect(4), setup(4, 10, 64));
    let requests = [request('A', 2, 14), request('B', 2, 14), request('C', 26, 1)];
    let want = ["A2 B2 C6", "A B C8", "A B C8", "A+2 B+2 C4", "A+4 B+4", "A+2 B+2"];
    check(setup, requests, &want);
}

#[test]
fn no_draft_goes_past_max_tokens_or_the_context() {
    let mut setup = drafter_config(FakeDrafterConfig::perfect(4), setup(4, 64, 64));
    setup.scheduler.max_model_len = 64;
    check(setup.clone(), [request('A', 62, 2)], &["A62", "A"]);
    check(setup.clone(), [request('A', 4, 9)], &["A4", "A+4", "A+2"]);
    check(setup, [Request { max_tokens: None, ..request('A', 56, 0) }], &["A56", "A+4", "A+1"]);
}

#[test]
fn a_stop_token_cuts_an_accepted_run() {
    let plain = request('A', 4, 20);
    let third = expected(&plain, 64).token_ids()[3];
    let mut rig = Rig::new(&drafter_config(FakeDrafterConfig::perfect(5), setup(4, 64, 64)));
    let id = submit(&mut rig, Request { stop_tokens: vec![third], ..plain });
    assert_eq!(shown(&rig.drain()), ["A4", "A+5"]);
    assert_eq!((rig.got(id).tokens.len(), rig.got(id).finish), (4, Some(FinishReason::Stop)));
}

#[test]
fn drafts_take_no_page_that_another_sequence_needs_next() {
    // Each has one page of the four and will need a second; A's drafts could fill both that are left.
    let mut rig = Rig::new(&drafter_config(FakeDrafterConfig::perfect(31), setup(2, 64, 4)));
    submit(&mut rig, request('A', 12, 40));
    submit(&mut rig, request('B', 15, 5));
    assert_eq!(shown(&rig.drain())[..3], ["A12 B15", "A+3 B", "A+15 B+2"]);
    assert_eq!(rig.engine().stats().preemptions, 0);
}

#[test]
fn the_pages_of_rejected_drafts_go_back_with_their_step() {
    let failing = FakeDrafterConfig { right_percent: 0, ..FakeDrafterConfig::perfect(31) };
    let mut rig = Rig::new(&drafter_config(failing, setup(2, 64, 8)));
    submit(&mut rig, request('A', 10, 60));
    rig.step();
    assert_eq!(rig.step().unwrap().rows[0].tables[0].pages.len(), 2);
    assert_eq!(rig.engine().stats().pool.held, 1);
    rig.drain();
}

#[test]
fn speculation_switches_off_and_on_during_a_chunked_prefill() {
    let policy = DraftPolicy { running_max: Some(1), ..DraftPolicy::PINNED };
    for setup in both_depths(drafter_config(
        FakeDrafterConfig { policy, ..FakeDrafterConfig::perfect(3) },
        setup(4, 8, 64),
    )) {
        let mut rig = Rig::new(&setup);
        submit(&mut rig, request('A', 100, 9));
        let mut states = Vec::new();
        for step in 0..12 {
            if step == 2 {
                submit(&mut rig, request('b', 2, 4));
            }
            rig.step();
            let in_flight = rig.engine().scheduler().steps_in_flight();
            states.push((rig.engine().speculation().draft_length, in_flight));
        }
        states.dedup();
        assert_eq!(states, [(3, 0), (0, usize::from(setup.overlap)), (3, 0)]);
        rig.drain();
        assert_eq!(rig.engine().speculation().accepted_tokens, 6);
    }
}

#[test]
fn a_drafter_that_fails_is_tried_ever_more_rarely() {
    let cost = StepCost { free_tokens: 1, per_token: 0.2, no_overlap: 0.0 };
    let policy = DraftPolicy { adapt_to: Some(cost), ..DraftPolicy::PINNED };
    let failing = FakeDrafterConfig { policy, right_percent: 0, ..FakeDrafterConfig::perfect(4) };
    let mut rig = Rig::new(&drafter_config(failing, setup(2, 64, 256)));
    submit(&mut rig, request('A', 1, 2000));
    let plans = rig.drain();
    let tried: Vec<_> = (0..plans.len()).filter(|&at| plans[at].num_tokens() > 1).collect();
    let rests: Vec<_> = tried.windows(2).map(|x| x[1] - x[0]).filter(|&gap| gap > 1).collect();
    assert!(rests.len() == 3 && rests[0] >= 200 && rests.is_sorted(), "{rests:?}");
    let added = cost.per_token * rig.engine().speculation().draft_tokens as f32;
    assert!(added < 0.01 * plans.len() as f32, "{added} steps' time went on drafts");
}

#[test]
fn a_drafter_that_looks_ahead_has_the_last_cached_page_computed_again() {
    for (looks_ahead, cached) in [(false, 48), (true, 32)] {
        let info = DrafterInfo { looks_ahead, ..DrafterInfo::chain(2) };
        let mut rig = Rig::new(&drafter_config(
            FakeDrafterConfig { info, ..FakeDrafterConfig::perfect(2) },
            setup(2, 64, 16),
        ));
        assert_eq!([(); 2].map(|()| run(&mut rig, request('A', 50, 5))), [0, cached]);
    }
}

#[test]
fn accepted_drafts_enter_the_cache() {
    let mut rig = Rig::new(&drafter_config(FakeDrafterConfig::perfect(20), setup(2, 64, 16)));
    let first = request('A', 4, 50);
    let id = submit(&mut rig, first.clone());
    rig.drain();
    let tokens = [first.tokens, rig.got(id).token_ids()].concat();
    assert_eq!(run(&mut rig, Request { max_tokens: Some(3), ..Request::new(tokens) }), 48);
}
