//! Makes the rows of FP8 that `fp8.cuh` describes.

use std::ops::Range;

use super::Matrix;
use crate::{
    error::Result,
    runtime::{
        Address, Kernel, Launch, Loader, Source, Stream,
        kernels::{quantize, quantize_weights},
    },
};

pub const SCALE_BYTES: usize = 128;

/// Of a token's row of `width` values.
pub fn row_bytes(width: usize, fp8: bool) -> usize {
    if fp8 { width + SCALE_BYTES } else { 2 * width }
}

/// For the inputs of matmuls.
pub struct Quantizer(Kernel);

impl Quantizer {
    pub fn new(loader: &Loader) -> Self {
        Self(loader.overlapping(Source::new(quantize::FILE)))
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
        self.0.launch(stream, launch, &quantize::Args { from, to, width: width as u32 })
    }
}

pub struct WeightQuantizer(Kernel);

impl WeightQuantizer {
    pub fn new(loader: &Loader) -> Self {
        Self(loader.ordered(Source::new(quantize_weights::FILE)))
    }

    /// `from` has just those `rows` of the matrix, in bf16.
    pub fn run(
        &self,
        stream: &Stream,
        from: Address,
        to: &Matrix,
        rows: Range<usize>,
    ) -> Result<()> {
        let [values, scales] = [to.values_at(rows.start), to.scales_at(rows.start)]
            .map(|at| to.buffer.address().offset(at));
        let launch = Launch { shared_bytes: 2 * to.k, ..Launch::new(rows.len(), 256) };
        self.0.launch(
            stream,
            launch,
            &quantize_weights::Args { from, values, scales, width: to.k as u32 },
        )
    }
}
