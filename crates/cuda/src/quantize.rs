//! Turns rows of bf16 into the scaled rows of FP8 that `fp8.cuh` describes.

use crate::{
    driver::{Address, Kernel, Launch, Stream},
    error::Result,
    kernels::{self, Loader},
};

pub const SCALE_BYTES: usize = 128;

/// Of a row of `width` values.
pub fn row_bytes(width: usize, fp8: bool) -> usize {
    if fp8 { width + SCALE_BYTES } else { 2 * width }
}

#[repr(C)]
struct Args {
    from: Address,
    to: Address,
    width: u32,
}

pub struct Quantizer(Kernel);

impl Quantizer {
    pub fn new(loader: Loader) -> Result<Self> {
        Ok(Self(loader.overlapping(kernels::quantize())?))
    }

    pub fn run(
        &self,
        stream: &Stream,
        rows: usize,
        width: usize,
        from: Address,
        to: Address,
    ) -> Result<()> {
        let threads = width.div_ceil(32).next_multiple_of(32).min(1024);
        let launch = Launch { shared_bytes: 2 * width, ..Launch::new(rows, threads) };
        self.0.launch(stream, launch, &Args { from, to, width: width as u32 })
    }
}
