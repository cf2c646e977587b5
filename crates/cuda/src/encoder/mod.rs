//! Encoders on the GPU: blocks in which each token sees all of its sequence, for texts and for towers.
//!
//! Rows are in bf16, and sequences lie end to end with no padding. Launches are not captured: a pass
//! has any number of rows, and the host queues it while the one before runs.

mod activated_gemm;
mod attention;
mod blocks;
mod dense;
mod embedding;
mod executor;
mod norm;
mod outbox;
mod padding;
mod sequences;

pub use self::{
    attention::{HEAD_DIM_MAX, Heads, TwoWayAttention},
    blocks::{Blocks, Qkv, Rotate},
    dense::Dense,
    executor::CudaEncoderExecutor,
    norm::{RowNorm, Term},
    outbox::Outbox,
    sequences::Sequences,
};
use crate::{linear::Gemm, runtime::Stream};

/// What a block's launches need beyond its own weights.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub stream: &'a Stream,
    pub gemm: &'a Gemm,
    pub sequences: &'a Sequences,
}

/// Enough variants of each kernel to show that all compile.
#[cfg(test)]
pub fn sample_sources(kernel_set: crate::runtime::KernelSet) -> Vec<crate::runtime::Source> {
    use crate::runtime::{
        KernelSet, Source,
        kernels::{classify, embed_text, pool_states, row_norm, ungated},
    };

    let attention = |(dim, warpgroups)| attention::source(kernel_set, dim, warpgroups);
    let mut sources = Vec::from([(32, 1), (72, 2), (128, 2)].map(attention));
    if kernel_set == KernelSet::Hopper {
        sources.extend([
            attention((72, 4)),
            activated_gemm::source(1152, ungated::Ungated::ExactGelu),
        ]);
    }
    sources.extend([1024, 4608].map(|width| norm::source(row_norm::FILE, width)));
    sources.push(dense::source(ungated::Ungated::ExactGelu));
    sources.push(norm::source(embed_text::FILE, 384));
    sources.extend([pool_states::FILE, classify::FILE].map(Source::new));
    sources
}
