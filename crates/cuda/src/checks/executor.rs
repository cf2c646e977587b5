//! The conformance suite, on the whole executor.

use std::panic::{AssertUnwindSafe, catch_unwind};

use baton_conformance::{self as conformance, Backend, Fixture, Precision};
use baton_core::PageId;
use baton_engine::ExecutorConfig;
use baton_model::{Block, HeadNorm, KvScales, Model, Op};

use super::NAN_BYTE;
use crate::{CudaError, CudaExecutor, CudaOptions, Fp8, layers::Network};

pub struct Cuda(pub CudaOptions);

impl Backend for Cuda {
    type Executor = CudaExecutor;

    fn precision(&self) -> Precision {
        Precision::Bf16
    }

    fn build(&self, model: &Model, config: &ExecutorConfig) -> CudaExecutor {
        CudaExecutor::new(model, config, &self.0).unwrap()
    }

    fn takes_branches(&self, fixture: &Fixture) -> bool {
        !fixture.has_state() && fixture.model.decoder.latents().next().is_none()
    }

    fn poison(&self, executor: &mut CudaExecutor) {
        let Network { scratch, gemm, .. } = &executor.network;
        let converted = gemm.converter.as_ref().map(|converter| &converter.converted);
        for buffer in scratch.all_activations().chain(converted).chain([&*executor.pool.buffer]) {
            buffer.fill(&executor.stream, NAN_BYTE).unwrap();
        }
        // Pages are imported on another stream.
        executor.stream.wait().unwrap();
    }

    fn read_page(&self, executor: &mut CudaExecutor, page: PageId) -> Vec<u8> {
        let pool = &executor.pool;
        let read = |plane| {
            pool.buffer.read(
                &executor.stream,
                pool.offset(plane, page.0 as usize),
                pool.plane_bytes,
            )
        };
        (0..pool.planes).flat_map(|plane| read(plane).unwrap()).collect()
    }
}

pub fn deterministic() -> Cuda {
    Cuda(CudaOptions { deterministic: true, ..CudaOptions::default() })
}

fn free() -> Cuda {
    Cuda(CudaOptions { deterministic: false, ..CudaOptions::default() })
}

pub fn portable() -> Cuda {
    Cuda(CudaOptions { portable_kernels: true, dependent_launch: false, ..deterministic().0 })
}

pub fn fp8() -> Cuda {
    Cuda(CudaOptions { fp8: Fp8 { weights: true, kv: true }, ..CudaOptions::default() })
}

pub fn check_accuracy(fixture: &Fixture) {
    let backends = [deterministic(), free(), portable()];
    for (name, backend) in ["deterministic", "free", "portable"].into_iter().zip(backends) {
        let accuracy = conformance::check_reference(&backend, fixture);
        println!(
            "{} {name}: {accuracy:.4?}; transformers: {:.4?}",
            fixture.name, fixture.reference.bf16
        );
    }
}

/// Between them they have every op, shared KV, and both sizes of wide heads.
pub const GEMMAS: [&str; 3] = ["gemma4", "gemma4-moe", "gemma4-small"];

