//! How adapters share the executor's slots.

use baton_core::{FinishReason, Request};
use baton_sim::{Rig, Setup, fake_adapter};

use crate::{Names, both_depths, request, run, setup, submit};

fn with(adapter: u8, request: Request) -> Request {
    Request { adapter: Some(fake_adapter(adapter)), ..request }
}

fn slots(adapter_slots: u32) -> Setup {
    Setup { adapter_slots, ..setup(8, 64, 200) }
}

#[test]
fn one_that_finds_no_slot_waits_and_lets_others_pass() {
    let mut rig = Rig::new(&slots(2));
    submit(&mut rig, with(1, request('A', 4, 2)));
    submit(&mut rig, with(2, request('B', 4, 3)));
    submit(&mut rig, with(3, request('C', 4, 1)));
    submit(&mut rig, with(1, request('D', 4, 1)));
    submit(&mut rig, request('E', 4, 1));
    let mut names = Names::default();
    let plans = Vec::from_iter(rig.drain().iter().map(|plan| names.show(plan)));
    assert_eq!(plans, ["A4 B4 D4 E4", "A B", "B C4"]);
    assert_eq!(rig.engine().stats().adapter_swaps, 3);
}

#[test]
fn a_steady_stream_for_the_loaded_adapters_starves_no_other() {
    for setup in [1, 2].into_iter().flat_map(|count| both_depths(slots(count))) {
        let mut rig = Rig::new(&setup);
        let mut rare = Vec::new();
        for step in 0..60 {
            submit(&mut rig, with(1 + step % setup.adapter_slots as u8, request('A', 4, 5)));
            if step == 10 {
                rare.extend(
                    (5..8).map(|adapter| submit(&mut rig, with(adapter, request('B', 40, 3)))),
                );
            }
            rig.step();
        }
        assert!(rare.iter().all(|&id| rig.got(id).finish == Some(FinishReason::Length)));
        rig.drain();
    }
}

#[test]
fn a_cancelled_request_gives_up_its_claim() {
    let mut rig = Rig::new(&slots(1));
    submit(&mut rig, with(1, request('A', 4, 100)));
    let claimant = submit(&mut rig, with(2, request('B', 4, 1)));
    (0..3).for_each(|_| drop(rig.step()));
    let late = submit(&mut rig, with(1, request('C', 4, 1)));
    (0..3).for_each(|_| drop(rig.step()));
    assert_eq!(rig.got(late).finish, None);
    rig.cancel(claimant);
    (0..3).for_each(|_| drop(rig.step()));
    assert_eq!(rig.got(late).finish, Some(FinishReason::Length));
}

#[test]
fn pages_are_shared_only_under_the_same_adapter() {
    let mut rig = Rig::new(&slots(1));
    let prompt = || request('A', 40, 1);
    let mut round = || [prompt(), with(1, prompt()), with(2, prompt())].map(|it| run(&mut rig, it));
    assert_eq!([round(), round()], [[0; 3], [32; 3]]);
}

#[test]
fn an_engine_without_slots_refuses_an_adapter() {
    let refusal = Rig::new(&slots(0)).submit(with(1, request('A', 4, 1))).unwrap_err();
    assert!(refusal.to_string().contains("--enable-lora"), "{refusal}");
}
