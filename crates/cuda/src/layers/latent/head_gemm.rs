//! Launches `head_gemm.cu`, which multiplies each head by its own part of a matrix.

use crate::{
    adapters::Strided,
    error::Result,
    runtime::{Address, Kernel, Launch, Loader, Source, Stream, kernels::head_gemm},
};

const THREADS: usize = 256;
const STAGES: usize = 6;
const STAGE_TOKENS: usize = 16;
/// With many tokens, the grid has about this many blocks for each multiprocessor.
const WAVES: usize = 4;

/// Heads of bf16 values in memory.
#[derive(Clone, Copy)]
pub struct Heads {
    pub first: Address,
    /// In values.
    pub token_stride: usize,
    pub head_stride: usize,
}

impl Heads {
    /// With no gaps.
    pub fn packed(first: Address, heads: usize, head_dim: usize) -> Self {
        Self { first, token_stride: heads * head_dim, head_stride: head_dim }
    }

    /// The same, that many values further on.
    pub fn after(self, values: usize) -> Self {
        Self { first: self.first.offset(2 * values), ..self }
    }
}

impl From<Heads> for Strided {
    fn from(Heads { first, token_stride, head_stride }: Heads) -> Self {
        Self { first, row_stride: token_stride, head_stride }
    }
}

#[derive(Clone, Copy)]
pub struct HeadProduct {
    pub inputs: usize,
    pub outputs: usize,
    /// Whether a head's matrix is stored as `[inputs, outputs]`.
    pub transposed: bool,
}

impl HeadProduct {
    /// The outputs whose weights fit in a warp's registers, in eights.
    fn tiles(self) -> usize {
        if self.inputs <= 256 { 4 } else { 2 }
    }

    pub fn source(self) -> Source {
        Source::new(head_gemm::FILE)
            .with("INPUTS", self.inputs)
            .with("OUTPUTS", self.outputs)
            .with("TILES", self.tiles())
            .with("STAGES", STAGES)
            .with_flag("W_TRANSPOSED", self.transposed)
    }
}

pub struct HeadGemm {
    heads: usize,
    /// The blocks that have one token's outputs.
    launch: Launch,
    kernel: Kernel,
}

impl HeadGemm {
    pub fn new(loader: &Loader, heads: usize, product: HeadProduct) -> Self {
        let blocks = heads * product.outputs.div_ceil(THREADS / 32 * 8 * product.tiles());
        let shared_bytes = STAGES * STAGE_TOKENS * 64 * (product.inputs.div_ceil(32) | 1);
        let launch = Launch { shared_bytes, ..Launch::new(blocks, THREADS) };
        Self { heads, launch, kernel: loader.overlapping(product.source()) }
    }

    /// `w` is the first head's matrix, and the values from it to the next one's.
    pub fn run(
        &self,
        stream: &Stream,
        tokens: usize,
        x: Heads,
        (w, w_head_stride): (Address, usize),
        out: Heads,
    ) -> Result<()> {
        let wanted = WAVES * stream.gpu().multiprocessors / self.launch.blocks;
        let shares = wanted.clamp(1, tokens.div_ceil(8 * STAGE_TOKENS));
        let args = head_gemm::Args {
            x: x.first,
            w,
            out: out.first,
            tokens: tokens as u32,
            heads: self.heads as u32,
            shares: shares as u32,
            x_token_stride: x.token_stride as u32,
            x_head_stride: x.head_stride as u32,
            w_head_stride: w_head_stride as u32,
            out_token_stride: out.token_stride as u32,
            out_head_stride: out.head_stride as u32,
        };
        let launch = Launch { blocks: self.launch.blocks * shares, ..self.launch };
        self.kernel.launch(stream, launch, &args)
    }
}
