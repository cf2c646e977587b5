//! Who runs in which step.

use std::num::NonZeroU32;

use baton_core::Request;
use baton_sim::{Rig, Setup};

use crate::{Names, both_depths, request, setup, submit};

/// `arrivals[i]` are submitted before step `i`; `want` is the plans from the first on.
#[track_caller]
fn check(setup: &Setup, arrivals: &[&[Request]], want: &[&str]) {
    check_rig(Rig::new(setup), arrivals, want);
}

#[track_caller]
fn check_rig(mut rig: Rig, arrivals: &[&[Request]], want: &[&str]) {
    let mut plans = Vec::new();
    for &requests in arrivals {
        for request in requests {
            submit(&mut rig, request.clone());
        }
        plans.extend(rig.step());
    }
    plans.extend(rig.drain());
    let mut names = Names::default();
    let got: Vec<_> = plans.iter().take(want.len()).map(|plan| names.show(plan)).collect();
    assert_eq!(got, want);
}

fn with_priority(priority: i32, request: Request) -> Request {
    Request { priority, ..request }
}

#[test]
fn decodes_go_first_and_oldest_first_and_prefill_gets_the_rest() {
    let decoders = [request('X', 3, 9), request('Y', 2, 9), request('Z', 1, 9)];
    for setup in both_depths(setup(8, 9, 64)) {
        let want = ["Z1 Y2 X3", "X Y Z A6", "X Y Z A6", "X Y Z A2", "X Y Z A"];
        check(&setup, &[&decoders, &[request('A', 14, 2)]], &want);
    }
}

#[test]
fn a_lone_long_prompt_takes_the_whole_budget() {
    check(&setup(8, 8192, 512), &[&[request('L', 8000, 2)]], &["L8000", "L"]);
    check(&setup(8, 3000, 512), &[&[request('L', 8000, 2)]], &["L3000", "L3000", "L2000", "L"]);
}

#[test]
fn prefill_beside_decodes_depends_on_their_number_and_on_the_backlog() {
    let chunks = |decodes: u32, prompt| {
        let mut rig = Rig::new(&setup(256, 1024, 4096));
        for _ in 0..decodes {
            submit(&mut rig, request('X', 2, 9));
        }
        rig.step();
        rig.step();
        submit(&mut rig, request('L', prompt, 1));
        [(); 2].map(|()| rig.step().unwrap().num_tokens() - decodes)
    };
    assert_eq!(chunks(16, 2048), [496, 496]); // a trickle
    assert_eq!(chunks(16, 2049), [1008, 1008]); // a rush, to its end
    assert_eq!(chunks(127, 2000), [385, 385]);
    assert_eq!(chunks(128, 2000), [299, 299]); // a crowd
}

/// One request that decodes, on a device with a ridge of 64 tokens.
#[track_caller]
fn check_at_ridge(prompts: &[Request], want: &[&str]) {
    let setup = Setup { ridge_tokens: NonZeroU32::new(64), ..setup(16, 1024, 1024) };
    check(&setup, &[&[request('X', 2, 99)], &[], prompts], &[&["X2", "X"], want].concat());
}

#[test]
fn a_few_prompts_fill_steps_to_the_ridge_and_a_rush_takes_the_budget() {
    let prompts = ['A', 'B', 'C', 'D', 'E'].map(|name| request(name, 100, 1));
    check_at_ridge(&prompts[..4], &["X A63", "X A37 B26", "X B63"]);
    check_at_ridge(&prompts, &["X A100 B100 C100 D100 E100"]);
}

#[test]
fn at_the_ridge_short_prompts_leave_the_first_in_line_an_eighth() {
    let prompts = [request('L', 500, 1), request('s', 100, 1)];
    check_at_ridge(&prompts, &["X s55 L8", "X s45 L18", "X L63"]);
}

#[test]
fn steps_near_the_ridge_cut_a_prompt_into_sixteen_at_most() {
    let want = [&["X L127"; 15][..], &["X L95"]].concat();
    check_at_ridge(&[request('L', 2000, 1)], &want);
}

#[test]
fn the_answers_to_one_prompt_start_no_rush() {
    check_at_ridge(&vec![request('A', 100, 1); 8], &["X A63", "X A37"]);
}

#[test]
fn beside_a_decode_long_prompts_go_in_small_steps_that_grow_with_their_backlog() {
    let check_beside_decode = |prompts: &[(char, usize)], want| {
        let prompts: Vec<_> = prompts.iter().map(|&(name, len)| request(name, len, 1)).collect();
        let rig = Rig::new(&setup(8, 4096, 8192)).pacing_prompts_over(4096);
        check_rig(rig, &[&[request('X', 2, 9)], &prompts], &["X2", want]);
    };
    check_beside_decode(&[('L', 4096)], "X L4095");
    check_beside_decode(&[('L', 4097)], "X L511");
    check_beside_decode(&[('L', 8000), ('s', 3000)], "X s3000 L511");
    check_beside_decode(&[('L', 8000), ('M', 5000)], "X M255 L256");
    check_beside_decode(&['A', 'B', 'C', 'D', 'E'].map(|name| (name, 8000)), "X A1023");
}

