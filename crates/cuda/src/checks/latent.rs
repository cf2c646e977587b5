//! Models with latent and with sparse attention.

use baton_conformance::{self as conformance, DraftFixture, Fixture};
use baton_engine::{DrafterInfo, ExecutorConfig};

use super::executor::{Cuda, check_each, deterministic, portable};
use crate::{CudaError, CudaExecutor, CudaOptions, Fp8};

fn check_accuracy(fixture: &Fixture) {
    let accuracy = conformance::check_reference(&deterministic(), fixture);
    println!("{}: {accuracy:.4?}; transformers: {:.4?}", fixture.name, fixture.reference.bf16);
}

#[test]
fn tiny_latent_models_agree_with_transformers() {
    check_each(Fixture::all_latent(), check_accuracy);
}

#[test]
fn tiny_latent_models_are_invariant() {
    check_each(Fixture::all_latent(), |x| conformance::check_invariance(&deterministic(), x));
}

#[test]
fn tiny_latent_models_are_invariant_in_fp8() {
    let backend = Cuda(CudaOptions { fp8: Fp8 { weights: true, kv: false }, ..deterministic().0 });
    conformance::check_invariance(&backend, &Fixture::tiny("glm-5"));
    let blocks = Fixture::tiny("fp8-block-128-latent");
    conformance::check_invariance(&deterministic(), &blocks);
}

#[test]
fn graphs_padding_and_hand_offs_change_no_bit_of_latents() {
    check_each(Fixture::all_latent(), |fixture| {
        conformance::check_graphs_match_eager(&deterministic(), fixture, 20, 64);
        conformance::check_padding_is_inert(&deterministic(), fixture);
        conformance::check_unwritten_kv_is_ignored(&deterministic(), fixture);
        conformance::check_hand_off(&deterministic(), fixture);
    });
}

#[test]
fn drafts_change_no_bit_of_latents() {
    check_each(["deepseek-v3", "glm-5"].map(Fixture::tiny), |fixture| {
        conformance::check_trees(&deterministic(), fixture, 64);
        conformance::check_speculation(&deterministic(), fixture);
    });
}

#[test]
fn tiny_prediction_layers_of_latent_models_follow_their_sequences() {
    for fixture in DraftFixture::all_latent() {
        println!("{}: {:?}", fixture.name, conformance::check_drafter(&deterministic(), &fixture));
    }
}

#[test]
fn what_latent_attention_cannot_do_is_refused_with_a_remedy() {
    let model = Fixture::tiny("deepseek-v3").model;
    let plain = conformance::Limits::new(4, 64, 64);
    let trees = Some(DrafterInfo { nodes_per_draft: 2, ..DrafterInfo::chain(3) });
    let refusal = |options: CudaOptions, config: ExecutorConfig| match CudaExecutor::new(
        &model, &config, &options,
    ) {
        Err(CudaError::Unsupported(why)) => why,
        other => panic!("{:?}", other.err()),
    };
    let fp8_kv = CudaOptions { fp8: Fp8 { weights: false, kv: true }, ..CudaOptions::default() };
    assert!(refusal(portable().0, plain.executor_config()).contains("Hopper"));
    assert!(refusal(fp8_kv, plain.executor_config()).contains("--kv-cache-dtype"));
    let branching = conformance::Limits { speculation: trees, ..plain }.executor_config();
    assert!(refusal(CudaOptions::default(), branching).contains("lookahead"));
}

#[test]
fn deepseek_r1_agrees_with_transformers() {
    check_accuracy(&Fixture::shape("deepseek-r1"));
}

#[test]
fn deepseek_r1_is_invariant() {
    conformance::check_invariance(&deterministic(), &Fixture::shape("deepseek-r1"));
}

#[test]
fn glm_5_2_agrees_with_transformers() {
    check_accuracy(&Fixture::shape("glm-5-2"));
}

#[test]
fn glm_5_2_is_invariant() {
    conformance::check_invariance(&deterministic(), &Fixture::shape("glm-5-2"));
}
