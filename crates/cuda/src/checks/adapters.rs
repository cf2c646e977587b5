//! LoRA adapters.

use baton_conformance::{
    AdapterFixture, Fixture, Limits, check_adapter_invariance, check_adapter_reference,
    check_unloaded_adapter_is_freed, engine, greedy,
};
use baton_core::{AdapterLimits, Request};

use super::{
    executor::{Cuda, check_each, deterministic, fp8, portable},
    shards::Shards,
};

fn check_references(backend: &Cuda, all: impl Iterator<Item = AdapterFixture>) {
    let all = Vec::from_iter(all);
    check_each(all.iter().map(|fixture| fixture.adapted.clone()), |adapted| {
        let fixture = all.iter().find(|it| it.adapted.name == adapted.name).unwrap();
        let accuracy = check_adapter_reference(backend, fixture);
        println!("{}: {accuracy:.4?}; peft: {:.4?}", adapted.name, adapted.reference.bf16);
    });
}

#[test]
fn tiny_adapters_agree_with_peft() {
    // No GPU takes the sizes of the first. Hopper rounds the second's activations to FP8.
    let others = ["ragged", "compressed-channel-moe"];
    let runs = |fixture: &AdapterFixture| !others.iter().any(|it| fixture.folder.ends_with(it));
    check_references(&deterministic(), AdapterFixture::all().filter(runs));
}

#[test]
fn tiny_adapters_agree_with_peft_on_portable_kernels() {
    let names = ["llama-patterns", "qwen3-moe-all-linear", "qwen3.5", "compressed-channel-moe"];
    check_references(&portable(), names.into_iter().map(AdapterFixture::named));
}

/// Beside any other adapters, on one GPU and in two shards.
fn check_invariance(names: &[&str]) {
    check_each(names.iter().copied().map(Fixture::tiny), |fixture| {
        check_adapter_invariance(&deterministic(), &deterministic(), fixture);
        check_adapter_invariance(&deterministic(), &Shards(deterministic(), 2), fixture);
        println!("{} is invariant", fixture.name);
    });
}

#[test]
fn tiny_rows_keep_their_bits_in_dense_models() {
    check_invariance(&["llama", "gemma4-small"]);
}

#[test]
fn tiny_rows_keep_their_bits_in_experts() {
    check_invariance(&["qwen3-moe", "gemma4-moe"]);
}

#[test]
fn tiny_rows_keep_their_bits_in_recurrent_layers() {
    check_invariance(&["qwen3.5-moe", "nemotron-h"]);
}

#[test]
fn tiny_rows_keep_their_bits_in_latent_attention() {
    check_invariance(&["deepseek-v32"]);
}

#[test]
fn tiny_rows_keep_their_bits_in_packed_weights() {
    check_invariance(&["gptq-moe", "gpt-oss-mxfp4"]);
}

#[test]
fn tiny_rows_keep_their_bits_in_fp8_weights() {
    check_invariance(&["compressed-channel-moe", "fp8-block-128-hybrid"]);
}

/// It cannot be split, since its heads would end within a block.
#[test]
fn tiny_rows_keep_their_bits_in_experts_with_fp8_blocks() {
    let backend = deterministic();
    check_adapter_invariance(&backend, &backend, &Fixture::tiny("fp8-block-128-moe"));
}

#[test]
fn tiny_adapters_are_invariant_in_fp8_and_on_portable_kernels() {
    let fixture = Fixture::tiny("qwen3-moe");
    for backend in [fp8(), portable()] {
        check_adapter_invariance(&backend, &backend, &fixture);
    }
}

#[test]
fn tiny_adapters_that_are_unloaded_are_freed() {
    check_unloaded_adapter_is_freed(&deterministic(), &Fixture::tiny("llama"));
}

/// Such a step has larger tiles.
#[test]
fn tiny_adapters_have_the_same_bits_in_a_long_step() {
    for name in ["qwen3-moe", "deepseek-v3"] {
        let AdapterFixture { adapter, adapted, .. } = AdapterFixture::named(name);
        let request = |index: usize| Request {
            adapter: (index % 4 != 1).then(|| adapter.clone()),
            ..greedy(&adapted.excerpt(index, 30 + index), 2)
        };
        let answers = |batched_tokens| {
            let adapters = Some(AdapterLimits { slots: 1, max_rank: 16 });
            let limits = Limits { adapters, graphs: false, ..Limits::new(9, batched_tokens, 64) };
            let requests = (0..9).map(request).collect();
            engine(&deterministic(), &adapted.model, limits).complete(requests).unwrap()
        };
        assert!(answers(512) == answers(48), "{name}");
    }
}
