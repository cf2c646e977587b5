//! Widens the logits of a drafter with a reduced vocabulary to the target's, so that the target's
//! sampler, with its noise, can choose among them.

use baton_core::TokenId;

use crate::{
    driver::{Address, Buffer, Kernel, Launch, Stream},
    error::Result,
    kernels::{self, Loader},
    sampler::Logits,
    step::Limits,
    weights::LOGITS_ALIGNMENT,
};

const THREADS: usize = 256;
/// Floats made of this are NaN, which the sampler never chooses.
const NEVER_BYTE: u8 = 0xff;

#[repr(C)]
struct Args {
    from: Address,
    ids: Address,
    out: Address,
    rows: u32,
    count: u32,
    from_stride: u32,
    out_stride: u32,
}

pub struct Vocabulary {
    ids: Buffer,
    pub count: usize,
    wide: Buffer,
    stride: usize,
    kernel: Kernel,
}

impl Vocabulary {
    pub fn new(loader: Loader, stream: &Stream, ids: &[TokenId], limits: &Limits) -> Result<Self> {
        let stride = limits.vocab.next_multiple_of(LOGITS_ALIGNMENT);
        let wide = Buffer::new(loader.gpu, limits.slots * stride * 4)?;
        wide.fill(stream, NEVER_BYTE)?;
        let kernel = loader.overlapping(kernels::spread_logits())?;
        Ok(Self { ids: Buffer::holding(stream, ids)?, count: ids.len(), wide, stride, kernel })
    }

    pub fn enqueue(&self, stream: &Stream, narrow: Logits, rows: usize) -> Result<()> {
        let args = Args {
            from: narrow.values,
            ids: self.ids.address(),
            out: self.wide.address(),
            rows: rows as u32,
            count: self.count as u32,
            from_stride: narrow.stride as u32,
            out_stride: self.stride as u32,
        };
        let blocks = (rows * self.count).div_ceil(THREADS);
        self.kernel.launch(stream, Launch::new(blocks, THREADS), &args)
    }

    /// What `enqueue` makes of `narrow`.
    pub fn widened(&self, narrow: Logits) -> Logits {
        Logits { values: self.wide.address(), stride: self.stride, ..narrow }
    }
}
