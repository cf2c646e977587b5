//! Tensor parallelism, with every shard on one card.

use std::{env, process::Command};

use baton_conformance::{
    Backend, DraftBackend, DraftFixture, Fixture, Precision, check_drafter, check_invariance,
    check_masks, check_reference, check_shards, check_speculation, check_states, check_trees,
    engine, mixed_answers,
};
use baton_core::{BatchExecutionDescriptor, PageId, Shard};
use baton_engine::{Executor, ExecutorConfig, ShardLink, ShardedExecutor};
use baton_model::{DraftModel, Model};

use super::executor::{Cuda, check_each, deterministic, fp8, portable};
use crate::{
    CudaExecutor, CudaOptions,
    collective::{self, Transport},
    executor::Seat,
    fit,
    runtime::{Gpu, Stream},
};

/// With this many shards.
pub struct Shards(pub Cuda, pub usize);

impl Shards {
    fn on_each<T: Send + 'static>(
        &self,
        executor: &mut ShardedExecutor<CudaExecutor>,
        call: impl Fn(Cuda, &mut CudaExecutor) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        let options = self.0.0.clone();
        let bound = move |shard: &mut CudaExecutor| {
            shard.stream.gpu().bind()?;
            Ok(call(Cuda(options.clone()), shard))
        };
        executor.on_each(bound).unwrap()
    }
}

impl Backend for Shards {
    type Executor = ShardedExecutor<CudaExecutor>;

    fn precision(&self) -> Precision {
        Precision::Bf16
    }

    fn build(&self, model: &Model, config: &ExecutorConfig) -> Self::Executor {
        CudaExecutor::sharded(model, None, config, &self.0.0, &vec![0; self.1]).unwrap()
    }

    fn poison(&self, executor: &mut Self::Executor) {
        self.on_each(executor, |cuda, shard| cuda.poison(shard));
    }

    fn read_page(&self, executor: &mut Self::Executor, page: PageId) -> Vec<u8> {
        self.on_each(executor, move |cuda, shard| cuda.read_page(shard, page)).concat()
    }
}

impl DraftBackend for Shards {
    fn build_with_drafter(
        &self,
        model: &Model,
        drafter: &DraftModel,
        config: &ExecutorConfig,
    ) -> Self::Executor {
        CudaExecutor::sharded(model, Some(drafter), config, &self.0.0, &vec![0; self.1]).unwrap()
    }

    fn draft_logits(&self, executor: &mut Self::Executor, rows: usize) -> Vec<f32> {
        let of_shard = move |cuda: Cuda, shard: &mut CudaExecutor| {
            shard.drafter.is_some().then(|| cuda.draft_logits(shard, rows))
        };
        self.on_each(executor, of_shard).swap_remove(0).unwrap()
    }
}

/// At the two smallest sizes above 1 that each model has.
fn check_sizes(backend: fn() -> Cuda, fixtures: impl IntoIterator<Item = Fixture>) {
    check_each(fixtures, |fixture| {
        for size in
            fit::shard_counts(&fixture.model.decoder, &backend().0).into_iter().skip(1).take(2)
        {
            check_shards(&backend(), &Shards(backend(), size), fixture);
            println!("{}: {size} shards have the bits of one", fixture.name);
        }
    });
}

#[test]
fn tiny_models_have_the_same_bits_and_pages_at_every_size() {
    check_sizes(
        deterministic,
        Fixture::all_tiny().chain(Fixture::all_latent()).chain(Fixture::all_fp8()),
    );
}

#[test]
fn shards_have_the_same_bits_in_fp8() {
    check_sizes(fp8, ["qwen3", "qwen3-moe"].map(Fixture::tiny));
}

#[test]
fn llama_8b_has_the_same_bits_and_pages_at_every_size() {
    check_sizes(deterministic, [Fixture::shape("llama-8b")]);
}

/// Their bits are cuBLASLt's, which may depend on a shard's sizes.
#[test]
fn shards_agree_with_transformers_on_portable_kernels() {
    check_reference(&Shards(portable(), 2), &Fixture::tiny("qwen3-moe"));
}

#[test]
fn shards_are_invariant() {
    check_invariance(&Shards(deterministic(), 2), &Fixture::tiny("qwen3-moe"));
    check_masks(&Shards(deterministic(), 2), &Fixture::tiny("llama"));
}