#[test]
fn prompts_that_arrive_during_a_long_step_share_the_next() {
    let check_after = |len, want: &[&str]| {
        let setup = Setup { overlap: true, ..setup(8, 2048, 512) };
        let [a, b, c] = [('A', len), ('B', 30), ('C', 20)].map(|(name, len)| request(name, len, 9));
        check(&setup, &[&[a], &[b], &[c]], want);
    };
    check_after(513, &["A513", "A C20 B30", "A B C"]);
    check_after(512, &["A512", "A B30", "A B C20"]);
}

#[test]
fn a_short_turn_on_a_cached_history_counts_as_short() {
    let (history, long) = (request('H', 400, 1), request('L', 300, 1));
    let arrivals: [&[Request]; 4] = [&[history], &[], &[], &[long, request('H', 410, 1)]];
    check(&setup(8, 200, 64), &arrivals, &["H200", "H200", "H10 L190"]);
}

#[test]
fn eight_turns_on_a_cached_history_may_pass_the_first_in_line() {
    let waiting = [vec![request('L', 60, 1)], vec![request('H', 40, 1); 9]].concat();
    let want = [&["H32"][..], &["H8"; 8], &["L60", "H8"]].concat();
    check(&setup(1, 64, 64), &[&[request('H', 32, 1)], &waiting], &want);
}

#[test]
fn an_urgent_request_lets_no_more_turns_pass_the_first_in_line() {
    let waiting = [vec![request('L', 60, 1)], vec![request('H', 40, 1); 9]].concat();
    let urgent = [with_priority(-1, request('U', 5, 1))];
    let want = [&["H32"][..], &["H8"; 2], &["U5"], &["H8"; 6], &["L60", "H8"]].concat();
    check(&setup(1, 64, 64), &[&[request('H', 32, 1)], &waiting, &[], &urgent], &want);
}

#[test]
fn a_short_prompt_runs_at_once_behind_any_number_of_long_ones() {
    let long = ['A', 'B', 'C'].map(|name| request(name, 300, 1));
    for setup in both_depths(setup(8, 64, 64)) {
        check(&setup, &[&long, &[request('s', 10, 2)]], &["A64", "s10 A54", "s A63"]);
    }
}

#[test]
fn short_prompts_leave_a_long_one_half_of_each_step() {
    let short = ['a', 'b', 'c', 'd'].map(|name| request(name, 16, 1));
    let want = ["L64", "a16 b16 L32", "c16 d16 L32", "L64"];
    check(&setup(8, 64, 64), &[&[request('L', 300, 1)], &short], &want);
}

#[test]
fn equal_prompts_finish_one_by_one() {
    let equal = ['A', 'B', 'C'].map(|name| request(name, 100, 1));
    check(&setup(8, 64, 64), &[&equal], &["A64", "A36 B28", "B64", "B8 C56", "C44"]);
}

#[test]
fn a_lower_priority_value_runs_first_whatever_its_length() {
    let requests = [(1, 'A', 4), (0, 'B', 4), (-1, 'C', 100)]
        .map(|(priority, name, len)| with_priority(priority, request(name, len, 1)));
    check(&setup(1, 64, 64), &[&requests], &["C64", "C36", "B4", "A4"]);
    check(&setup(8, 64, 64), &[&requests], &["C64", "C36 B4 A4"]);
}

#[test]
fn a_resumed_request_goes_before_new_ones() {
    let resumed = Request { prompt_len: 6, ..request('R', 8, 3) };
    check(&setup(1, 64, 64), &[&[request('N', 4, 1), resumed]], &["R8", "N4"]);
}

#[test]
fn a_prompt_that_waits_for_pages_is_not_overtaken() {
    let (long, short) = (request('L', 64, 1), request('s', 4, 1));
    let want = ["X20", "X", "X", "s4 L64"];
    check(&setup(8, 128, 5), &[&[request('X', 20, 3)], &[long, short]], &want);
}

#[test]
fn admission_leaves_a_page_for_each_sequence_that_will_grow() {
    let arrives_after = |max_tokens, kv_pages, want| {
        let arrivals = [&[request('X', 10, max_tokens)][..], &[request('n', 4, 1)]];
        check(&setup(8, 64, kv_pages), &arrivals, &["X10", want]);
    };
    arrives_after(8, 2, "X");
    arrives_after(8, 3, "X n4");
    arrives_after(7, 2, "X n4"); // X ends within its page
}

#[test]
fn the_newest_of_the_lowest_priority_is_preempted_and_returns_first() {
    // Three sequences fill five pages when each wants its second.
    let check_victim = |priorities: [i32; 3], want: &[&str]| {
        let requests = ['A', 'B', 'C'].into_iter().zip(priorities);
        let requests: Vec<_> = requests
            .map(|(name, priority)| with_priority(priority, request(name, 16, 2)))
            .collect();
        let mut setup = setup(3, 64, 5);
        setup.scheduler.prefix_caching = false;
        check(&setup, &[&requests, &[with_priority(1, request('n', 2, 1))]], want);
    };
    check_victim([0, 0, 0], &["A16 B16 C16", "A B", "C17 n2"]);
    check_victim([1, 1, 0], &["C16 A16 B16", "C A", "B17 n2"]);
    check_victim([1, 0, 0], &["B16 C16 A16", "B C", "A17 n2"]);
}

#[test]
fn scoring_is_sliced_by_the_logits_limit_and_starves_nothing() {
    let scored = Request { prompt_logprobs: true, ..request('P', 20, 2) };
    let want = ["P8", "s5 P7", "s P5", "P"];
    check(&setup(8, 64, 64), &[&[scored], &[request('s', 5, 2)]], &want);
}
