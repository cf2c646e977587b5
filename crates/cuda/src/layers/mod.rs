//! A decoder on the GPU: a module for each op, and the residual stream that joins them.
//!
//! A forward pass is a fixed run of launches over fixed buffers. Everything that differs from step to
//! step is read from device memory, so any step can replay a captured pass.

mod activation;
mod adapted;
pub mod attention;
mod block;
mod builder;
mod embedding;
mod head;
mod input;
pub mod latent;
mod mlp;
pub mod moe;
mod network;
mod output;
mod per_layer;
mod pooler;
pub mod recurrent;
pub mod residual;
mod taps;

use std::mem::offset_of;

use baton_model::Columns;

pub use self::{
    activation::Activator,
    builder::{Builder, Fp8, Norm},
    head::Logits,
    network::{Network, Wiring},
    pooler::{Pooler, States},
    taps::Taps,
};
use self::{
    adapted::{InputProjection, NarrowSite, Projection},
    input::Input,
    output::OutputProjection,
    residual::Term,
};
use crate::{
    cache::Pool,
    collective::{AllGather, Communicator, PartialRows},
    error::Result,
    linear::Gemm,
    runtime::{Address, Stream, kernels::step::Step},
    step::Slots,
};

/// One op of a block. Its constructor asks the [`Builder`] for weights, kernels and scratch memory,
/// and an [`Input`] for the rows that it reads.
trait Op: Send {
    /// Where it leaves its output, and what is still to be done to that.
    fn output(&self) -> Term;

    /// Launches what must be done for every token of the step, or is best started early. All ops of
    /// a block prepare before any of them runs.
    fn prepare(&self, _pass: &Pass) -> Result<()> {
        Ok(())
    }

    /// Launches the rest, which writes the output for the pass's rows.
    fn run(&self, pass: &Pass) -> Result<()>;
}

/// The most that a pass has to do.
#[derive(Clone, Copy)]
pub struct PassSize {
    pub tokens: usize,
    pub logits: usize,
    /// Whether a tree may have a side branch.
    pub forks: bool,
    /// Whether a row may be a chunk of many tokens.
    pub chunks: bool,
}

/// The ways to other GPUs.
#[derive(Clone, Copy, Default)]
pub struct Peers<'a> {
    /// Present under expert parallelism.
    pub ranks: Option<&'a Communicator>,
    /// Present under tensor parallelism.
    pub shards: Option<&'a AllGather>,
}

/// What an op's launches need beyond its own weights.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub stream: &'a Stream,
    pub gemm: &'a Gemm,
    pub slots: &'a Slots,
    pub pool: &'a Pool,
    pub peers: Peers<'a>,
    pub size: PassSize,
    /// Whether the rows are now only the tokens that logits follow, and not all of the step's.
    pub is_narrowed: bool,
}

impl Pass<'_> {
    pub fn rows(&self) -> usize {
        if self.is_narrowed { self.size.logits } else { self.size.tokens }
    }

    fn all_gather(&self, rows: PartialRows) -> Result<()> {
        self.peers.shards.expect("a shard has its peers").run(self.stream, rows)
    }

    /// The pass's rows in bf16, with nothing between those of `part`.
    fn partial_rows(&self, part: Address, columns: Columns, whole: Address) -> PartialRows {
        let shard = self.peers.shards.map(AllGather::shard).unwrap_or_default();
        let (stride, rows) = (columns.part(shard).len(), self.rows());
        PartialRows { part, stride, whole, columns, value_bytes: 2, rows, choices: None }
    }

    /// Where the device counts the rows that are not padding.
    fn live_rows(&self) -> Address {
        let field = if self.is_narrowed {
            offset_of!(Step, num_logits)
        } else {
            offset_of!(Step, num_tokens)
        };
        self.slots.step().offset(field)
    }
}
