//! What a step carries, and how requests end.

use baton_core::{FinishReason, Request, SamplingParams, SlotSetups};
use baton_engine::StepCounts;
use baton_sim::{Rig, Setup, expected};

use crate::{Names, both_depths, request, setup, submit};

/// A request that samples a stop token as its third.
fn stops_early() -> Request {
    let request = request('A', 14, 50);
    Request { stop_tokens: vec![expected(&request, 1024).tokens[2].id], ..request }
}

#[test]
fn no_step_runs_past_a_known_length_limit() {
    for setup in both_depths(Setup::new(64)) {
        for max_tokens in [1, 2, 20] {
            let mut rig = Rig::new(&setup);
            submit(&mut rig, request('A', 14, max_tokens));
            assert_eq!(rig.drain().len(), max_tokens as usize);
        }
    }
}

#[test]
fn the_row_launched_past_a_stop_token_is_discarded_and_pins_its_pages() {
    let mut rig = Rig::new(&Setup { overlap: true, ..Setup::new(64) });
    let id = submit(&mut rig, stops_early());
    while rig.got(id).finish.is_none() {
        rig.step();
    }
    assert_eq!((rig.engine().steps().total(), rig.engine().stats().pool.held), (4, 2));
    assert_eq!(rig.drain(), []);
    assert_eq!((rig.got(id).tokens.len(), rig.got(id).finish), (3, Some(FinishReason::Stop)));
}

#[test]
fn min_tokens_holds_off_a_stop_token() {
    for (min_tokens, stops_at_three) in [(2, true), (3, false)] {
        let mut engine = Setup::new(64).engine().unwrap();
        let got = engine.complete(vec![Request { min_tokens, ..stops_early() }]).unwrap();
        assert_eq!(got[0].tokens.len() == 3, stops_at_three);
    }
}

#[test]
fn a_request_resumes_from_any_point_even_its_end() {
    let sampling = SamplingParams { seed: 3, presence_penalty: 1.0, ..Default::default() };
    for whole in [stops_early(), Request { sampling, ..request('A', 14, 20) }] {
        let want = expected(&whole, 1024);
        for done in 0..=want.tokens.len() {
            let tokens = [&whole.tokens, &want.token_ids()[..done]].concat();
            let mut engine = Setup::new(64).engine().unwrap();
            let got = engine.complete(vec![Request { tokens, ..whole.clone() }]).unwrap();
            assert_eq!((&got[0].tokens[..], got[0].finish), (&want.tokens[done..], want.finish));
        }
    }
}

#[test]
fn a_cancelled_request_gets_no_further_row_wherever_it_is() {
    for setup in both_depths(setup(2, 1000, 512)) {
        // Queued, in prefill, about to decode, in decode.
        for steps in [0, 2, 5, 8] {
            let mut rig = Rig::new(&setup);
            let mut names = Names::default();
            let bystander = submit(&mut rig, request('X', 4, 20));
            let id = submit(&mut rig, request('L', 4000, 100));
            (0..steps).flat_map(|_| rig.step()).for_each(|plan| drop(names.show(&plan)));
            rig.cancel(id);
            rig.cancel(id);
            assert!(rig.drain().iter().all(|plan| !names.show(plan).contains('L')));
            assert_eq!(rig.got(id).finish, Some(FinishReason::Cancelled));
            assert_eq!(rig.got(bystander).finish, Some(FinishReason::Length));
        }
    }
}

#[test]
fn settings_arrive_fused_in_the_step_that_ends_prefill() {
    let with = |name, len, sampling| Request { sampling, ..request(name, len, 5) };
    let mut rig = Rig::new(&setup(8, 32, 64));
    submit(&mut rig, with('A', 4, SamplingParams { temperature: 1e-40, ..Default::default() }));
    submit(&mut rig, with('B', 4, SamplingParams { top_k: 7, seed: 9, ..Default::default() }));
    submit(&mut rig, with('C', 70, SamplingParams { top_p: 0.5, ..Default::default() }));
    let plans = rig.drain();

    let first = &plans[0].setups;
    assert_eq!(first.slots, [plans[0].rows[0].slot, plans[0].rows[1].slot]);
    assert_eq!((&first.temperature[..], &first.top_p[..]), (&[0.0, 1.0][..], &[1.0, 1.0][..]));
    assert_eq!((&first.top_k[..], &first.seed[..]), (&[0, 7][..], &[0, 9][..]));
    assert_eq!(plans[2].setups.slots, [plans[2].rows[2].slot]);
    assert_eq!(plans[2].setups.top_p, [0.5]);
    assert_eq!(plans.iter().filter(|plan| plan.setups != SlotSetups::default()).count(), 2);
}

#[test]
fn each_step_runs_in_the_mode_that_fits_it() {
    let mut engine = setup(8, 600, 64).engine().unwrap();
    engine.complete(vec![request('A', 700, 4)]).unwrap();
    assert_eq!(engine.steps(), StepCounts { eager: 1, mixed: 1, uniform: 3 });
}
