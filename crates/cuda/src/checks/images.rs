//! Towers, and images in the decoder.

use std::panic::{AssertUnwindSafe, catch_unwind};

use baton_conformance::{self as conformance, Backend, ImageFixture, Precision};
use baton_core::PageId;
use baton_cpu::{CpuExecutor, CpuOptions};
use baton_engine::{Executor, ExecutorConfig, MemoryPart, SleepLevel};
use baton_model::{Model, TowerLayers};

use super::{
    executor::{Cuda, deterministic, fp8, portable},
    shards::Shards,
};
use crate::{CudaExecutor, stage_weights};

/// Its towers are held to `transformers` in float32, so they stand in for that.
struct Cpu;

impl Backend for Cpu {
    type Executor = CpuExecutor;

    fn precision(&self) -> Precision {
        Precision::Float32
    }

    fn build(&self, model: &Model, config: &ExecutorConfig) -> CpuExecutor {
        CpuExecutor::with_drafter(model, None, config, &CpuOptions::default()).unwrap()
    }

    fn poison(&self, executor: &mut CpuExecutor) {
        executor.poison();
    }

    fn read_page(&self, executor: &mut CpuExecutor, page: PageId) -> Vec<u8> {
        executor.page_bytes(page).to_vec()
    }
}

/// Goes on after a failure, so that one run names every model that fails.
fn check_each(fixtures: impl IntoIterator<Item = ImageFixture>, check: impl Fn(&ImageFixture)) {
    let fails = |fixture: &ImageFixture| catch_unwind(AssertUnwindSafe(|| check(fixture))).is_err();
    let failed: Vec<_> = fixtures.into_iter().filter(fails).map(|fixture| fixture.name).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

#[test]
fn tiny_towers_are_as_close_to_float32_as_transformers() {
    check_each(ImageFixture::all_tiny(), |fixture| {
        let exact = fixture.embeddings(&Cpu);
        for backend in [deterministic(), portable()] {
            conformance::check_tower_reference(&backend, fixture, &exact);
        }
    });
}

#[test]
fn answers_about_images_agree_with_transformers() {
    check_each(ImageFixture::all_tiny(), |x| {
        conformance::check_image_reference(&deterministic(), x)
    });
}

#[test]
fn answers_about_images_agree_with_transformers_on_portable_kernels() {
    check_each(ImageFixture::all_tiny(), |x| conformance::check_image_reference(&portable(), x));
}

fn check_invariance(names: &[&str]) {
    let fixtures = names.iter().map(|name| ImageFixture::tiny(name));
    check_each(fixtures, |fixture| conformance::check_image_invariance(&deterministic(), fixture));
}

#[test]
fn scheduling_changes_no_bit_of_deep_stacks() {
    check_invariance(&["qwen3-vl", "qwen3-vl-moe"]);
}

#[test]
fn scheduling_changes_no_bit_of_images_in_a_state() {
    check_invariance(&["qwen3.5"]);
}

#[test]
fn scheduling_changes_no_bit_of_two_way_images() {
    check_invariance(&["gemma3", "gemma4"]);
}

#[test]
fn scheduling_changes_no_bit_of_other_images() {
    check_invariance(&["smolvlm", "gemma4-small", "gemma4-unified"]);
}

#[test]
fn images_give_the_same_bits_on_portable_kernels() {
    let fixtures = ["qwen3-vl", "gemma4"].map(ImageFixture::tiny);
    check_each(fixtures, |fixture| conformance::check_image_invariance(&portable(), fixture));
}

#[test]
fn images_give_the_same_bits_on_shards() {
    check_each(ImageFixture::all_tiny(), |fixture| {
        conformance::check_image_shards(&deterministic(), &Shards(deterministic(), 2), fixture);
    });
}

#[test]
fn a_tower_changes_no_bit_of_plain_text() {
    check_each(ImageFixture::all_tiny(), |fixture| {
        conformance::check_text_ignores_the_tower(&deterministic(), fixture);
    });
}

/// Its executors start with two of the tower's blocks swapped. They get the right weights while they sleep,
/// and then sleep again.
struct Updated(Cuda);

impl Backend for Updated {
    type Executor = CudaExecutor;

    fn precision(&self) -> Precision {
        self.0.precision()
    }

    fn build(&self, model: &Model, config: &ExecutorConfig) -> CudaExecutor {
        let mut first = model.clone();
        match &mut first.vision.as_mut().unwrap().tower.sections[0].layers {
            TowerLayers::Encoder(encoder) => encoder.blocks.swap(0, 2),
            TowerLayers::Branches(branches) => branches.swap(0, 2),
        }
        let mut executor = self.0.build(&first, config);
        executor.sleep(SleepLevel::DiscardWeights).unwrap();
        let staged = executor.check_weights(stage_weights(model, None, 1)).unwrap();
        executor.replace_weights(staged).unwrap();
        executor.wake(MemoryPart::KvCache).unwrap();
        executor.sleep(SleepLevel::OffloadWeights).unwrap();
        executor.wake(MemoryPart::Weights).unwrap();
        executor.wake(MemoryPart::KvCache).unwrap();
        executor
    }

    fn poison(&self, executor: &mut CudaExecutor) {
        self.0.poison(executor);
    }

    fn read_page(&self, executor: &mut CudaExecutor, page: PageId) -> Vec<u8> {
        self.0.read_page(executor, page)
    }
}

#[test]
fn towers_take_new_weights_and_wake() {
    check_each(["qwen3.5", "gemma4-small"].map(ImageFixture::tiny), |fixture| {
        let updated = Updated(deterministic());
        assert!(fixture.embeddings(&updated) == fixture.embeddings(&deterministic()));
        conformance::check_image_reference(&updated, fixture);
    });
}

fn check_shape(name: &str) {
    let fixture = ImageFixture::shape(name);
    for backend in [deterministic(), portable()] {
        conformance::check_tower_reference(&backend, &fixture, &fixture.recorded_embeddings());
        conformance::check_image_reference(&backend, &fixture);
    }
    // Towers stay in bf16.
    assert!(fixture.embeddings(&Updated(fp8())) == fixture.embeddings(&deterministic()));
}

#[test]
fn qwen_tower_agrees_with_transformers() {
    check_shape("qwen-tower");
}

#[test]
fn gemma_tower_agrees_with_transformers() {
    check_shape("gemma-tower");
}
