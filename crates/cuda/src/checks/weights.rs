//! New weights and sleep.

use baton_conformance::{
    Backend, DraftBackend, DraftFixture, Fixture, Limits, Precision, ReloadBackend,
    check_draft_logits, check_new_weights, check_sleep, engine, greedy, save_checkpoint,
};
use baton_core::PageId;
use baton_engine::{Executor, ExecutorConfig, MemoryPart, SleepLevel, StagedWeights};
use baton_model::{Block, DraftModel, KvScales, Model, Op};

use super::{
    executor::{Cuda, check_each, deterministic, fp8, portable},
    shards::Shards,
};
use crate::{
    CudaExecutor,
    runtime::{Asleep, Buffer, Gpu, Ledger, Stream},
    stage_weights,
};

impl ReloadBackend for Cuda {
    fn stage(&self, model: &Model) -> StagedWeights {
        stage_weights(model, None, 1)
    }
}

impl ReloadBackend for Shards {
    fn stage(&self, model: &Model) -> StagedWeights {
        stage_weights(model, None, self.1)
    }
}

fn check(backend: &impl ReloadBackend, fixtures: impl IntoIterator<Item = Fixture>) {
    check_each(fixtures, |fixture| {
        check_new_weights(backend, fixture);
        check_sleep(backend, fixture);
    });
}

#[test]
fn tiny_models_take_new_weights_and_wake() {
    check(&deterministic(), Fixture::all_tiny());
}

#[test]
fn tiny_latent_models_take_new_weights_and_wake() {
    check(&deterministic(), Fixture::all_latent());
}

#[test]
fn tiny_quantized_models_take_new_weights_and_wake() {
    check(&deterministic(), Fixture::all_packed().chain(Fixture::all_fp8()));
}

#[test]
fn tiny_models_take_new_weights_in_fp8_and_on_portable_kernels() {
    check(&fp8(), [Fixture::tiny("gemma4")]);
    check(&portable(), [Fixture::tiny("qwen3-moe")]);
}

#[test]
fn tiny_shards_take_new_weights_and_wake() {
    check(&Shards(deterministic(), 2), ["llama", "qwen3-moe", "qwen3.5"].map(Fixture::tiny));
}

/// Unlike a tiny model's, its matrices are large enough to sleep.
#[test]
fn smollm2_takes_new_weights_and_wakes() {
    check(&deterministic(), [Fixture::smollm2()]);
}

/// Its executors start with other norms and scales, and get the right ones while they sleep.
struct Updated(Cuda);

impl Backend for Updated {
    type Executor = CudaExecutor;

    fn precision(&self) -> Precision {
        self.0.precision()
    }

    fn build(&self, model: &Model, config: &ExecutorConfig) -> CudaExecutor {
        self.0.build(model, config)
    }

    fn poison(&self, executor: &mut CudaExecutor) {
        self.0.poison(executor);
    }

    fn read_page(&self, executor: &mut CudaExecutor, page: PageId) -> Vec<u8> {
        self.0.read_page(executor, page)
    }
}

impl DraftBackend for Updated {
    fn build_with_drafter(
        &self,
        model: &Model,
        drafter: &DraftModel,
        config: &ExecutorConfig,
    ) -> CudaExecutor {
        let (mut first, mut first_drafter) = (model.clone(), drafter.clone());
        for decoder in [&mut first.decoder, &mut first_drafter.decoder] {
            decoder.head.norm.scale *= 2.0;
            decoder.blocks.iter_mut().for_each(|block| block.branch_scale *= 0.5);
        }
        let mut executor = self.0.build_with_drafter(&first, &first_drafter, config);
        executor.sleep(SleepLevel::DiscardWeights).unwrap();
        let staged = executor.check_weights(stage_weights(model, Some(drafter), 1)).unwrap();
        executor.replace_weights(staged).unwrap();
        executor.wake(MemoryPart::KvCache).unwrap();
        executor
    }

    fn draft_logits(&self, executor: &mut CudaExecutor, rows: usize) -> Vec<f32> {
        self.0.draft_logits(executor, rows)
    }
}

#[test]
fn tiny_drafters_take_new_weights() {
    for name in ["llama-eagle3", "llama-draft-model", "glm-4-moe-mtp"] {
        check_draft_logits(&Updated(deterministic()), &DraftFixture::tiny(name));
    }
}

#[test]
fn tiny_weights_that_cannot_take_the_place_of_the_served_ones_are_refused() {
    let fixture = Fixture::tiny("qwen2");
    let changed = |change: fn(&mut baton_model::Attention)| {
        let mut model = fixture.model.clone();
        for Block { branch, .. } in &mut model.decoder.blocks {
            if let Op::Attention(attention) = &mut branch.op {
                change(attention);
            }
        }
        model
    };
    let mut engine = engine(&fp8(), &fixture.model, Limits::new(2, 32, 64));
    let request = || vec![greedy(&fixture.excerpt(0, 20), 4)];
    let want = engine.complete(request()).unwrap();
    let scaled = changed(|it| it.kv.as_mut().unwrap().scales = Some(KvScales { k: 2.0, v: 2.0 }));
    for (model, why) in [
        (changed(|it| it.o.bias = it.q.bias.clone()), "do not fit the places"),
        (scaled, "scales of keys and values"),
    ] {
        let refusal = engine.check_weights(fp8().stage(&model)).err().unwrap().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
    let folder = tempfile::tempdir().unwrap();
    save_checkpoint(&fixture.folder, folder.path(), 1);
    engine.check_weights(fp8().stage(&Model::open(folder.path()).unwrap())).unwrap();
    assert!(engine.complete(request()).unwrap() == want, "checking weights changed them");
}

#[test]
fn memory_goes_back_to_the_driver_and_returns_to_its_addresses() {
    const BYTES: usize = 3 << 20;
    let gpu = Gpu::open(0).unwrap();
    let (stream, mut ledger) = (Stream::new(&gpu).unwrap(), Ledger::default());
    let make = |asleep| ledger.record(|| Buffer::sleeping_as(&gpu, BYTES, asleep)).unwrap();
    let buffers = [Asleep::Saved, Asleep::Zeroed, Asleep::Resident].map(make);
    buffers.iter().for_each(|buffer| buffer.fill(&stream, 7).unwrap());
    let last = |buffer: &Buffer| buffer.read::<u8>(&stream, BYTES - 1, 1).unwrap()[0];
    // The second sleep must not save over what the first has.
    for _ in 0..2 {
        ledger.sleep(&stream, true).unwrap();
    }
    assert_eq!(last(&buffers[2]), 7);
    for _ in 0..2 {
        ledger.wake(&stream).unwrap();
        assert_eq!(buffers.each_ref().map(last), [7, 0, 7]);
    }
}
