//! The start of a pass: each token's embedding, its place in every cache group, and its rotary angles.

use std::sync::Arc;

use baton_core::GroupId;
use baton_model::{Decoder, Mrope, Rope, Weight};

use super::{
    Builder, Pass,
    builder::require_multiple,
    per_layer::PerLayerInputs,
    residual::{Residual, norm_threads, with_hidden},
};
use crate::{
    error::Result,
    linear::Matrix,
    runtime::{
        Address, Buffer, Kernel, Launch, Region, Source,
        kernels::{
            embed::{self, RotaryPair},
            step::Place,
        },
    },
    step::Features,
};

/// What the embedding works out once for all attention layers.
#[derive(Clone)]
pub struct Positions {
    /// `[groups, rows]`.
    places: Region,
    rows: usize,
    /// `[rows, 2, pairs]`: cosines, then sines.
    turns: Region,
    /// The model's kinds of RoPE, whose pairs lie side by side in `turns`.
    ropes: Vec<Arc<Rope>>,
}

impl Positions {
    pub fn places(&self, GroupId(group): GroupId) -> Address {
        self.places.address().offset(group as usize * self.rows * size_of::<Place>())
    }

    /// Of all kinds of RoPE.
    pub fn pairs(&self) -> usize {
        self.ropes.iter().map(|rope| rope.inv_freq.len()).sum()
    }

    /// The first token's first cosine for one of them.
    pub fn turns(&self, rope: &Rope) -> Address {
        let before = self.ropes.iter().take_while(|other| ***other != *rope);
        self.turns.address().offset(4 * before.map(|other| other.inv_freq.len()).sum::<usize>())
    }
}

pub struct Embedding {
    pub table: Matrix,
    scale: f32,
    pub positions: Positions,
    rotary: Buffer,
    groups: usize,
    slots: usize,
    pub(super) per_layer: Option<PerLayerInputs>,
    kernel: Kernel,
}

impl Embedding {
    /// `table` is the decoder's, if the GPU has it already.
    pub fn new(
        builder: &mut Builder,
        decoder: &Decoder,
        groups: usize,
        table: Option<Matrix>,
        mrope: Option<Mrope>,
    ) -> Result<Self> {
        let mut ropes: Vec<Arc<Rope>> = Vec::new();
        let latent = decoder.latents().map(|latent| &latent.rope);
        for rope in decoder.attentions().filter_map(|x| x.rope.as_ref()).chain(latent) {
            require_multiple("the number of rotated dimensions", 2 * rope.inv_freq.len(), 16)?;
            if !ropes.contains(rope) {
                ropes.push(rope.clone());
            }
        }
        let pairs = ropes.iter().flat_map(|rope| {
            rope.inv_freq.iter().enumerate().map(|(pair, &inv_freq)| RotaryPair {
                inv_freq,
                magnitude: rope.magnitude,
                axis: mrope.map_or(0, |mrope| mrope.axis(pair) as u32),
            })
        });
        let (pairs, rows) = (pairs.collect::<Vec<_>>(), builder.rows_max());
        let positions = Positions {
            places: builder.scratch.activations("places", groups * rows * size_of::<Place>()),
            rows,
            turns: builder.scratch.activations("turns", rows * 2 * pairs.len() * 4),
            ropes,
        };
        let spec = &decoder.embedding;
        let own_table = || builder.table(&Weight::Dense(spec.table.clone()));
        let table = table.map_or_else(own_table, Ok)?;
        let per_layer = spec.per_layer.as_ref().map(|spec| PerLayerInputs::new(builder, spec));
        Ok(Self {
            table,
            scale: spec.scale,
            positions,
            rotary: Buffer::holding(builder.stream, &pairs)?,
            groups,
            slots: builder.limits.slots,
            per_layer: per_layer.transpose()?,
            kernel: builder.loader.ordered(with_hidden(Source::new(embed::FILE), builder.hidden)),
        })
    }

    pub fn run(&self, pass: &Pass, residual: &Residual) -> Result<()> {
        let features = pass.slots.features.as_ref();
        let args = embed::Args {
            step: pass.slots.step(),
            page_tables: pass.slots.page_tables(GroupId(0)),
            table: self.table.address(),
            features: features.map(Features::embeddings),
            feature_stride: features.map_or(0, Features::stride),
            rotary: self.rotary.address(),
            residual: residual.tokens.address(),
            places: self.positions.places(GroupId(0)),
            turns: self.positions.turns.address(),
            groups: self.groups as u32,
            slots: self.slots as u32,
            table_pages: pass.slots.table_pages(),
            places_stride: self.positions.rows as u32,
            pairs: self.positions.pairs() as u32,
            scale: self.scale,
        };
        let launch = Launch::new(pass.size.tokens, norm_threads(self.table.k));
        self.kernel.launch(pass.stream, launch, &args)?;
        self.per_layer.iter().try_for_each(|inputs| inputs.run(pass, &residual.tokens))
    }
}
