//! What the device knows of each sequence between steps, and the step that is to run next.

use crate::{
    attention::Planner,
    driver::{Address, Buffer, Kernel, Launch, Stream},
    error::Result,
    kernels::{self, Loader},
    step::Limits,
};

#[repr(C)]
struct Args {
    step: Address,
    slots: Address,
    page_tables: Address,
    table_pages: u32,
}

pub struct Slots {
    /// What `step::encode` wrote.
    pub step: Buffer,
    /// A length and a pending token for each slot.
    pub states: Buffer,
    pub page_tables: Buffer,
    pub table_pages: u32,
    begin_step: Kernel,
}

impl Slots {
    pub fn new(
        loader: Loader,
        stream: &Stream,
        limits: &Limits,
        planner: &Planner,
    ) -> Result<Self> {
        Ok(Self {
            step: Buffer::zeroed(stream, limits.step_words(planner) * 4)?,
            states: Buffer::zeroed(stream, limits.slots * 8)?,
            page_tables: Buffer::zeroed(stream, limits.slots * limits.table_pages * 4)?,
            table_pages: limits.table_pages as u32,
            begin_step: loader.ordered(kernels::begin_step())?,
        })
    }

    pub fn begin_step(&self, stream: &Stream) -> Result<()> {
        let args = Args {
            step: self.step.address(),
            slots: self.states.address(),
            page_tables: self.page_tables.address(),
            table_pages: self.table_pages,
        };
        self.begin_step.launch(stream, Launch::new(1, 1024), &args)
    }
}
