//! Latent attention and the choice of its keys, without a model.

use baton_core::{Row, StepPlan};

use super::{Rig, begin_step};
use crate::{
    error::Result,
    layers::latent::{Chooser, IndexShape, LatentKernel, LatentShape, Operands, Pages, Planner},
    runtime::{Address, Scratch, Stream},
    step::{Encoder, Limits, Slots},
};

pub struct BareLatent {
    kernel: LatentKernel,
    pub chooser: Option<Chooser>,
    pub slots: Slots,
    pub scale: f32,
}

impl BareLatent {
    pub fn new(
        rig: &Rig,
        shape: LatentShape,
        index: Option<IndexShape>,
        limits: &Limits,
    ) -> Result<Self> {
        let (Rig { loader, stream }, mut scratch) = (rig, Scratch::default());
        let planner = Planner::new(shape, limits, loader.gpu.multiprocessors);
        let latent = Self {
            kernel: LatentKernel::new(loader, &mut scratch, planner),
            chooser: index.map(|index| Chooser::new(loader, &mut scratch, index, limits)),
            slots: Slots::new(loader, stream, Encoder::new(*limits, 1, vec![Box::new(planner)])?)?,
            scale: (shape.query_dim() as f32).powf(-0.5),
        };
        scratch.allocate(stream)?;
        loader.load_all().map(|()| latent)
    }

    pub fn set_rows(&mut self, stream: &Stream, rows: Vec<Row>) -> Result<()> {
        begin_step(&mut self.slots, stream, &StepPlan { rows, ..StepPlan::default() })
    }

    pub fn attend(
        &self,
        stream: &Stream,
        pages: Pages,
        chosen: Option<Address>,
        [queries, out]: [Address; 2],
    ) -> Result<()> {
        let (list, scale) = (Encoder::item_list(0, false), self.scale);
        self.kernel.run(stream, &self.slots, Operands { list, pages, chosen, queries, out, scale })
    }
}
