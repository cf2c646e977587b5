//! Tensor parallelism.

use baton_conformance::*;
use baton_core::PageId;
use baton_cpu::CpuExecutor;
use baton_engine::{Executor, ExecutorConfig, ShardedExecutor};
use baton_model::{DraftModel, Model};

use crate::Cpu;

/// With this many shards.
pub struct Shards(pub usize);

impl Backend for Shards {
    type Executor = ShardedExecutor<CpuExecutor>;

    fn precision(&self) -> Precision {
        Precision::Float32
    }

    fn build(&self, model: &Model, config: &ExecutorConfig) -> Self::Executor {
        CpuExecutor::sharded(model, None, config, &Cpu::default().0, self.0).unwrap()
    }

    fn poison(&self, executor: &mut Self::Executor) {
        let poison = |shard: &mut CpuExecutor| {
            shard.poison();
            Ok(())
        };
        executor.on_each(poison).unwrap();
    }

    fn read_page(&self, executor: &mut Self::Executor, page: PageId) -> Vec<u8> {
        executor.on_each(move |shard| Ok(shard.page_bytes(page).to_vec())).unwrap().concat()
    }
}

impl DraftBackend for Shards {
    fn build_with_drafter(
        &self,
        model: &Model,
        drafter: &DraftModel,
        config: &ExecutorConfig,
    ) -> Self::Executor {
        CpuExecutor::sharded(model, Some(drafter), config, &Cpu::default().0, self.0).unwrap()
    }

    fn draft_logits(&self, executor: &mut Self::Executor, _rows: usize) -> Vec<f32> {
        executor.on_each(|shard| Ok(shard.draft_logits().to_vec())).unwrap().concat()
    }
}

#[test]
fn the_first_shard_drafts_for_all() {
    for fixture in
        DraftFixture::all().chain(DraftFixture::all_hybrid()).chain(DraftFixture::all_latent())
    {
        check_drafter(&Shards(2), &fixture);
    }
}

#[test]
fn every_model_has_the_same_bits_and_pages_at_every_size() {
    for fixture in Fixture::all_tiny()
        .chain(Fixture::all_latent())
        .chain(Fixture::all_fp8())
        .chain([Fixture::tiny("ragged")])
    {
        let sizes = fixture.model.decoder.shard_counts(|_| Ok(()));
        assert!(sizes.len() > 1, "{} cannot be split", fixture.name);
        for &size in sizes[1..].iter().take(2) {
            check_shards(&Cpu::default(), &Shards(size), &fixture);
        }
    }
}

#[test]
fn eight_shards_have_the_same_bits() {
    for name in ["gpt-oss-mxfp4", "qwen3-next", "gemma4-moe"] {
        check_shards(&Cpu::default(), &Shards(8), &Fixture::tiny(name));
    }
}

#[test]
fn shards_verify_trees_and_resume_from_snapshots() {
    for name in ["gemma4-moe", "gemma4-small", "qwen3.5"] {
        check_trees(&Shards(2), &Fixture::tiny(name), 48);
    }
    check_speculation(&Shards(2), &Fixture::tiny("qwen3-moe"));
    check_states(&Shards(2), &Fixture::tiny("nemotron-h"));
    check_masks(&Shards(2), &Fixture::tiny("llama"));
}

#[test]
fn a_shard_holds_only_its_part_of_a_page() {
    let (model, limits) = (Fixture::tiny("llama").model, Limits::new(1, 16, 16));
    let mut shards = executor(&Shards(2), &model, limits);
    let whole = shards.page_store().unwrap().layout().page_bytes();
    let held = shards.on_each(|shard| Ok(shard.page_bytes(PageId(0)).len())).unwrap();
    assert_eq!(held, [whole / 2; 2]);
}

#[test]
fn a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do() {
    let (model, config) = (Fixture::tiny("llama3").model, Limits::new(1, 16, 16).executor_config());
    let refusal = |size| {
        CpuExecutor::sharded(&model, None, &config, &Cpu::default().0, size).err().unwrap().0
    };
    assert!(refusal(4).ends_with("it has 6 attention heads; the sizes that work are 1, 2, 6"));
    assert!(refusal(3).contains("it has 2 KV heads"));
    assert!(refusal(12).contains("at most 8 shards"));
}