#[test]
fn shards_verify_trees_and_resume_from_snapshots() {
    let shards = Shards(deterministic(), 2);
    check_trees(&shards, &Fixture::tiny("gemma4-moe"), 48);
    check_speculation(&shards, &Fixture::tiny("llama"));
    check_states(&shards, &Fixture::tiny("nemotron-h"));
}

#[test]
fn the_first_shard_drafts_for_all() {
    for name in ["llama-eagle3", "qwen3.5-mtp"] {
        check_drafter(&Shards(deterministic(), 2), &DraftFixture::tiny(name));
    }
}

/// It ruins the CUDA context, as the checks of faults do.
#[test]
fn a_shard_that_sends_nothing_fails_the_step() {
    let (fixture, limits) = (Fixture::tiny("llama"), baton_conformance::Limits::new(1, 16, 16));
    let mut shards =
        baton_conformance::executor(&Shards(deterministic(), 2), &fixture.model, limits);
    let plan = baton_conformance::plan(&mut [baton_conformance::Sequence::new(0, [0], vec![5, 6])]);
    let descriptor = BatchExecutionDescriptor::eager(plan.shape());
    let failed = shards.on_each(move |shard| {
        if shard.link.shard.index == 0 {
            // It no longer waits for the other's thread, so only its kernels can notice.
            shard.link = ShardLink::alone(shard.link.shard);
            let captured = shard
                .graphs
                .keys()
                .find(|x| x.num_tokens >= descriptor.num_tokens && x.uniform_token_count.is_none());
            shard.forward(&plan, *captured.unwrap())?;
            shard.sample(&[])?;
            shard.collect()?;
        }
        Ok(())
    });
    assert!(failed.unwrap_err().0.contains("shard 0: the CUDA driver failed"));
}

/// NCCL takes a card only once in a process, so each shard is a process here. They run the same requests,
/// and so the same steps.
#[test]
fn shards_have_the_same_bits_by_nccl() {
    const TEST: &str = "checks::shards::shards_have_the_same_bits_by_nccl";
    let Ok(place) = env::var("BATON_TEST_SHARD") else {
        Gpu::open(0).unwrap();
        let names = ["olmo3", "qwen3.5-moe", "deepseek-v3", "gpt-oss-mxfp4"];
        for (name, count) in names.into_iter().flat_map(|name| [(name, 2), (name, 4)]) {
            let id = collective::new_id().unwrap().map(|byte| byte.to_string()).join(" ");
            let start = |index| {
                let mut command = Command::new(env::current_exe().unwrap());
                command.args(["--exact", TEST]).env("NCCL_HOSTID", format!("shard-{index}"));
                command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
                command
                    .env("BATON_TEST_SHARD", format!("{name} {index} {count} {id}"))
                    .spawn()
                    .unwrap()
            };
            let ends: Vec<_> = Vec::from_iter((0..count).map(start))
                .iter_mut()
                .map(|x| x.wait().unwrap())
                .collect();
            assert!(ends.iter().all(|end| end.success()), "{name} in {count} shards");
            println!("{name}: {count} shards have the bits of one by NCCL");
        }
        return;
    };
    let words = Vec::from_iter(place.split(' '));
    let shard = Shard { index: words[1].parse().unwrap(), count: words[2].parse().unwrap() };
    let id = std::array::from_fn(|at| words[3 + at].parse().unwrap());
    let fixture = Fixture::tiny(words[0]);
    let want = mixed_answers(&fixture, |limits| engine(&deterministic(), &fixture.model, limits));
    let got = mixed_answers(&fixture, |limits| {
        let limits = baton_conformance::Limits { pool_tokens: 4096, ..limits };
        let (link, stream) =
            (ShardLink::alone(shard), Stream::new(&Gpu::open(0).unwrap()).unwrap());
        let seat = Seat { link, transport: Transport::Nccl(id), ordinals: vec![0], stream };
        let options = CudaOptions { dependent_launch: false, ..deterministic().0 };
        let built =
            CudaExecutor::in_seat(&fixture.model, None, &limits.executor_config(), &options, seat);
        limits.engine_over(built.unwrap(), &fixture.model)
    });
    assert!(got == want);
}
