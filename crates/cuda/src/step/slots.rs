//! What the device knows of each sequence between steps, and the step that is to run next.

use baton_core::{GroupId, StepPlan};

use super::{Encoder, Features, StepWords};
use crate::{
    error::Result,
    runtime::{
        Address, Buffer, Kernel, Launch, Loader, Source, Stream,
        kernels::{
            begin_states::{self, StateSlot},
            begin_step,
            step::Slot,
        },
    },
};

pub struct Slots {
    encoder: Encoder,
    step: Buffer,
    states: Buffer,
    /// `[groups, slots, table_pages]`.
    page_tables: Buffer,
    begin_step: Kernel,
    recurrent: Option<RecurrentSlots>,
    /// Present if the model takes images.
    pub features: Option<Features>,
}

/// Where each slot's recurrent state is.
struct RecurrentSlots {
    slots: Buffer,
    /// `[slots, 2, state_pages]`.
    pages: Buffer,
    begin_states: Kernel,
}

impl Slots {
    pub fn new(loader: &Loader, stream: &Stream, encoder: Encoder) -> Result<Self> {
        let entries = encoder.first_entry(encoder.groups, 0);
        let (slots, state_pages) = (encoder.limits.slots, encoder.state_pages);
        let recurrent = || {
            Ok::<_, crate::CudaError>(RecurrentSlots {
                slots: Buffer::zeroed(stream, slots * size_of::<StateSlot>())?,
                pages: Buffer::zeroed(stream, slots * 2 * state_pages * 4)?,
                begin_states: loader.ordered(Source::new(begin_states::FILE)),
            })
        };
        let features = encoder.images.as_ref().map(|images| {
            let planes = images.tokens.planes;
            Features::new(stream, [encoder.limits.tokens, planes, images.width / planes])
        });
        Ok(Self {
            features: features.transpose()?,
            recurrent: (state_pages > 0).then(recurrent).transpose()?,
            step: Buffer::zeroed(stream, encoder.words_max(encoder.groups) * 4)?,
            states: Buffer::zeroed(stream, slots * size_of::<Slot>())?,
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

    /// Every slot's pages from which to read its recurrent state and to which to write it, and how many
    /// a state has.
    pub fn state_pages(&self) -> (Address, usize) {
        let recurrent = self.recurrent.as_ref().expect("a model with a state has its pages");
        (recurrent.pages.address(), self.encoder.state_pages)
    }

    /// The most rows in a step of this many tokens.
    pub fn rows_max(&self, tokens: usize) -> usize {
        tokens.min(self.encoder.limits.slots)
    }

    /// Host memory for all but the rarest steps.
    pub fn host_words(&self, stream: &Stream) -> Result<StepWords> {
        StepWords::new(stream.gpu(), self.encoder.words_max(1))
    }

    /// Starts copying the next step to the device. Only a drafter's tokens have `states`.
    pub fn send(
        &mut self,
        stream: &Stream,
        plan: &StepPlan,
        states: &[u32],
        words: &mut StepWords,
    ) -> Result<()> {
        let images = self.encoder.encode(plan, states, &mut words.encoded)?;
        if let Some(features) = &self.features {
            features.send(stream, &images, &mut words.features)?;
        }
        words.pinned.store(&words.encoded)?;
        words.pinned.send(stream, 0..size_of_val(&words.encoded[..]), &self.step, 0)
    }

    pub fn begin_step(&self, stream: &Stream) -> Result<()> {
        let (step, slots, page_tables) = (self.step(), self.states(), self.page_tables.address());
        let args = begin_step::Args { step, slots, page_tables };
        self.begin_step.launch(stream, Launch::new(1, 1024), &args)?;
        let Some(RecurrentSlots { slots, pages, begin_states }) = &self.recurrent else {
            return Ok(());
        };
        let (slots, pages, state_pages) =
            (slots.address(), pages.address(), self.encoder.state_pages as u32);
        let launch = Launch::new(self.encoder.limits.slots, 128);
        begin_states.launch(stream, launch, &begin_states::Args { step, slots, pages, state_pages })
    }
}
