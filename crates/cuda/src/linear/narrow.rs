//! A matmul in bf16 with few outputs, which it leaves in f32.

use super::Matrix;
use crate::{
    error::Result,
    runtime::{Address, Kernel, Launch, Loader, Region, Source, Stream, kernels::narrow_gemm},
};

/// The rows of w that one block has.
pub const STRIP_ROWS: usize = 16;

pub fn source(k: usize) -> Source {
    Source::new(narrow_gemm::FILE).with("HIDDEN", k)
}

pub struct Narrow {
    w: Matrix,
    pub out: Region,
    kernel: Kernel,
}

impl Narrow {
    /// The rows of `w` are whole strips.
    pub fn new(loader: &Loader, w: Matrix, out: Region) -> Self {
        Self { kernel: loader.overlapping(source(w.k)), w, out }
    }

    /// Floats from one token's outputs to the next one's.
    pub fn stride(&self) -> usize {
        self.w.n
    }

    /// With `follows_gemm`, it runs beside the matmul of our own that was launched just before. It zeroes
    /// any `counters`, given with their number.
    pub fn run(
        &self,
        stream: &Stream,
        tokens: usize,
        x: Address,
        follows_gemm: bool,
        counters: Option<(Address, usize)>,
    ) -> Result<()> {
        let strips = self.w.n / STRIP_ROWS;
        let blocks_each =
            tokens.div_ceil(8).min((2 * stream.gpu().multiprocessors / strips).max(1));
        let args = narrow_gemm::Args {
            x,
            w: self.w.address(),
            out: self.out.address(),
            counters: counters.map(|(address, _)| address),
            num_counters: counters.map_or(0, |(_, count)| count as u32),
            tokens: tokens as u32,
            stride: self.w.n as u32,
            x_is_ready: follows_gemm,
        };
        self.kernel.launch(stream, Launch::new(strips * blocks_each, 256), &args)
    }
}
