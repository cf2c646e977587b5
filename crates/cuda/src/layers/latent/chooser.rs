//! Launches the kernels that score a token's keys and choose the best, for sparse attention.

use baton_core::PAGE_TOKENS;

use super::Pages;
use crate::{
    error::Result,
    runtime::{
        Address, Kernel, Launch, Loader, Region, Scratch, Source, Stream,
        kernels::{File, choose_keys, index_scores, index_work::Args},
    },
    step::{Limits, Slots},
};

/// A step's tokens are taken in runs whose scores fit in this much, at the longest context.
const SCORES_BYTES_MAX: usize = 512 << 20;
/// The scoring warps that a multiprocessor holds.
const RESIDENT_WARPS: usize = 8;
/// Rows differ in length, so each token's keys are shared among at least this many warps.
const SHARES_MIN: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct IndexShape {
    pub heads: usize,
    pub head_dim: usize,
    pub top_k: usize,
}

impl IndexShape {
    pub fn source(self, file: File) -> Source {
        let source = Source::new(file).with("INDEX_HEADS", self.heads);
        source.with("INDEX_DIM", self.head_dim).with("TOP_K", self.top_k)
    }
}

/// What one layer's indexer reads.
pub struct Scoring {
    pub keys: Pages,
    /// `[tokens, heads, head_dim]` in bf16.
    pub queries: Address,
    /// In f32, with this many from one token's to the next.
    pub weights: (Address, usize),
}

/// Where the last indexer left its choice: `top_k` entries of the pool for each token.
pub fn chosen_keys(scratch: &mut Scratch, limits: &Limits, top_k: usize) -> Region {
    scratch.activations("chosen keys", limits.tokens * top_k * 4)
}

pub struct Chooser {
    score: Kernel,
    choose: Kernel,
    /// The most in one run.
    pub run_tokens: usize,
    scores: Region,
    pub chosen: Region,
}

impl Chooser {
    pub fn new(loader: &Loader, scratch: &mut Scratch, shape: IndexShape, limits: &Limits) -> Self {
        let token_bytes = limits.table_pages * PAGE_TOKENS * 4;
        let run_tokens = (SCORES_BYTES_MAX / token_bytes).clamp(1, limits.tokens);
        Self {
            score: loader.overlapping(shape.source(index_scores::FILE)),
            choose: loader.overlapping(shape.source(choose_keys::FILE)),
            run_tokens,
            scores: scratch.activations("index scores", run_tokens * token_bytes),
            chosen: chosen_keys(scratch, limits, shape.top_k),
        }
    }

    pub fn run(&self, stream: &Stream, slots: &Slots, tokens: usize, of: Scoring) -> Result<()> {
        for first_token in (0..tokens).step_by(self.run_tokens) {
            let tokens = self.run_tokens.min(tokens - first_token);
            let shares = SHARES_MIN.max(2 * RESIDENT_WARPS * stream.gpu().multiprocessors / tokens);
            let args = Args {
                step: slots.step(),
                page_tables: slots.page_tables(super::GROUP),
                queries: of.queries,
                weights: of.weights.0,
                pool: of.keys.first,
                scores: self.scores.address(),
                chosen: self.chosen.address(),
                page_stride: of.keys.stride as u64,
                table_pages: slots.table_pages(),
                weights_stride: of.weights.1 as u32,
                first_token: first_token as u32,
                tokens: tokens as u32,
                shares: shares as u32,
            };
            self.score.launch(stream, Launch::covering(32 * tokens * shares, 128), &args)?;
            self.choose.launch(stream, Launch::new(tokens, 512), &args)?;
        }
        Ok(())
    }
}
