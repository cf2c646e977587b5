//! Drives the sampling kernels. They read their orders from pinned host memory and write their
//! results there, so a step needs no copy for either.

mod exchange;
mod setups;

use baton_core::{StepPlan, TokenMask};

pub use self::exchange::Exchange;
use crate::{
    driver::{Address, Buffer, Kernel, Launch, Stream},
    error::Result,
    kernels::{self, Loader},
    step::Limits,
};

const THREADS: usize = 1024;
const NONE: u32 = u32::MAX;

#[repr(C)]
struct SetUpArgs {
    input: Address,
    slots: Address,
    counts: Address,
    vocab: u32,
}

#[repr(C)]
struct SampleArgs {
    input: Address,
    logits: Address,
    adjusted: Address,
    places: Address,
    step: Address,
    picks: Picks,
    slots: Address,
    results: Address,
    vocab: u32,
    stride: u32,
}

/// The picks at a step's nodes, and the slots' state that accepting them has to update.
#[repr(C)]
pub struct Picks {
    picks: Address,
    sampling: Address,
    counts: Address,
}

/// What the forward pass leaves for the sampler.
#[derive(Clone, Copy)]
pub struct Logits {
    pub values: Address,
    /// Floats from one row to the next.
    pub stride: usize,
    pub places: Address,
    pub step: Address,
    /// Where the chosen tokens become pending.
    pub slots: Address,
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
    /// For logits whose rows are `stride` floats apart.
    pub fn new(loader: Loader, limits: &Limits, stride: usize) -> Result<Self> {
        Ok(Self {
            set_up_slots: loader.ordered(kernels::set_up_slots())?,
            sample: loader.ordered(kernels::sample())?,
            sampling: Buffer::new(loader.gpu, limits.slots * setups::SLOT_WORDS * 4)?,
            counts: Buffer::new(loader.gpu, limits.slots * limits.vocab * 4)?,
            adjusted: Buffer::new(loader.gpu, limits.logits * stride * 4)?,
            picks: Buffer::new(loader.gpu, limits.tokens * 4)?,
            vocab: limits.vocab,
            words: Vec::new(),
        })
    }

    pub fn picks(&self) -> Picks {
        Picks {
            picks: self.picks.address(),
            sampling: self.sampling.address(),
            counts: self.counts.address(),
        }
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
        let args = SetUpArgs {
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
        let args = SampleArgs {
            input: exchange.input.address(),
            logits: logits.values,
            adjusted: self.adjusted.address(),
            places: logits.places,
            step: logits.step,
            picks: self.picks(),
            slots: logits.slots,
            results: exchange.results.address(),
            vocab: self.vocab as u32,
            stride: logits.stride as u32,
        };
        self.sample.launch(stream, Launch::new(exchange.num_tasks(), THREADS), &args)
    }
}
