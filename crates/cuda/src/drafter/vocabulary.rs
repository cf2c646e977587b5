//! Widens the logits of a drafter with a reduced vocabulary to the target's, so that the target's
//! sampler, with its noise, can choose among them.

use baton_core::TokenId;

use crate::{
    error::Result,
    layers::Logits,
    linear::LOGITS_ALIGNMENT,
    runtime::{Buffer, Kernel, Launch, Loader, Source, Stream, kernels::spread_logits},
    step::Limits,
};

const THREADS: usize = 256;
/// Floats made of this are NaN, which the sampler never chooses.
const NEVER_BYTE: u8 = 0xff;

pub struct Vocabulary {
    ids: Buffer,
    pub count: usize,
    wide: Buffer,
    stride: usize,
    kernel: Kernel,
}

impl Vocabulary {
    pub fn new(loader: &Loader, stream: &Stream, ids: &[TokenId], limits: &Limits) -> Result<Self> {
        let stride = limits.vocab.next_multiple_of(LOGITS_ALIGNMENT);
        let wide = Buffer::new(&loader.gpu, limits.slots * stride * 4)?;
        wide.fill(stream, NEVER_BYTE)?;
        let kernel = loader.overlapping(Source::new(spread_logits::FILE));
        Ok(Self { ids: Buffer::holding(stream, ids)?, count: ids.len(), wide, stride, kernel })
    }

    pub fn enqueue(&self, stream: &Stream, narrow: Logits, rows: usize) -> Result<()> {
        let args = spread_logits::Args {
            from: narrow.values,
            ids: self.ids.address(),
            out: self.wide.address(),
            rows: rows as u32,
            count: self.count as u32,
            from_stride: narrow.stride as u32,
            out_stride: self.stride as u32,
        };
        self.kernel.launch(stream, Launch::covering(rows * self.count, THREADS), &args)
    }

    /// What `enqueue` makes of `narrow`.
    pub fn widened(&self, narrow: Logits) -> Logits {
        Logits { values: self.wide.address(), stride: self.stride, ..narrow }
    }
}
