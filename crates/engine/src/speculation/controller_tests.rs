//! The controller against made-up workloads, timed by figures measured on an H100 with an 8B model.

use super::*;

const COST: StepCost = StepCost { free_tokens: 32, per_token: 0.003, no_overlap: 0.02 };
const BUDGET: u32 = 8192;
/// Prompt, output and clients.
const WORKLOADS: [(u32, u32, u32); 6] = [
    (128, 256, 1),
    (512, 256, 8),
    (1024, 256, 32),
    (1000, 1000, 128),
    (128, 128, 256),
    (8000, 1, 1),
];

fn drafters() -> [DrafterInfo; 4] {
    let chain = DrafterInfo::chain(4);
    let lookahead = DrafterInfo { nodes_per_draft: 4, nodes_fixed: 7, ..DrafterInfo::chain(2) };
    let model = |pass_cost| DrafterInfo { pass_cost, ..chain };
    [chain, lookahead, model(0.06), model(0.17)]
}

fn adaptive(drafter: DrafterInfo) -> Controller {
    Controller::new(drafter, DraftPolicy { adapt_to: Some(COST), running_max: None })
}

/// Not the controller's own model of it.
fn milliseconds(tokens: u32) -> f32 {
    let measured = [(0, 5.2), (32, 5.2), (128, 6.3), (256, 8.5), (512, 12.6), (8192, 190.0)];
    let at = measured.partition_point(|&(size, _)| size < tokens).clamp(1, measured.len() - 1);
    let [(from, low), (to, high)] = [measured[at - 1], measured[at]];
    low + (high - low) * (tokens - from) as f32 / (to - from) as f32
}

/// Runs one step in which each tree has `good` drafts right. Returns its time and the tokens that
/// each sequence gained. `unread` are the tokens that a model drafter has not seen.
fn step(
    controller: &mut Controller,
    decodes: u32,
    prefill: u32,
    good: u32,
    unread: &mut u32,
) -> (f32, u32) {
    let (tokens, drafter) = (decodes + prefill, controller.drafter);
    if !controller.is_on(decodes) {
        controller.rest(tokens);
        *unread += tokens;
        return (milliseconds(tokens), 1);
    }
    let read = if drafter.pass_cost > 0.0 { BUDGET.min(*unread) } else { 0 };
    *unread -= read;
    // The sequences that it has read to their end get drafts.
    let trees = if read == 0 { decodes } else { decodes * read / (read + *unread) };
    *unread += prefill;
    let asked = controller.drafts(decodes, tokens);
    let drafts = if trees == 0 { 0 } else { asked };
    let nodes = if drafts == 0 { 0 } else { trees * drafter.nodes(drafts) };
    let passes = drafts.max((read > 0).into());
    controller.observe(Outcome {
        decodes,
        tokens,
        drafts: asked,
        nodes,
        accepted: trees * good.min(drafts),
        rejected: if good < drafts { trees } else { 0 },
        passes,
        tokens_fed: read + trees * drafts,
    });
    let drafting = (0..passes).map(|pass| milliseconds(decodes + if pass == 0 { read } else { 0 }));
    let time = milliseconds(tokens + nodes) + 0.1 + drafter.pass_cost * drafting.sum::<f32>();
    (time, 1 + good.min(drafts))
}

/// The time of `waves` rounds of requests, one from each client.
fn run(
    controller: &mut Controller,
    (prompt, output, clients): (u32, u32, u32),
    waves: u32,
    good: u32,
) -> f32 {
    let mut time = 0.0;
    for _ in 0..waves {
        let (mut fed, mut made, mut unread) = (0, 1, 0);
        while fed < prompt * clients || made < output {
            let prefill = BUDGET.min(prompt * clients - fed);
            let decodes = if output > 1 { fed / prompt } else { 0 };
            let (took, gained) = step(controller, decodes, prefill, good, &mut unread);
            time += took;
            made += if prefill == 0 { gained } else { 0 };
            fed += prefill;
        }
    }
    time
}

fn speedup(drafter: DrafterInfo, workload: (u32, u32, u32), waves: u32, good: u32) -> f32 {
    let mut off = adaptive(drafter);
    off.rest_left = f32::INFINITY;
    run(&mut off, workload, waves, 0) / run(&mut adaptive(drafter), workload, waves, good)
}

#[test]
fn guesses_that_fail_cost_no_workload_three_percent() {
    for (drafter, workload) in drafters().into_iter().flat_map(|x| WORKLOADS.map(|y| (x, y))) {
        for (waves, floor) in [(2, 0.97), (50, 0.985)] {
            let speedup = speedup(drafter, workload, waves, 0);
            assert!(speedup > floor, "{speedup} over {waves} waves of {workload:?}: {drafter:?}");
        }
    }
}

#[test]
fn guesses_that_hold_keep_speculation_on() {
    for (drafter, workload) in
        drafters().into_iter().flat_map(|x| [0, 1].map(|y| (x, WORKLOADS[y])))
    {
        let speedup = speedup(drafter, workload, 4, 2);
        assert!(speedup > 1.5, "{speedup} on {workload:?}: {drafter:?}");
    }
}

#[test]
fn drafts_shorten_under_load_and_with_poor_acceptance() {
    let mut controller = adaptive(drafters()[2]);
    let lengths = [1, 64, 256].map(|rows| controller.drafts(rows, rows));
    assert_eq!(lengths, [4, 2, 1]);
    for good in [1, 0, 0, 0].repeat(10) {
        step(&mut controller, 1, 0, good, &mut 0);
    }
    assert!(controller.is_on(1));
    assert_eq!(controller.drafts(1, 1), 1);
}

#[test]
fn a_load_at_which_no_draft_could_pay_is_not_probed() {
    let cost = StepCost { free_tokens: 1, per_token: 0.3, no_overlap: 0.0 };
    let policy = DraftPolicy { adapt_to: Some(cost), running_max: None };
    let controller = Controller::new(DrafterInfo::chain(4), policy);
    assert_eq!([1, 4, 32].map(|running| controller.is_on(running)), [true, true, false]);
}

#[test]
fn rests_double_until_drafts_pay_again() {
    let mut controller = adaptive(drafters()[2]);
    let next_rest = |controller: &mut Controller| {
        let mut steps_while = |on: bool| {
            let steps = std::iter::from_fn(|| {
                (controller.is_on(1) == on).then(|| step(controller, 1, 0, 0, &mut 0))
            });
            steps.count()
        };
        assert!(steps_while(true) < 120);
        steps_while(false)
    };
    let rests = [(); 6].map(|()| next_rest(&mut controller));
    assert!((200..220).contains(&rests[0]) && rests[1].abs_diff(2 * rests[0]) <= 2, "{rests:?}");
    assert_eq!(rests[4..], [2048, 2048]);
    (0..5).for_each(|_| _ = step(&mut controller, 1, 0, 4, &mut 0));
    assert!(next_rest(&mut controller) < 220);
}

#[test]
fn a_pinned_length_gives_way_only_to_the_batch_size() {
    let mut controller =
        Controller::new(drafters()[3], DraftPolicy { running_max: Some(8), ..DraftPolicy::PINNED });
    (0..100).for_each(|_| _ = step(&mut controller, 8, 0, 0, &mut 0));
    assert_eq!(
        (controller.is_on(8), controller.is_on(9), controller.drafts(8, 8)),
        (true, false, 4)
    );
}
