//! New weights and sleep.

use baton_conformance::*;
use baton_cpu::stage_weights;
use baton_engine::StagedWeights;
use baton_model::Model;

use crate::Cpu;
use crate::shards::Shards;

impl ReloadBackend for Cpu {
    fn stage(&self, model: &Model) -> StagedWeights {
        stage_weights(model, None, &self.0, 1).unwrap()
    }
}

impl ReloadBackend for Shards {
    fn stage(&self, model: &Model) -> StagedWeights {
        stage_weights(model, None, &Cpu::default().0, self.0).unwrap()
    }
}

fn check(backend: &impl ReloadBackend, fixture: &Fixture) {
    check_new_weights(backend, fixture);
    check_sleep(backend, fixture);
}

#[test]
fn every_model_takes_new_weights_and_wakes_with_a_fresh_starts_bits() {
    let fixtures = Fixture::all_tiny().chain(Fixture::all_latent()).chain(Fixture::all_fp8());
    fixtures.for_each(|fixture| check(&Cpu::default(), &fixture));
}

#[test]
fn shards_do_too() {
    for name in ["llama", "qwen3-moe", "qwen3.5", "deepseek-v3"] {
        check(&Shards(2), &Fixture::tiny(name));
    }
}
