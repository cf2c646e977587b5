//! How an executor is to use its GPU, and what that means for the bits of its results.

use std::path::PathBuf;

use baton_core::{Placement, Shard};

use crate::{
    Fp8,
    error::Result,
    runtime::{
        Gpu, KernelSet, Loader, default_cache,
        libraries::{CublasLt, Nvrtc},
    },
    step::Limits,
};

/// Raise this with any change to the kernels that changes a bit of their results.
const ARITHMETIC_VERSION: u32 = 2;

/// With fewer rows, a multiprocessor has too few of them to keep up with the memory. With fewer weights, a
/// matmul spends most of its time on starting and ending.
pub const COMPACT_SIZE_MIN: usize = 4096;

#[derive(Clone, Debug)]
pub struct CudaOptions {
    pub ordinal: usize,
    /// The share of the GPU's memory that this executor may hold, when the pool has no set size.
    pub memory_utilization: f64,
    /// Makes each row's bits independent of the rest of its step.
    pub deterministic: bool,
    /// Lets a kernel start while the one before it ends. It changes no result.
    pub dependent_launch: bool,
    /// Uses the kernels for other GPUs on Hopper too.
    pub portable_kernels: bool,
    /// Matrices in bf16 with this many rows, and that number squared of weights, get compact copies if
    /// there is room. It changes no result.
    pub compact_size_min: Option<usize>,
    pub fp8: Fp8,
    pub placement: Placement,
    /// Lets shards store straight into each other's memory where their GPUs can. Otherwise they use NCCL.
    pub peer_memory: bool,
    /// Keeps the experts of every token, which costs a prefill the rest of its last layer.
    pub reports_experts: bool,
    /// Where compiled kernels are kept.
    pub kernel_cache: Option<PathBuf>,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self {
            ordinal: 0,
            memory_utilization: 0.9,
            deterministic: true,
            dependent_launch: true,
            portable_kernels: false,
            compact_size_min: Some(COMPACT_SIZE_MIN),
            fp8: Fp8::default(),
            placement: Placement::default(),
            peer_memory: true,
            reports_experts: false,
            kernel_cache: default_cache(),
        }
    }
}

impl CudaOptions {
    /// Everything about this executor that decides the bits of its results. `weights` names their formats.
    pub(crate) fn numerics(
        &self,
        gpu: &Gpu,
        limits: &Limits,
        weights: &str,
        shard: Shard,
    ) -> Result<String> {
        let kv = if self.fp8.kv { "fp8" } else { "bf16" };
        let order = match (self.deterministic, self.kernel_set(gpu)) {
            (false, _) => "free".to_owned(),
            (true, KernelSet::Hopper) => "invariant".to_owned(),
            // There, every matmul is held to whatever cuBLASLt does at its largest size,
            // and a shard's matmuls have other sizes.
            (true, KernelSet::Portable) => {
                let shards =
                    if shard.is_whole() { String::new() } else { format!("-tp{}", shard.count) };
                format!(
                    "cublaslt{}-{}-{}{shards}",
                    CublasLt::get()?.version(),
                    limits.tokens,
                    limits.slots
                )
            }
        };
        // The compiler brings its own sine, logarithm and division.
        let (capability, nvrtc) = (gpu.capability, Nvrtc::get()?.version());
        Ok(format!("cuda/sm{capability}/nvrtc{nvrtc}/{weights}/{kv}/{order}/{ARITHMETIC_VERSION}"))
    }

    pub(crate) fn kernel_set(&self, gpu: &Gpu) -> KernelSet {
        let hopper = gpu.capability == 90 && !self.portable_kernels;
        if hopper { KernelSet::Hopper } else { KernelSet::Portable }
    }

    pub(crate) fn loader(&self, gpu: &Gpu) -> Loader {
        // NCCL's launches come between ours, and take no part in dependent launch.
        let dependent_launch = self.dependent_launch && !self.placement.shares_experts();
        Loader::new(gpu, self.kernel_set(gpu), self.kernel_cache.clone(), dependent_launch)
    }
}
