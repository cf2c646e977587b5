//! What the device knows of each sequence between steps, and the step that is to run next.

use baton_core::{GroupId, StepPlan};

use super::{Encoder, StepWords};
use crate::{
    error::Result,
    runtime::{
        Address, Buffer, Kernel, Launch, Loader, Source, Stream,
        kernels::{begin_step, step::Slot},
    },
};

pub struct Slots {
    encoder: Encoder,
    step: Buffer,
    states: Buffer,
    /// `[groups, slots, table_pages]`.
    page_tables: Buffer,
    begin_step: Kernel,
}

impl Slots {
    pub fn new(loader: &Loader, stream: &Stream, encoder: Encoder) -> Result<Self> {
        let entries = encoder.first_entry(encoder.groups, 0);
        Ok(Self {
            step: Buffer::zeroed(stream, encoder.words_max(encoder.groups) * 4)?,
            states: Buffer::zeroed(stream, encoder.limits.slots * size_of::<Slot>())?,
            page_tables: Buffer::zeroed(stream, entries * 4)?,
            begin_step: loader.ordered(Source::new(begin_step::FILE)),
            encoder,
        })
    }

    /// The `Step` of `step.cuh`.
    pub fn step(&self) -> Address {
        self.step.address()
    }

    /// A length and a pending token for each slot.
    pub fn states(&self) -> Address {
        self.states.address()
    }

    /// Every slot's table for one group. Those of the next group follow.
    pub fn page_tables(&self, GroupId(group): GroupId) -> Address {
        self.page_tables.address().offset(4 * self.encoder.first_entry(group as usize, 0))
    }

    pub fn table_pages(&self) -> u32 {
        self.encoder.limits.table_pages as u32
    }

    /// Host memory for all but the rarest steps.
    pub fn host_words(&self, stream: &Stream) -> Result<StepWords> {
        StepWords::new(stream.gpu(), self.encoder.words_max(1))
    }

    /// Starts copying the next step to the device. Only a drafter's tokens have `states`.
    pub fn send(
        &self,
        stream: &Stream,
        plan: &StepPlan,
        states: &[u32],
        words: &mut StepWords,
    ) -> Result<()> {
        self.encoder.encode(plan, states, &mut words.encoded);
        words.pinned.store(&words.encoded)?;
        words.pinned.send(stream, 0..size_of_val(&words.encoded[..]), &self.step, 0)
    }

    pub fn begin_step(&self, stream: &Stream) -> Result<()> {
        let (step, slots, page_tables) = (self.step(), self.states(), self.page_tables.address());
        let args = begin_step::Args { step, slots, page_tables };
        self.begin_step.launch(stream, Launch::new(1, 1024), &args)
    }
}
