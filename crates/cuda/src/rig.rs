//! What the GPU checks and the benchmark share: a device, noise, and attention without a model.

use baton_core::{PageId, Row, RowInput, SlotId, StepPlan, TableUpdate, noise::Noise};
use half::bf16;

use crate::{
    CudaOptions,
    attention::{Attention, Operands},
    driver::{Address, Buffer, Gpu, Stream},
    error::Result,
    kernels::{Loader, Shape},
    slots::Slots,
    step::{self, Limits},
};

pub struct Rig {
    pub stream: Stream,
    options: CudaOptions,
}

impl Rig {
    pub fn new(options: CudaOptions) -> Result<Self> {
        Ok(Self { stream: Stream::new(&Gpu::open(options.ordinal)?)?, options })
    }

    pub fn loader(&self) -> Loader<'_> {
        self.options.loader(self.stream.gpu())
    }
}

/// Values around zero with a deviation of about `scale`.
pub fn noise(seed: u64, count: usize, scale: f32) -> Vec<bf16> {
    let (up, down) = (Noise::new(seed, 0), Noise::new(seed, 1));
    (0..count as u32)
        .map(|i| bf16::from_f32((up.gumbel(i) - down.gumbel(i)) * scale / 1.8))
        .collect()
}

/// A row that brings its whole page table, and whose tokens are below 256.
pub fn row(
    slot: usize,
    start: usize,
    tokens: usize,
    pages: impl IntoIterator<Item = usize>,
) -> Row {
    Row {
        slot: SlotId(slot as u32),
        input: RowInput::Chunk {
            start: start as u32,
            tokens: (slot..slot + tokens).map(|i| i as u32 % 256).collect(),
        },
        tables: vec![TableUpdate {
            first: 0,
            pages: pages.into_iter().map(|page| PageId(page as u32)).collect(),
        }],
        score: Vec::new(),
        sample: true,
    }
}

pub struct BareAttention {
    attention: Attention,
    slots: Slots,
    scale: f32,
}

impl BareAttention {
    pub fn new(rig: &Rig, shape: Shape, limits: &Limits) -> Result<Self> {
        let attention = Attention::new(rig.loader(), &rig.stream, shape)?;
        let slots = Slots::new(rig.loader(), &rig.stream, limits, &attention.planner)?;
        Ok(Self { attention, slots, scale: (shape.head_dim as f32).powf(-0.5) })
    }

    pub fn set_rows(&self, stream: &Stream, rows: Vec<Row>) -> Result<()> {
        let (plan, mut words) = (StepPlan { rows, ..StepPlan::default() }, Vec::new());
        step::encode(&plan, &self.attention.planner, &[], &mut words);
        self.slots.step.write(stream, &words)?;
        self.slots.begin_step(stream)?;
        stream.wait()
    }

    pub fn run(
        &self,
        stream: &Stream,
        queries: &Buffer,
        pool: Address,
        out: &Buffer,
        window: Option<u32>,
    ) -> Result<()> {
        let (queries, out) = (queries.address(), out.address());
        self.attention.run(
            stream,
            &self.slots,
            Operands {
                queries,
                pool,
                first_fork_page: 0,
                out,
                window,
                scale: self.scale,
                for_logits: false,
            },
        )
    }
}
