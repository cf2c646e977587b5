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

/// Between them they have every op, every activation, and weights in every kind of format.
const MODELS: [&str; 13] = [
    "llama",
    "qwen3-moe",
    "gemma4-moe",
    "gemma4-small",
    "gpt-oss-mxfp4",
    "qwen3.5-moe",
    "nemotron-h",
    "deepseek-v32",
    "awq",
    "gptq-moe",
    "compressed-channel-moe",
    "fp8-block-128-moe",
    "fp8-block-128-hybrid",
];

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

#[test]
fn tiny_rows_have_the_same_bits_beside_any_adapters() {
    let backend = deterministic();
    check_each(MODELS.map(Fixture::tiny), |x| check_adapter_invariance(&backend, &backend, x));
}

#[test]
fn tiny_adapters_are_invariant_in_fp8_and_on_portable_kernels() {
    let fixture = Fixture::tiny("qwen3-moe");
    for backend in [fp8(), portable()] {
        check_adapter_invariance(&backend, &backend, &fixture);
    }
}

#[test]
fn tiny_adapters_have_the_same_bits_in_shards() {
    // The heads of that one would end within a block of its weights.
    check_each(
        MODELS.map(Fixture::tiny).into_iter().filter(|it| it.name != "fp8-block-128-moe"),
        |fixture| {
            check_adapter_invariance(&deterministic(), &Shards(deterministic(), 2), fixture);
        },
    );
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
