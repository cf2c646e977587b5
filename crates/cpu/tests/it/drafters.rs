//! Model drafters on the CPU.

use baton_conformance::*;
use baton_cpu::{CpuExecutor, KvDType};
use baton_engine::ExecutorConfig;
use baton_model::{DraftModel, InputJoin, Model, StateInput};

use crate::Cpu;

impl DraftBackend for Cpu {
    fn build_with_drafter(
        &self,
        model: &Model,
        drafter: &DraftModel,
        config: &ExecutorConfig,
    ) -> CpuExecutor {
        CpuExecutor::with_drafter(model, Some(drafter), config, &self.0).unwrap()
    }

    fn draft_logits(&self, executor: &mut CpuExecutor, _rows: usize) -> Vec<f32> {
        executor.draft_logits().to_vec()
    }
}

#[test]
fn mimo_agrees_with_transformers_as_a_target() {
    check_reference(&Cpu::default(), &Fixture::tiny("mimo"));
}

#[test]
fn every_drafter_agrees_with_pytorch_and_follows_its_sequences() {
    for fixture in
        DraftFixture::all().chain(DraftFixture::all_hybrid()).chain(DraftFixture::all_latent())
    {
        let exact = check_drafter(&Cpu::default(), &fixture);
        let rounded = check_draft_logits(&Cpu::new(KvDType::Bf16), &fixture);
        println!("{}: {exact:?}; with bf16 KV {rounded:?}", fixture.name);
    }
}

/// Against the bf16 bar, since what misses that misses the float32 one too.
#[test]
fn the_reference_notices_each_wrong_option() {
    type Change = fn(&mut StateInput);
    let changes: [(&str, Change); 12] = [
        ("mimo-mtp", |x| x.zero_first_token = false),
        ("mimo-mtp", |x| x.next_state_normed = false),
        ("mimo-mtp", |x| x.taps[0] -= 1),
        ("qwen3.5-mtp", |x| x.tap_norm = None),
        ("qwen3.5-mtp", |x| x.next_state_normed = false),
        ("nemotron-h-mtp", |x| std::mem::swap(&mut x.token_norm, &mut x.state_norm)),
        ("deepseek-v3-mtp", |x| x.zero_first_token = false),
        ("deepseek-v3-mtp", |x| x.tap_norm = None),
        ("mimo-eagle3", |x| x.next_state_normed = true),
        ("mimo-eagle3", |x| x.taps[2] += 1),
        ("mimo-eagle3", |x| std::mem::swap(&mut x.token_norm, &mut x.state_norm)),
        ("llama-eagle3", |x| x.join = InputJoin::Attention { normed_residual: false }),
    ];
    for (index, (name, change)) in changes.into_iter().enumerate() {
        let mut fixture = DraftFixture::tiny(name);
        change(fixture.drafter.states.as_mut().unwrap());
        let (error, bar) = measure_draft_logits(&Cpu::new(KvDType::Bf16), &fixture);
        assert!(!error.meets(bar), "change {index} of {name} gives only {error:?}");
    }
}
