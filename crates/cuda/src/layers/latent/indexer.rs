//! The indexer of sparse attention: it stores a key for each token, and chooses what each one reads.

use baton_core::LayerPlace;
use baton_model as model;

use super::{
    Chooser, Heads, IndexShape, Scoring, pages,
    rotation::{self, Rotation},
    shape::require_size,
};
use crate::{
    error::Result,
    layers::{Builder, Input, NarrowSite, Norm, Pass, embedding::Positions},
    linear::{Narrow, Operand},
    runtime::{Buffer, Kernel, Launch, Region, Source, kernels::index_append},
};

/// A warp keeps this many values of a token's queries in its registers.
const QUERY_VALUES_MAX: usize = 8192;

pub fn append_source(head_dim: usize, rope_dim: usize) -> Source {
    rotation::source(index_append::FILE, rope_dim).with("INDEX_DIM", head_dim)
}

pub struct Indexer {
    shape: IndexShape,
    place: LayerPlace,
    norm: Norm,
    norm_bias: Buffer,
    rotation: Rotation,
    append: Kernel,
    weights: Narrow,
    weights_site: NarrowSite,
    chooser: Chooser,
    x: Region,
    queries: Region,
}

impl Indexer {
    pub fn new(
        builder: &mut Builder,
        (layer, spec): (&model::Latent, &model::Indexer),
        place: LayerPlace,
        positions: &Positions,
        input: &mut Input,
    ) -> Result<Self> {
        let &model::Indexer { heads, head_dim, top_k, ref k_norm, .. } = spec;
        require_size("index_head_dim", head_dim, 32, 128)?;
        require_size("index_n_heads", heads, 8, QUERY_VALUES_MAX / head_dim)?;
        let (loader, stream, limits) = (builder.loader, builder.stream, builder.limits);
        let shape = IndexShape { heads, head_dim, top_k };
        Ok(Self {
            shape,
            place,
            norm: Norm::new(stream, &k_norm.weight.to_f32(), k_norm.eps)?,
            norm_bias: Buffer::holding(stream, &k_norm.bias.to_f32())?,
            rotation: Rotation::new(loader, positions, &layer.rope, spec.pairing),
            append: loader.overlapping(append_source(head_dim, layer.rope_dim)),
            weights: builder.narrow("index weights", &[&spec.weights], limits.tokens)?,
            weights_site: NarrowSite::new(builder, &[&spec.weights]),
            chooser: Chooser::new(loader, &mut builder.scratch, shape, &limits),
            x: input.rows(builder, Operand::Bf16)?,
            queries: builder.rows("index queries", heads * head_dim),
        })
    }

    /// Both are as their projections leave them. Their head strides are not read.
    pub fn run(&self, pass: &Pass, keys: Heads, queries: Heads) -> Result<()> {
        let (stream, tokens, pages) = (pass.stream, pass.rows(), pages(pass, self.place));
        let args = index_append::Args {
            projected: keys.first,
            norm: Norm::argument(Some(&self.norm)),
            bias: self.norm_bias.address(),
            rotary: self.rotation.argument(),
            places: self.rotation.places(),
            pool: pages.first,
            page_stride: pages.stride as u64,
            tokens: tokens as u32,
            stride: keys.token_stride as u32,
        };
        self.append.launch(stream, Launch::covering(32 * tokens, 128), &args)?;

        let IndexShape { heads, head_dim, .. } = self.shape;
        let turned = Heads::packed(self.queries.address(), heads, head_dim);
        self.rotation.turn(
            pass,
            [heads, head_dim],
            Heads { head_stride: head_dim, ..queries },
            turned,
        )?;
        self.weights.run(stream, tokens, self.x.address(), false, None)?;
        let weights = (self.weights.out.address(), self.weights.stride());
        self.weights_site.run(pass, self.x.address(), weights.0, weights.1)?;
        let scoring = Scoring { keys: pages, queries: turned.first, weights };
        self.chooser.run(stream, pass.slots, tokens, scoring)
    }
}
