//! LoRA adapters.

use baton_conformance::*;

use crate::{Cpu, shards::Shards};

#[test]
fn every_adapter_agrees_with_peft() {
    let mut count = 0;
    for fixture in AdapterFixture::all() {
        let accuracy = check_adapter_reference(&Cpu::default(), &fixture);
        println!("{}: {accuracy:?}", fixture.adapted.name);
        count += 1;
    }
    assert!(count >= 30, "only {count} adapters were found");
}

fn every_model() -> impl Iterator<Item = Fixture> {
    let others = [Fixture::tiny("ragged")];
    Fixture::all_tiny().chain(Fixture::all_latent()).chain(Fixture::all_fp8()).chain(others)
}

#[test]
fn a_row_has_the_same_bits_beside_any_adapters() {
    let cpu = Cpu::default();
    for fixture in every_model().chain([Fixture::tiny("fp8-block-128-latent")]) {
        check_adapter_invariance(&cpu, &cpu, &fixture);
    }
}

#[test]
fn an_adapter_has_the_same_bits_in_shards() {
    for fixture in every_model() {
        let sizes = fixture.model.decoder.shard_counts(|_| Ok(()));
        let size = sizes[1..].iter().take(2).next_back().unwrap();
        check_adapter_invariance(&Cpu::default(), &Shards(*size), &fixture);
    }
}

#[test]
fn an_adapter_that_is_unloaded_takes_no_memory() {
    check_unloaded_adapter_is_freed(&Cpu::default(), &Fixture::tiny("llama"));
    check_unloaded_adapter_is_freed(&Shards(2), &Fixture::tiny("llama"));
}
