//! The CUDA executor: NVRTC kernels, cuBLASLt for large products, and whole-step graph replay.
//! Invariant: CUDA's libraries are loaded at run time, so this builds and links with no toolkit.
#![allow(unsafe_code)]

mod attention;
#[cfg(feature = "gpu-tests")]
pub mod bench;
#[cfg(all(test, feature = "gpu-tests"))]
mod checks;
mod compile;
mod drafter;
mod driver;
mod error;
mod executor;
mod experts;
mod forward;
mod gather;
mod group;
mod kernels;
mod options;
mod pool;
mod probe;
mod product;
mod quantize;
#[cfg(feature = "gpu-tests")]
mod rig;
mod sampler;
mod scratch;
mod slots;
mod step;
mod strands;
mod taps;
mod transfer;
mod trees;
mod upload;
mod weights;
mod wgmma;

pub use error::CudaError;
pub use executor::CudaExecutor;
pub use kernels::Fp8;
pub use options::CudaOptions;
pub use probe::{Probe, probe};