/// Goes on after a failure, so that one run names every model that fails.
pub fn check_each(fixtures: impl IntoIterator<Item = Fixture>, check: impl Fn(&Fixture)) {
    let fails = |fixture: &Fixture| catch_unwind(AssertUnwindSafe(|| check(fixture))).is_err();
    let failed: Vec<_> = fixtures.into_iter().filter(fails).map(|fixture| fixture.name).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

#[test]
fn tiny_models_agree_with_transformers() {
    check_each(Fixture::all_tiny(), check_accuracy);
}

#[test]
fn tiny_models_are_invariant() {
    check_each(Fixture::all_tiny(), |x| conformance::check_invariance(&deterministic(), x));
}

#[test]
fn tiny_models_are_invariant_on_portable_kernels() {
    let fixtures = ["qwen3-moe", "gemma4", "gemma4-moe"].map(Fixture::tiny);
    check_each(fixtures, |fixture| conformance::check_invariance(&portable(), fixture));
}

#[test]
fn tiny_windows_never_read_a_freed_page() {
    check_each(Fixture::all_tiny(), |fixture| {
        conformance::check_pages_outside_windows_are_ignored(&deterministic(), fixture);
    });
}

#[test]
fn tiny_models_go_on_from_pages_that_were_handed_off() {
    check_each(Fixture::all_tiny(), |x| conformance::check_hand_off(&deterministic(), x));
}

#[test]
fn tiny_graphs_match_eager() {
    check_each(["llama", "qwen3-moe", "olmo3"].into_iter().chain(GEMMAS).map(Fixture::tiny), |x| {
        conformance::check_graphs_match_eager(&deterministic(), x, 20, 64);
    });
}

#[test]
fn tiny_padding_and_stale_memory_leave_no_trace() {
    let names = ["llama", "qwen3", "qwen3-moe", "olmo3"].into_iter().chain(GEMMAS);
    check_each(names.map(Fixture::tiny), |fixture| {
        for backend in [deterministic(), portable()] {
            conformance::check_padding_is_inert(&backend, fixture);
            conformance::check_unwritten_kv_is_ignored(&backend, fixture);
        }
    });
}

#[test]
fn tiny_sampling_holds_at_its_edges() {
    conformance::check_extreme_sampling(&deterministic(), &Fixture::tiny("llama"));
    conformance::check_masks(&deterministic(), &Fixture::tiny("llama"));
}

#[test]
fn too_little_memory_is_refused_with_a_remedy() {
    let model = Fixture::tiny("llama").model;
    let build = |kv_cache_tokens, memory_utilization| {
        let config = ExecutorConfig {
            kv_cache_tokens,
            ..conformance::Limits::new(4, 64, 64).executor_config()
        };
        let options = CudaOptions { memory_utilization, ..CudaOptions::default() };
        CudaExecutor::new(&model, &config, &options).err()
    };
    assert!(matches!(build(Some(1 << 34), 0.9), Some(CudaError::OutOfMemory { .. })));
    assert!(matches!(build(None, 0.001), Some(CudaError::NoRoomForKv { .. })));
}

#[test]
fn smollm2_agrees_with_transformers() {
    check_accuracy(&Fixture::smollm2());
}

#[test]
fn smollm2_is_invariant() {
    conformance::check_invariance(&deterministic(), &Fixture::smollm2());
}

#[test]
fn smollm2_graphs_match_eager() {
    conformance::check_graphs_match_eager(&deterministic(), &Fixture::smollm2(), 256, 512);
}

#[test]
fn llama_8b_agrees_with_transformers() {
    check_accuracy(&Fixture::shape("llama-8b"));
}

#[test]
fn llama_8b_is_invariant() {
    conformance::check_invariance(&deterministic(), &Fixture::shape("llama-8b"));
}

#[test]
fn llama_8b_graphs_match_eager() {
    conformance::check_graphs_match_eager(&deterministic(), &Fixture::shape("llama-8b"), 256, 512);
}

#[test]
fn gemma_26b_agrees_with_transformers() {
    check_accuracy(&Fixture::shape("gemma-26b"));
}

#[test]
fn gemma_26b_is_invariant() {
    conformance::check_invariance(&deterministic(), &Fixture::shape("gemma-26b"));
}

#[test]
fn gpt_oss_20b_agrees_with_transformers() {
    check_accuracy(&Fixture::shape("gpt-oss-20b"));
}

#[test]
fn gpt_oss_20b_is_invariant() {
    conformance::check_invariance(&deterministic(), &Fixture::shape("gpt-oss-20b"));
}

#[test]
fn tiny_fp8_steps_are_invariant_and_padding_is_inert() {
    check_each(["qwen3", "gemma4"].map(Fixture::tiny), |fixture| {
        conformance::check_graphs_match_eager(&fp8(), fixture, 8, 32);
        conformance::check_padding_is_inert(&fp8(), fixture);
        conformance::check_unwritten_kv_is_ignored(&fp8(), fixture);
    });
}

/// Keys and values are made far too large for FP8, in a way that changes no result. Since the factor
/// is a power of two, scales that undo it must give back the very same bits.
#[test]
fn tiny_fp8_kv_is_stored_with_the_checkpoints_scales() {
    const FACTOR: f32 = 4096.0;
    let error_with = |factor: f32, scales| {
        let mut fixture = Fixture::tiny("gemma4");
        for Block { branch, .. } in &mut fixture.model.decoder.blocks {
            let Op::Attention(attention) = &mut branch.op else { continue };
            let kv = attention.kv.as_mut().unwrap();
            for norm in [&mut kv.k_norm, &mut kv.v_norm] {
                let Some(HeadNorm::EachHead(norm)) = norm else { panic!("Gemma 4 norms both") };
                norm.scale *= factor;
            }
            kv.scales = scales;
            attention.scale /= factor;
            branch.post.as_mut().unwrap().eps *= factor * factor;
        }
        let backend =
            Cuda(CudaOptions { fp8: Fp8 { weights: false, kv: true }, ..Default::default() });
        conformance::measure_accuracy(&backend, &fixture).mean_error
    };
    let plain = error_with(1.0, None);
    assert_eq!(error_with(FACTOR, Some(KvScales { k: FACTOR, v: FACTOR })), plain);
    assert!(error_with(FACTOR, None) > 2.0 * plain);
}

#[test]
fn smollm2_is_invariant_in_fp8() {
    conformance::check_invariance(&fp8(), &Fixture::smollm2());
}
