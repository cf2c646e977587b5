//! Every check, on every tiny model and on one whose sizes fill no vector.

use std::num::NonZeroUsize;

use baton_conformance::*;
use baton_core::Request;
use baton_cpu::{CpuOptions, Isa, KvDType};
use baton_engine::Executor;
use baton_model::{Model, Overrides, Weight};

use crate::Cpu;

/// Between them they have every way in which KV is laid out.
const ALSO_IN_BF16: [&str; 6] = ["llama", "qwen2", "gemma4-small", "qwen3.5", "glm-5", "ragged"];

fn every_model() -> impl Iterator<Item = Fixture> {
    Fixture::all_tiny().chain(Fixture::all_latent()).chain([Fixture::tiny("ragged")])
}

fn on_every_model(check: impl Fn(&Cpu, &Fixture)) {
    every_model().for_each(|fixture| check(&Cpu::new(KvDType::F32), &fixture));
    for name in ALSO_IN_BF16 {
        check(&Cpu::new(KvDType::Bf16), &Fixture::tiny(name));
    }
}

#[test]
fn every_family_agrees_with_transformers() {
    for fixture in every_model() {
        for kv_dtype in [KvDType::F32, KvDType::Bf16] {
            let accuracy = check_reference(&Cpu::new(kv_dtype), &fixture);
            println!("{} {kv_dtype:?}: {accuracy:?}", fixture.name);
        }
    }
}

#[test]
fn every_fp8_layout_agrees_with_transformers_on_its_widened_weights() {
    for fixture in Fixture::all_fp8().chain([Fixture::tiny("fp8-block-128-latent")]) {
        assert!(fixture.model.decoder.linears().any(|x| matches!(x.weight, Weight::Fp8(_))));
        println!("{}: {:?}", fixture.name, check_reference(&Cpu::new(KvDType::F32), &fixture));
    }
}

#[test]
fn a_head_size_that_is_not_hidden_size_over_heads_is_honoured() {
    let fixture = Fixture::tiny("llama");
    let decoder = &fixture.model.decoder;
    let attention = decoder.attentions().next().unwrap();
    assert_eq!((decoder.hidden_size, attention.heads, attention.head_dim), (64, 4, 32));
    assert!(check_reference(&Cpu::default(), &fixture).max_error < 1e-4);
}

#[test]
fn the_choice_of_longrope_factors_is_in_the_numerics_class() {
    let folder = Fixture::tiny("phi4-mini").folder;
    for (limit, want) in
        [(256, "cpu-f32-kv-f32-v1-rope-short"), (257, "cpu-f32-kv-f32-v1-rope-long")]
    {
        let overrides = Overrides { context_limit: Some(limit), ..Overrides::default() };
        let model = Model::open_with(&folder, &overrides).unwrap();
        let executor = Cpu::default().build(&model, &Limits::new(1, 16, 16).executor_config());
        assert_eq!(executor.info().numerics, want);
    }
}

/// Against the bf16 bar, since what misses that misses the float32 one too.
#[test]
fn every_fixture_notices_wrong_rope_windows_scales_routing_and_pages() {
    let fixtures = Fixture::all_tiny().chain(Fixture::all_latent());
    fixtures.for_each(|x| check_fixture_is_sharp(&Cpu::new(KvDType::Bf16), &x));
}

#[test]
fn a_request_gives_the_same_bits_however_it_is_scheduled() {
    on_every_model(check_invariance);
}

#[test]
fn every_node_of_a_tree_gets_the_bits_of_a_plain_run() {
    on_every_model(|cpu, fixture| check_trees(cpu, fixture, 48));
    for (name, edge) in [("llama", 16), ("qwen2", 128), ("mistral", 1024)] {
        check_trees(&Cpu::default(), &Fixture::tiny(name), edge);
    }
}

#[test]
fn drafts_change_no_bit_however_a_request_is_scheduled() {
    for name in ["llama", "mistral", "qwen3-moe", "gemma4-moe", "gemma4-small", "gpt-oss-mxfp4"] {
        check_speculation(&Cpu::default(), &Fixture::tiny(name));
    }
    let fixtures = Fixture::all_hybrid().chain(Fixture::all_latent());
    fixtures.for_each(|fixture| check_speculation(&Cpu::default(), &fixture));
}

#[test]
fn padded_steps_equal_eager_ones_at_every_captured_size() {
    on_every_model(|cpu, fixture| check_graphs_match_eager(cpu, fixture, 20, 80));
}

#[test]
fn a_state_gives_the_same_bits_for_any_rows_and_from_a_snapshot() {
    Fixture::all_hybrid().for_each(|fixture| check_states(&Cpu::default(), &fixture));
}

#[test]
fn nan_in_unwritten_kv_is_ignored() {
    on_every_model(check_unwritten_kv_is_ignored);
}

#[test]
fn nan_in_pages_that_left_a_window_is_ignored() {
    on_every_model(check_pages_outside_windows_are_ignored);
}

#[test]
fn a_sequence_goes_on_from_the_pages_of_another_executor() {
    on_every_model(check_hand_off);
}

#[test]
fn padding_changes_no_page_and_no_slot() {
    on_every_model(check_padding_is_inert);
}

#[test]
fn settings_that_leave_one_candidate_are_greedy() {
    on_every_model(check_extreme_sampling);
}

#[test]
fn scoring_a_sample_gives_the_bits_and_the_experts_that_sampling_gave() {
    on_every_model(check_rescoring);
}

#[test]
fn a_mask_binds_one_row_for_one_step() {
    on_every_model(check_masks);
}

#[test]
fn every_instruction_set_and_thread_count_gives_the_same_bits() {
    on_every_model(|cpu, fixture| {
        let run = |options: CpuOptions| {
            let requests = [1, 2, 3, 4, 5, 6, 7, 8, 45].map(|len| Request {
                prompt_logprobs: true,
                ..greedy(&fixture.excerpt(len, len), 10 - len.min(9) as u32)
            });
            let mut engine = engine(&Cpu(options), &fixture.model, Limits::new(64, 64, 64));
            engine.complete(requests.into()).unwrap()
        };
        let want = run(cpu.0.clone());
        for (isa, threads) in Isa::available().zip([1, 3, 5]) {
            let threads = NonZeroUsize::new(threads);
            let got = run(CpuOptions { threads, isa: Some(isa), ..cpu.0.clone() });
            assert!(got == want, "{}: {isa:?} on {threads:?} threads", fixture.name);
        }
    });
}
