//! The conformance checks of trees and of model drafters.

use baton_conformance::{
    DraftBackend, DraftFixture, Fixture, check_draft_logits, check_drafter, check_speculation,
    check_trees,
};
use baton_engine::ExecutorConfig;
use baton_model::{DraftModel, Model};

use super::executor::{Cuda, GEMMAS, check_each, deterministic, fp8, portable};
use crate::CudaExecutor;

impl DraftBackend for Cuda {
    fn build_with_drafter(
        &self,
        model: &Model,
        drafter: &DraftModel,
        config: &ExecutorConfig,
    ) -> CudaExecutor {
        CudaExecutor::with_drafter(model, Some(drafter), config, &self.0).unwrap()
    }

    fn draft_logits(&self, executor: &mut CudaExecutor, rows: usize) -> Vec<f32> {
        let drafter = &executor.drafter.as_ref().unwrap().model;
        let (logits, stride) =
            (drafter.network.head.logits().unwrap().0.buffer(), drafter.network.logits().stride);
        let padded: Vec<f32> = logits.read(&executor.stream, 0, rows * stride).unwrap();
        padded.chunks(stride).flat_map(|row| &row[..drafter.head_size()]).copied().collect()
    }
}

#[test]
fn tiny_trees_get_the_bits_of_a_plain_run() {
    check_each(Fixture::all_tiny(), |fixture| check_trees(&deterministic(), fixture, 48));
}

#[test]
fn tiny_trees_cross_pages_tiles_and_segments() {
    for (name, edge) in
        [("llama", 16), ("qwen2", 128), ("mistral", 1024), ("llama", 1024), ("gemma4", 128)]
    {
        check_trees(&deterministic(), &Fixture::tiny(name), edge);
    }
}

#[test]
fn tiny_forks_work_in_fp8_and_on_portable_kernels() {
    for backend in [fp8(), portable()] {
        check_trees(&backend, &Fixture::tiny("qwen3"), 128);
    }
}

fn check_drafts(names: &[&str]) {
    let fixtures = names.iter().map(|name| Fixture::tiny(name));
    check_each(fixtures, |fixture| check_speculation(&deterministic(), fixture));
}

#[test]
fn tiny_drafts_change_no_bit_however_a_request_is_scheduled() {
    check_drafts(&["llama", "mistral", "qwen3-moe"]);
    check_speculation(&portable(), &Fixture::tiny("llama"));
}

#[test]
fn tiny_drafts_change_no_bit_of_gemma_4() {
    check_drafts(&GEMMAS);
}

#[test]
fn tiny_drafts_change_no_bit_of_gemma_3_phi_or_olmo() {
    check_drafts(&["gemma3", "phi3", "phi4-mini", "olmo3"]);
}

#[test]
fn tiny_drafts_change_no_bit_of_mistrals_or_smollm3() {
    check_drafts(&["ministral", "mistral3", "smollm3"]);
}

#[test]
fn tiny_drafters_follow_their_sequences() {
    for fixture in DraftFixture::all() {
        println!("{}: {:?}", fixture.name, check_drafter(&deterministic(), &fixture));
    }
}

#[test]
fn tiny_prediction_layers_of_hybrid_models_follow_their_sequences() {
    for fixture in DraftFixture::all_hybrid() {
        println!("{}: {:?}", fixture.name, check_drafter(&deterministic(), &fixture));
    }
}

#[test]
fn tiny_draft_logits_agree_with_pytorch_on_portable_kernels() {
    for fixture in DraftFixture::all() {
        println!("{}: {:?}", fixture.name, check_draft_logits(&portable(), &fixture));
    }
}

#[test]
fn smollm2_trees_get_the_bits_of_a_plain_run() {
    check_trees(&deterministic(), &Fixture::smollm2(), 128);
}

#[test]
fn llama_8b_trees_get_the_bits_of_a_plain_run() {
    check_trees(&deterministic(), &Fixture::shape("llama-8b"), 1024);
}
