//! A real checkpoint: SmolLM2-135M-Instruct.

use std::sync::LazyLock;

use baton_conformance::*;
use baton_cpu::KvDType;

use crate::Cpu;

static SMOL: LazyLock<Fixture> = LazyLock::new(Fixture::smollm2);

#[test]
fn it_agrees_with_transformers() {
    for kv_dtype in [KvDType::F32, KvDType::Bf16] {
        println!("{kv_dtype:?}: {:?}", check_reference(&Cpu::new(kv_dtype), &SMOL));
    }
}

#[test]
fn it_notices_wrong_rope_a_wrong_window_and_a_wrong_page() {
    let mut fixture = SMOL.clone();
    fixture.reference.cases.retain(|case| (50..100).contains(&case.tokens.len()));
    check_fixture_is_sharp(&Cpu::default(), &fixture);
}

#[test]
fn a_request_gives_the_same_bits_however_it_is_scheduled() {
    check_invariance(&Cpu::default(), &SMOL);
}

#[test]
fn nan_in_unwritten_kv_is_ignored() {
    check_unwritten_kv_is_ignored(&Cpu::default(), &SMOL);
}

#[test]
fn settings_that_leave_one_candidate_are_greedy() {
    check_extreme_sampling(&Cpu::default(), &SMOL);
}
