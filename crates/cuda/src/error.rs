//! Why the GPU could not be used.

use baton_engine::DeviceError;
use cudarc::{cublaslt::result::CublasError, driver::DriverError};

pub(crate) type Result<T, E = CudaError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum CudaError {
    #[error("the step cannot run: {0}")]
    Plan(&'static str),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}; use --device cpu for this model")]
    Unsupported(String),
    #[error(
        "the GPU has no room for {needed_mib} MiB more ({free_mib} MiB are free); stop other \
         programs on it, lower --kv-cache-tokens, --max-num-batched-tokens or --max-num-seqs, or \
         leave out any vision tower with --language-model-only"
    )]
    OutOfMemory { needed_mib: usize, free_mib: usize },
    #[error(
        "weights and buffers take {used_mib} MiB of the {allowed_mib} MiB that may be used, which \
         leaves nothing for the KV cache; raise --gpu-memory-utilization, stop other programs on \
         the GPU, lower --max-num-batched-tokens, or leave out any vision tower with \
         --language-model-only"
    )]
    NoRoomForKv { used_mib: usize, allowed_mib: usize },
    #[error(
        "the GPU has no room for the memory that sleep gave up ({free_mib} MiB are free); have \
         other programs on it free theirs, and try again"
    )]
    NoRoomToWake { free_mib: usize },
    #[error(
        "the new weights do not fit the places of the served ones on the GPU, as when they are \
         quantized otherwise or have other biases; restart the worker on them"
    )]
    OtherLayout,
    #[error("the system gives no more memory: {0}")]
    HostMemory(std::io::Error),
    #[error("kernel {kernel} did not compile: {log}")]
    Compile { kernel: &'static str, log: String },
    #[error("cuBLASLt has no algorithm for a {m} x {n} x {k} matmul on this GPU")]
    NoAlgorithm { m: usize, n: usize, k: usize },
    #[error("the CUDA driver failed: {0:?}")]
    Driver(#[from] DriverError),
    #[error("NCCL failed: {0}; set NCCL_DEBUG=WARN for more")]
    Nccl(String),
    #[error("{0}")]
    Group(String),
    #[error("{0}")]
    DoesNotFit(String),
    /// Another shard has failed.
    #[error(transparent)]
    Shard(#[from] DeviceError),
    #[error("cuBLASLt failed: {0:?}")]
    Cublas(#[from] CublasError),
}

impl From<CudaError> for DeviceError {
    fn from(error: CudaError) -> Self {
        Self(error.to_string())
    }
}
