//! The CPU executor.
//! Invariant: a row's bits depend on its own tokens alone: not on its neighbours, on chunk
//! boundaries, on the number of threads or of ranks, or on the instruction set.

#[cfg(target_endian = "big")]
compile_error!("weights are used as they are stored, which is little-endian");

mod adapters;
mod batch;
mod decoder;
mod draft;
mod embedding;
mod encoder;
mod executor;
mod group;
mod images;
mod kv;
mod layers;
#[allow(unsafe_code)]
mod linear;
mod math;
mod memory;
#[allow(unsafe_code)]
mod page_store;
mod page_table;
#[allow(unsafe_code)]
mod pool;
mod pooler;
mod routes;
mod sampler;
mod scratch;
#[allow(unsafe_code)]
mod simd;
mod slots;
mod state;
mod system;
mod taps;
mod tower;
mod weights;

pub use encoder::CpuEncoderExecutor;
pub use executor::{CpuExecutor, CpuOptions};
pub use kv::KvDType;
pub use sampler::{Sampler, logprobs};
pub use simd::Isa;
pub use system::SystemMemory;
pub use weights::{DrafterShape, stage_weights};

/// What the arithmetic runs on.
struct Machine {
    isa: Isa,
    pool: pool::Pool,
    weights: memory::Arena,
}
