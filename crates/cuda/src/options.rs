//! How an executor is to use its GPU, and what that means for the bits of its results.

use std::path::PathBuf;

use baton_core::Placement;

use crate::{
    compile,
    driver::Gpu,
    kernels::{Family, Fp8, Loader},
    product::cublas,
    step::Limits,
};

/// Raise this with any change to the kernels that changes a bit of their results.
const ARITHMETIC_VERSION: u32 = 2;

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
    pub fp8: Fp8,
    pub placement: Placement,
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
            fp8: Fp8::default(),
            placement: Placement::default(),
            kernel_cache: compile::default_cache(),
        }
    }
}

impl CudaOptions {
    /// Everything about this executor that decides the bits of its results.
    pub(crate) fn numerics(&self, loader: Loader, limits: &Limits) -> String {
        let [weights, kv] =
            [self.fp8.weights, self.fp8.kv].map(|fp8| if fp8 { "fp8" } else { "bf16" });
        let order = match (self.deterministic, loader.family) {
            (false, _) => "free".to_owned(),
            (true, Family::Hopper) => "invariant".to_owned(),
            // There, every product is held to whatever cuBLASLt does at its largest size.
            (true, Family::Portable) => {
                format!("cublaslt{}-{}-{}", cublas::version(), limits.tokens, limits.slots)
            }
        };
        format!("cuda/sm{}/{weights}/{kv}/{order}/{ARITHMETIC_VERSION}", loader.gpu.capability)
    }

    pub(crate) fn loader<'a>(&'a self, gpu: &'a Gpu) -> Loader<'a> {
        let hopper = gpu.capability == 90 && !self.portable_kernels;
        Loader {
            gpu,
            family: if hopper { Family::Hopper } else { Family::Portable },
            cache: self.kernel_cache.as_deref(),
            // NCCL's launches come between ours, and take no part in it.
            dependent_launch: self.dependent_launch && !self.placement.shares_experts(),
        }
    }
}
