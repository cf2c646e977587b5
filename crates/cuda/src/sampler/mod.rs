//! Drives the sampling kernels. They read their orders from pinned host memory and write their
//! results there, so a step needs no copy for either.

mod accept;
mod exchange;
mod setups;

use baton_core::{
    LOGIT_BIASES_MAX, LOGPROB_FLOOR, STOP_TOKENS_MAX, StepPlan, TOP_LOGPROBS_MAX, TREE_DEPTH_MAX,
    TREE_NODES_MAX, TokenMask,
};

pub use self::{accept::Acceptor, exchange::Exchange};
use crate::{
    error::Result,
    layers::Logits,
    linear::LOGITS_ALIGNMENT,
    runtime::{
        Buffer, Kernel, Launch, Loader, Source, Stream,
        kernels::{sample, sampling::Sampling, set_up_slots},
    },
    step::Limits,
};

const THREADS: usize = 1024;

/// Adds the limits that `sampling.cuh` needs.
pub fn with_limits(source: Source) -> Source {
    source
        .with("LOGIT_BIASES_MAX", LOGIT_BIASES_MAX)
        .with("STOP_TOKENS_MAX", STOP_TOKENS_MAX)
        .with("TOP_LOGPROBS_MAX", TOP_LOGPROBS_MAX)
        .with("LOGPROB_FLOOR", format!("{LOGPROB_FLOOR:?}f"))
        .with("TREE_NODES_MAX", TREE_NODES_MAX)
        .with("TREE_DEPTH_MAX", TREE_DEPTH_MAX)
}

pub struct Sampler {
    set_up_slots: Kernel,
    sample: Kernel,
    sampling: Buffer,
    counts: Buffer,
    adjusted: Buffer,
    picks: Buffer,
    vocab: usize,
    words: Vec<u32>,
}

impl Sampler {
    pub fn new(loader: &Loader, limits: &Limits) -> Result<Self> {
        let stride = limits.vocab.next_multiple_of(LOGITS_ALIGNMENT);
        Ok(Self {
            set_up_slots: loader.ordered(with_limits(Source::new(set_up_slots::FILE))),
            sample: loader.ordered(with_limits(Source::new(sample::FILE))),
            sampling: Buffer::new(&loader.gpu, limits.slots * size_of::<Sampling>())?,
            counts: Buffer::new(&loader.gpu, limits.slots * limits.vocab * 4)?,
            adjusted: Buffer::new(&loader.gpu, limits.logits * stride * 4)?,
            picks: Buffer::new(&loader.gpu, limits.tokens * 4)?,
            vocab: limits.vocab,
            words: Vec::new(),
        })
    }

    /// Notes what `plan` wants sampled, and installs its settings with at most one launch.
    pub fn begin(
        &mut self,
        stream: &Stream,
        plan: &StepPlan,
        exchange: &mut Exchange,
    ) -> Result<()> {
        exchange.begin(plan);
        if plan.setups.slots.is_empty() {
            return Ok(());
        }
        setups::encode(&plan.setups, &mut self.words);
        exchange.setups.store(&self.words)?;
        let args = set_up_slots::Args {
            input: exchange.setups.address(),
            slots: self.sampling.address(),
            counts: self.counts.address(),
            vocab: self.vocab as u32,
        };
        self.set_up_slots.launch(stream, Launch::new(plan.setups.slots.len(), THREADS), &args)
    }

    pub fn sample(
        &mut self,
        stream: &Stream,
        logits: Logits,
        masks: &[TokenMask],
        exchange: &mut Exchange,
    ) -> Result<()> {
        if exchange.num_tasks() == 0 {
            return Ok(());
        }
        exchange.encode_tasks(masks, self.vocab, &mut self.words);
        exchange.input.store(&self.words)?;
        let args = sample::Args {
            input: exchange.input.address(),
            logits: logits.values,
            adjusted: self.adjusted.address(),
            places: logits.places,
            step: logits.step,
            picks: self.picks.address(),
            sampling: self.sampling.address(),
            counts: self.counts.address(),
            slots: logits.slots,
            results: exchange.results.address(),
            vocab: self.vocab as u32,
            stride: logits.stride as u32,
        };
        self.sample.launch(stream, Launch::new(exchange.num_tasks(), THREADS), &args)
    }
}
