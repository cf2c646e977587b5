//! Launches `gather.cu`.

use crate::{
    driver::{Address, Kernel, Launch, Stream},
    error::Result,
    kernels::{self, Loader, Shape},
    slots::Slots,
};

/// Which of a step's lists names the rows to fetch, and how many rows to make.
#[derive(Clone, Copy)]
pub enum Wanted {
    States(usize),
    LogitTokens(usize),
}

#[repr(C)]
struct Args {
    step: Address,
    from: Address,
    out: Address,
    width: u32,
    for_logits: u32,
}

pub struct Gather {
    kernel: Kernel,
    threads: usize,
}

impl Gather {
    pub fn new(loader: Loader, shape: Shape) -> Result<Self> {
        Ok(Self { kernel: loader.overlapping(kernels::gather())?, threads: shape.norm_threads() })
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
        let for_logits = matches!(wanted, Wanted::LogitTokens(_)).into();
        let args = Args { step: slots.step.address(), from, out, width: width as u32, for_logits };
        self.kernel.launch(stream, Launch::new(rows, self.threads), &args)
    }
}
