//! The CPU executor.
//! Invariant: a row's bits depend on its own tokens alone: not on its neighbours, on chunk
//! boundaries, on the number of threads or of ranks, or on the instruction set.

#[cfg(target_endian = "big")]
compile_error!("weights are used as they are stored, which is little-endian");

#[allow(unsafe_code)]
mod attention;
mod batch;
mod decoder;
mod draft;
mod executor;
mod group;
mod kv;
mod math;
#[allow(unsafe_code)]
mod matrix;
mod memory;
mod mlp;
#[allow(unsafe_code)]
mod page_store;
#[allow(unsafe_code)]
mod pool;
mod routing;
mod sampler;
#[allow(unsafe_code)]
mod simd;
mod slots;
mod taps;

pub use executor::{CpuExecutor, CpuOptions};
pub use kv::KvDType;
pub use sampler::{Sampler, logprobs};
pub use simd::Isa;

/// What the arithmetic runs on.
struct Machine {
    isa: Isa,
    pool: pool::Pool,
    weights: memory::Arena,
}
