//! The CPU executor against the conformance checks, and what is particular to it.

mod adapters;
mod checkpoint;
mod conformance;
mod drafters;
mod grammar;
mod group;
mod images;
mod refusals;
mod released;
mod sampler;
mod shards;
mod weights;

use std::num::NonZeroUsize;

use baton_conformance::{Backend, Precision};
use baton_core::PageId;
use baton_cpu::{CpuExecutor, CpuOptions, KvDType};
use baton_engine::ExecutorConfig;
use baton_model::Model;

struct Cpu(CpuOptions);

impl Cpu {
    /// On two threads, however many cores there are.
    fn new(kv_dtype: KvDType) -> Self {
        Self(CpuOptions { threads: NonZeroUsize::new(2), kv_dtype, ..CpuOptions::default() })
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new(KvDType::default())
    }
}

impl Backend for Cpu {
    type Executor = CpuExecutor;

    fn precision(&self) -> Precision {
        match self.0.kv_dtype {
            KvDType::F32 => Precision::Float32,
            KvDType::Bf16 => Precision::Bf16,
        }
    }

    fn build(&self, model: &Model, config: &ExecutorConfig) -> CpuExecutor {
        CpuExecutor::new(model, config, &self.0).unwrap()
    }

    fn poison(&self, executor: &mut CpuExecutor) {
        executor.poison();
    }

    fn read_page(&self, executor: &mut CpuExecutor, page: PageId) -> Vec<u8> {
        executor.page_bytes(page).to_vec()
    }
}
