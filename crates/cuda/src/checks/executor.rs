//! The conformance suite, on the whole executor.

use baton_conformance::{self as conformance, Backend, Fixture, Precision};
use baton_core::PageId;
use baton_engine::ExecutorConfig;
use baton_model::Model;

use super::NAN_BYTE;
use crate::{CudaError, CudaExecutor, CudaOptions, Fp8, experts::Experts};

pub struct Cuda(pub CudaOptions);

impl Backend for Cuda {
    type Executor = CudaExecutor;

    fn precision(&self) -> Precision {
        Precision::Bf16
    }

    fn build(&self, model: &Model, config: &ExecutorConfig) -> CudaExecutor {
        CudaExecutor::new(&model.spec, &model.weights, config, &self.0).unwrap()
    }

    fn poison(&self, executor: &mut CudaExecutor) {
        let experts = executor.forward.experts.iter().flat_map(Experts::activations);
        let activations = executor.forward.scratch.buffers().into_iter().chain(experts);
        for buffer in activations.chain([&*executor.pool.buffer]) {
            buffer.fill(&executor.stream, NAN_BYTE).unwrap();
        }
    }

    fn read_page(&self, executor: &mut CudaExecutor, page: PageId) -> Vec<u8> {
        let pool = &executor.pool;
        let read = |layer| {
            pool.buffer.read(&executor.stream, pool.offset(layer, page.0 as usize), pool.page_bytes)
        };
        (0..pool.layers).flat_map(|layer| read(layer).unwrap()).collect()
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

fn check_accuracy(fixture: &Fixture) {
    let backends = [deterministic(), free(), portable()];
    for (name, backend) in ["deterministic", "free", "portable"].into_iter().zip(backends) {
        let accuracy = conformance::check_reference(&backend, fixture);
        println!(
            "{} {name}: {accuracy:.4?}; transformers: {:.4?}",
            fixture.name, fixture.reference.bf16
        );
    }
}

#[test]
fn tiny_models_agree_with_transformers() {
    Fixture::all_tiny().for_each(|fixture| check_accuracy(&fixture));
}

#[test]
fn tiny_models_are_invariant() {
    Fixture::all_tiny()
        .for_each(|fixture| conformance::check_invariance(&deterministic(), &fixture));
    conformance::check_invariance(&portable(), &Fixture::tiny("qwen3-moe"));
}

#[test]
fn tiny_graphs_match_eager() {
    for fixture in ["llama", "qwen3-moe"].map(Fixture::tiny) {
        conformance::check_graphs_match_eager(&deterministic(), &fixture, 20, 64);
    }
}

#[test]
fn tiny_padding_and_stale_memory_leave_no_trace() {
    for backend in [deterministic(), portable()] {
        for fixture in ["llama", "qwen3", "qwen3-moe"].map(Fixture::tiny) {
            conformance::check_padding_is_inert(&backend, &fixture);
            conformance::check_unwritten_kv_is_ignored(&backend, &fixture);
        }
    }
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
        CudaExecutor::new(&model.spec, &model.weights, &config, &options).err()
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
    check_accuracy(&Fixture::llama_8b_shape());
}

#[test]
fn llama_8b_is_invariant() {
    conformance::check_invariance(&deterministic(), &Fixture::llama_8b_shape());
}

#[test]
fn llama_8b_graphs_match_eager() {
    conformance::check_graphs_match_eager(&deterministic(), &Fixture::llama_8b_shape(), 256, 512);
}

#[test]
fn tiny_fp8_steps_are_invariant_and_padding_is_inert() {
    let (backend, fixture) = (fp8(), Fixture::tiny("qwen3"));
    conformance::check_graphs_match_eager(&backend, &fixture, 8, 32);
    conformance::check_padding_is_inert(&backend, &fixture);
    conformance::check_unwritten_kv_is_ignored(&backend, &fixture);
}

#[test]
fn smollm2_is_invariant_in_fp8() {
    conformance::check_invariance(&fp8(), &Fixture::smollm2());
}
