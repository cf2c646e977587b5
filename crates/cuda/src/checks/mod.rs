//! The tests that need a GPU. They fail where there is none, so a feature keeps them out of CI.

mod adapter_kernels;
mod adapters;
mod attention;
mod compact;
mod encoder;
mod executor;
mod experts;
mod faults;
mod fp8;
mod gemm;
mod images;
mod latent;
mod latent_kernels;
mod packed;
mod pooling;
mod recurrent;
mod reports;
mod routing;
mod sampler;
mod shards;
mod shared_pages;
mod speculation;
mod transfer;
mod weights;

use baton_model::{self as model, Fp8Weight, Weight};
use half::bf16;

use crate::{
    CudaOptions,
    linear::{Format, Matrix},
    rig::{Rig, random_bytes},
    runtime::{Buffer, kernels::activation::Activation},
};

/// Every byte 0xff is a NaN in bf16 and in f32.
const NAN_BYTE: u8 = 0xff;

fn rig(portable_kernels: bool) -> Rig {
    Rig::new(CudaOptions { portable_kernels, ..CudaOptions::default() }).unwrap()
}

fn poisoned(rig: &Rig, bytes: usize) -> Buffer {
    let buffer = Buffer::new(rig.stream.gpu(), bytes).unwrap();
    buffer.fill(&rig.stream, NAN_BYTE).unwrap();
    buffer
}

fn gating(activation: model::Activation) -> Activation {
    Activation::gating(activation).unwrap()
}

fn bf16_matrix(rig: &Rig, values: &[bf16], n: usize, k: usize) -> Matrix {
    let matrix = Matrix::empty(rig.stream.gpu(), [1, n, k], Format::BF16).unwrap();
    matrix.buffer.write(&rig.stream, values).unwrap();
    matrix
}

/// Random weights in FP8, with scales that are powers of two.
fn fp8_noise(seed: u64, [n, k]: [usize; 2], block: [usize; 2]) -> Weight {
    // The largest exponent holds the NaNs.
    let bytes = random_bytes(seed, n * k).into_iter().map(|byte| byte & 0xbf).collect();
    let scales = random_bytes(!seed, n.div_ceil(block[0]) * k.div_ceil(block[1]));
    let scales = scales.into_iter().map(|byte| 0.5f32.powi(2 + i32::from(byte % 4))).collect();
    Weight::Fp8(Fp8Weight::from_parts([n, k], bytes, block, scales))
}

/// The norm of the difference over the norm of `want`; NaN if any value is.
fn relative_error(got: impl IntoIterator<Item = f32>, want: &[f64]) -> f64 {
    let differences = got.into_iter().zip(want).map(|(got, want)| (f64::from(got) - want).powi(2));
    (differences.sum::<f64>() / want.iter().map(|x| x * x).sum::<f64>()).sqrt()
}
