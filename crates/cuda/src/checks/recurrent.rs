//! Models with a recurrent state. The checks of every tiny model take them up too.

use baton_conformance::{self as conformance, Fixture};

use super::executor::{check_accuracy, check_each, deterministic, fp8, portable};

#[test]
fn states_give_the_same_bits_for_any_rows_and_from_a_snapshot() {
    check_each(Fixture::all_hybrid(), |fixture| {
        for backend in [deterministic(), portable()] {
            conformance::check_states(&backend, fixture);
        }
    });
}

#[test]
fn states_hold_in_fp8() {
    conformance::check_invariance(&fp8(), &Fixture::tiny("qwen3.5"));
    conformance::check_invariance(&deterministic(), &Fixture::tiny("fp8-block-128-hybrid"));
}

#[test]
fn drafts_change_no_bit_of_a_state() {
    check_each(Fixture::all_hybrid(), |x| conformance::check_speculation(&deterministic(), x));
}

#[test]
fn graphs_and_padding_change_no_bit_of_a_state() {
    check_each(Fixture::all_hybrid(), |fixture| {
        conformance::check_graphs_match_eager(&deterministic(), fixture, 20, 64);
        conformance::check_padding_is_inert(&deterministic(), fixture);
        conformance::check_unwritten_kv_is_ignored(&deterministic(), fixture);
    });
}

#[test]
fn qwen_27b_agrees_with_transformers() {
    check_accuracy(&Fixture::shape("qwen-27b"));
}

#[test]
fn qwen_27b_is_invariant() {
    conformance::check_invariance(&deterministic(), &Fixture::shape("qwen-27b"));
}
