//! How tenants share slots, pages, the prefill budget and the queue. The rig checks every token.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_core::{
    AdmissionController, Backlog, Request, RequestId, SchedulerConfig, StepPlan, TenantId,
};
use baton_sim::Rig;

use crate::{Names, both_depths, request, setup, submit};

/// A request of the tenant called `name`.
fn own(name: char, len: usize, max_tokens: u32) -> Request {
    Request { tenant: TenantId(name.into()), ..request(name, len, max_tokens) }
}

fn steps_until_done(rig: &mut Rig, id: RequestId) -> usize {
    let steps = (1..100).find(|_| {
        rig.step();
        rig.got(id).finish.is_some()
    });
    steps.expect("the request starves")
}

/// How many rows each tenant has in the last of `steps` more steps.
fn rows_after(rig: &mut Rig, names: &mut Names, steps: usize) -> Vec<(char, usize)> {
    let plans: Vec<StepPlan> = (0..steps).filter_map(|_| rig.step()).collect();
    let last = plans.iter().fold(String::new(), |_, plan| names.show(plan));
    let mut rows = BTreeMap::new();
    last.chars()
        .filter(char::is_ascii_uppercase)
        .for_each(|name| *rows.entry(name).or_insert(0) += 1);
    rows.into_iter().collect()
}

#[test]
fn a_single_token_does_not_wait_for_a_tenant_that_holds_every_slot_at_any_priority() {
    for setup in both_depths(setup(8, 64, 256)) {
        let mut rig = Rig::new(&setup);
        for _ in 0..128 {
            submit(&mut rig, Request { priority: i32::MIN, ..own('A', 4, 40) });
        }
        assert_eq!(rows_after(&mut rig, &mut Names::default(), 3), [('A', 8)]);
        let single = submit(&mut rig, Request { priority: i32::MAX, ..own('B', 4, 1) });
        assert!(steps_until_done(&mut rig, single) <= 3);
        assert_eq!(rig.engine().stats().yields, 1);
        rig.drain();
    }
}

#[test]
fn slots_are_split_equally_and_what_one_tenant_leaves_goes_to_the_others() {
    for setup in both_depths(setup(7, 64, 512)) {
        let (mut rig, mut names) = (Rig::new(&setup), Names::default());
        let mut join = |name, requests| {
            for _ in 0..requests {
                submit(&mut rig, own(name, 4, 80));
            }
            rows_after(&mut rig, &mut names, 12)
        };
        assert_eq!(join('A', 20), [('A', 7)]);
        assert_eq!(join('B', 1), [('A', 6), ('B', 1)]);
        assert_eq!(join('C', 20), [('A', 3), ('B', 1), ('C', 3)]);
        rig.drain();
    }
}

#[test]
fn tenants_take_turns_at_a_single_slot_and_only_a_low_priority_changes_that() {
    let order = |priorities: [i32; 2]| {
        let (mut rig, mut names) = (Rig::new(&setup(1, 64, 64)), Names::default());
        for (name, priority) in ['A', 'B'].into_iter().zip(priorities) {
            for _ in 0..10 {
                submit(&mut rig, Request { priority, ..own(name, 4, 1) });
            }
        }
        rig.drain().iter().take(12).map(|plan| names.show(plan).remove(0)).collect::<String>()
    };
    assert_eq!(order([0, 0]), "ABABABABABAB");
    assert_eq!(order([-5, 0]), "ABABABABABAB");
    assert_eq!(order([10, 0]), "BBBBBBBBABBA");
}

#[test]
fn a_tenant_that_holds_the_pool_gives_pages_to_another() {
    for setup in both_depths(setup(16, 256, 32)) {
        let mut rig = Rig::new(&setup);
        for token in 0..20 {
            let tokens = vec![token; 100];
            submit(&mut rig, Request { tokens, priority: -1, ..own('A', 100, 12) });
        }
        (0..3).for_each(|_| drop(rig.step()));
        assert_eq!(rig.engine().stats().running, 4);
        let other = submit(&mut rig, own('B', 100, 1));
        assert!(steps_until_done(&mut rig, other) <= 5);
        rig.drain();
    }
}

#[test]
fn growth_preempts_the_tenant_with_the_most_pages_whatever_its_priority() {
    let mut rig = Rig::new(&setup(8, 256, 16));
    for token in 0..3 {
        submit(&mut rig, Request { tokens: vec![token; 40], priority: -1, ..own('A', 40, 90) });
    }
    let modest = submit(&mut rig, own('B', 4, 60));
    assert_eq!(steps_until_done(&mut rig, modest), 60);
    assert!(rig.engine().stats().preemptions > 0);
    rig.drain();
}

#[test]
fn the_prefill_budget_is_split_by_tenant_and_not_by_prompt() {
    let (mut rig, mut names) = (Rig::new(&setup(8, 64, 256)), Names::default());
    for _ in 0..4 {
        submit(&mut rig, Request { priority: -1, ..own('A', 100, 1) });
    }
    submit(&mut rig, own('B', 200, 1));
    submit(&mut rig, own('C', 4, 1));
    let steps: Vec<_> = rig.drain().iter().take(2).map(|plan| names.show(plan)).collect();
    assert_eq!(steps, ["A39 B21 C4", "A32 B32"]);
}

#[test]
fn a_queue_that_one_tenant_has_filled_has_an_equal_part_for_each_other() {
    let config = SchedulerConfig { max_queued_tokens: 1200, ..SchedulerConfig::new(8, 64, 8192) };
    let (mut admission, mut backlog) = (AdmissionController::new(config), Backlog::default());
    let accepted = ['A', 'B', 'C', 'A'].map(|name| {
        let (request, before) = (own(name, 100, 1), backlog.requests);
        while admission
            .admit(RequestId(backlog.requests.into()), &request, None, backlog, Duration::ZERO)
            .is_ok()
        {
            backlog = backlog.with(100);
        }
        backlog.requests - before
    });
    assert_eq!(accepted, [12, 6, 4, 0]);
}
