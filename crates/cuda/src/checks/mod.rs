//! The tests that need a GPU. They fail where there is none, so a feature keeps them out of CI.

mod attention;
mod executor;
mod experts;
mod faults;
mod gemm;
mod sampler;
mod speculation;
mod stored_fp8;
mod transfer;

use crate::{CudaOptions, rig::Rig, runtime::Buffer};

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

/// The norm of the difference over the norm of `want`; NaN if any value is.
fn relative_error(got: impl IntoIterator<Item = f32>, want: &[f64]) -> f64 {
    let differences = got.into_iter().zip(want).map(|(got, want)| (f64::from(got) - want).powi(2));
    (differences.sum::<f64>() / want.iter().map(|x| x * x).sum::<f64>()).sqrt()
}
