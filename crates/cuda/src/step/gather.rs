//! Launches `gather.cu`.

use super::Slots;
use crate::{
    error::Result,
    runtime::{Address, Kernel, Launch, Loader, Source, Stream, kernels::gather},
};

const THREADS: usize = 256;

/// Which of a step's lists names the rows to fetch, and how many rows to make.
#[derive(Clone, Copy)]
pub enum Wanted {
    States(usize),
    LogitTokens(usize),
}

pub struct Gather(Kernel);

impl Gather {
    pub fn new(loader: &Loader) -> Self {
        Self(loader.overlapping(Source::new(gather::FILE)))
    }

    pub fn run(
        &self,
        stream: &Stream,
        slots: &Slots,
        wanted: Wanted,
        from: Address,
        out: Address,
        width: usize,
    ) -> Result<()> {
        let (Wanted::States(rows) | Wanted::LogitTokens(rows)) = wanted;
        let for_logits = matches!(wanted, Wanted::LogitTokens(_));
        let args = gather::Args { step: slots.step(), from, out, width: width as u32, for_logits };
        self.0.launch(stream, Launch::new(rows, THREADS), &args)
    }
}
