//! Every check on the same cases each time. A failure names its seed.

use std::panic::catch_unwind;

use baton_properties::{Check, HAND_OFF, KSERVE, SESSIONS, TEXT, TOOL_CALLS};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

fn run(check: &Check, seeds: u64) {
    for seed in 0..seeds {
        let mut bytes = [0; 1024];
        ChaCha8Rng::seed_from_u64(seed).fill(&mut bytes[..]);
        assert_eq!(catch_unwind(|| check.run(&bytes)).ok(), Some(true), "seed {seed}");
    }
}

#[test]
fn detokenizing_and_stop_strings() {
    run(&TEXT, 3000);
}

#[test]
fn tool_calls() {
    run(&TOOL_CALLS, 2000);
}

#[test]
fn kserve_tensors() {
    run(&KSERVE, 3000);
}

#[test]
fn hand_off_frames() {
    run(&HAND_OFF, 5000);
}

#[test]
fn session_records() {
    run(&SESSIONS, 500);
}
