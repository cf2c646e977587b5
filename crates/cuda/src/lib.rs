//! The CUDA executor: NVRTC kernels, cuBLASLt for large matmuls, and whole-step graph replay.
//! Invariant: CUDA's libraries are loaded at run time, so this builds and links with no toolkit.
//!
//! Imports go one way: `shards`, `executor`, `parts`, `drafter`, `sampler`, `tower`, `encoder`, `layers`,
//! `adapters`, then `cache`, `collective`, `linear` and `step`, and last `runtime`.
#![allow(unsafe_code)]

mod adapters;
#[cfg(feature = "gpu-tests")]
pub mod bench;
mod cache;
#[cfg(all(test, feature = "gpu-tests"))]
mod checks;
mod collective;
#[cfg(test)]
mod compile_tests;
mod drafter;
mod encoder;
mod error;
mod executor;
mod fit;
mod layers;
mod linear;
mod options;
mod parts;
mod ridge;
#[cfg(feature = "gpu-tests")]
mod rig;
mod runtime;
mod sampler;
mod shards;
mod step;
mod tower;

pub use adapters::slot_bytes as adapter_slot_bytes;
pub use collective::TrainerLink;
pub use encoder::CudaEncoderExecutor;
pub use error::CudaError;
pub use executor::{CudaExecutor, stage_weights};
pub use layers::Fp8;
pub use options::{COMPACT_SIZE_MIN, CudaOptions};
pub use runtime::{Probe, probe, report};
