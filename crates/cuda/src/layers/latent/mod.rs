//! Latent attention in the absorbed form: project down, store each token's entry, bring each query
//! head into the latents' space, attend, and project each head's mix of latents back.

mod chooser;
mod head_gemm;
mod indexer;
mod kernel;
mod layers;
mod planner;
mod rotation;
mod shape;

use baton_core::{GroupId, LayerPlace};
use baton_model as model;

pub use self::{
    chooser::{Chooser, IndexShape, Scoring},
    head_gemm::{HeadGemm, HeadProduct, Heads},
    kernel::{LatentKernel, Operands, Pages},
    layers::LatentLayers,
    planner::Planner,
    shape::LatentShape,
};
use self::{indexer::Indexer, rotation::Rotation};
#[cfg(test)]
pub use self::{indexer::append_source as index_append_source, kernel::source as latent_source};
use super::{
    Builder, Input, InputProjection, Norm, Op, OutputProjection, Pass, Projection,
    attention::AttentionLayers, embedding::Embedding, residual::Term,
};
use crate::{
    adapters::{Copies, Site},
    error::Result,
    linear::{Linear, Matrix, Output},
    runtime::{Kernel, Launch, Region, kernels::latent_append},
    step::Encoder,
};

/// All latent layers and indexers keep every page, so they have one page table.
const GROUP: GroupId = GroupId(0);

fn pages(pass: &Pass, place: LayerPlace) -> Pages {
    assert_eq!(place.group, GROUP);
    Pages { first: pass.pool.layer(place), stride: pass.pool.plane_bytes }
}

/// The second half of the queries' projection.
struct Bottleneck {
    norm: Norm,
    normed: Region,
    /// It ends in the rows of any indexer's queries.
    up: Projection,
    out: Region,
}

pub(super) struct Latent {
    shape: LatentShape,
    nope_dim: usize,
    value_dim: usize,
    /// Makes the latent, the rotary key, the bottleneck or else the queries, and any indexer's key.
    down: InputProjection,
    kv_norm: Norm,
    bottleneck: Option<Bottleneck>,
    rotation: Rotation,
    append: Kernel,
    indexer: Option<Indexer>,
    kv_up: Matrix,
    absorb: HeadGemm,
    absorb_site: Option<Site>,
    kernel: LatentKernel,
    expand: HeadGemm,
    expand_site: Option<Site>,
    o: OutputProjection,
    place: LayerPlace,
    planner: usize,
    scale: f32,
    projected: Region,
    chosen: Option<Region>,
    /// Attention leaves each head's mix of latents in place of its query.
    queries: Region,
    attended: Region,
}

impl Latent {
    pub fn new(
        builder: &mut Builder,
        layers: &AttentionLayers,
        embedding: &Embedding,
        whole: &model::Latent,
        input: &mut Input,
        out: Region,
    ) -> Result<Self> {
        let spec = &whole.part(builder.shard);
        let (loader, limits, positions) = (builder.loader, builder.limits, &embedding.positions);
        let layer = layers.latent.each[spec.cache_layer];
        let planner = layers.latent.planners[layer.planner];
        let (shape, &model::Latent { nope_dim, value_dim, .. }) = (planner.shape, spec);
        builder.require_width("num_attention_heads * v_head_dim", spec.o.inputs())?;

        let first_q = spec.q_down.as_ref().map_or(&spec.q, |down| &down.linear);
        let index_k = spec.indexer().map(|indexer| &indexer.k);
        let parts = Vec::from_iter([&spec.kv_down, first_q].into_iter().chain(index_k));
        let down = InputProjection::new(builder, &parts, input)?;
        let bottleneck = spec.q_down.as_ref().map(|down| Bottleneck::new(builder, spec, down));
        let bottleneck = bottleneck.transpose()?;
        let indexer = spec.indexer().map(|indexer| {
            let place = layers.layout.layers[layer.index_cache_layer];
            Indexer::new(builder, (spec, indexer), place, positions, input)
        });
        let indexer = indexer.transpose()?;
        let head_gemm = |inputs, outputs, transposed| {
            HeadGemm::new(loader, shape.heads, HeadProduct { inputs, outputs, transposed })
        };
        let keys = || Copies::of_heads((0..shape.heads).map(|head| spec.key_up(head)), true);
        let values = || Copies::of_heads((0..shape.heads).map(|head| spec.value_up(head)), false);
        Ok(Self {
            shape,
            nope_dim,
            value_dim,
            kv_norm: builder.norm(&spec.kv_norm, shape.latent_dim)?,
            bottleneck,
            rotation: Rotation::new(loader, positions, &spec.rope, spec.pairing),
            append: loader.overlapping(shape.source(latent_append::FILE)),
            indexer,
            kv_up: builder.widened(&spec.kv_up)?,
            absorb: head_gemm(nope_dim, shape.latent_dim, true),
            absorb_site: builder.site(keys, Output::Bf16),
            kernel: LatentKernel::new(loader, &mut builder.scratch, planner),
            expand: head_gemm(shape.latent_dim, value_dim, false),
            expand_site: builder.site(values, Output::Bf16),
            o: OutputProjection::new(builder, &whole.o, whole.columns(), out)?,
            place: layers.layout.layers[spec.cache_layer],
            planner: layer.planner,
            scale: spec.scale,
            projected: builder.rows("latents", down.linear.matrix.n),
            chosen: shape.top_k.map(|k| chooser::chosen_keys(&mut builder.scratch, &limits, k)),
            queries: builder.rows("queries", shape.heads * shape.query_dim()),
            attended: builder.rows("attended", shape.heads * value_dim),
            down,
        })
    }

    fn append(&self, pass: &Pass) -> Result<()> {
        let (pages, bottleneck) = (pages(pass, self.place), self.bottleneck.as_ref());
        let args = latent_append::Args {
            projected: self.projected.address(),
            bias: self.down.linear.bias_address(),
            latent_norm: Norm::argument(Some(&self.kv_norm)),
            bottleneck_norm: Norm::argument(bottleneck.map(|x| &x.norm)),
            rotary: self.rotation.argument(),
            places: self.rotation.places(),
            out: bottleneck.map(|x| x.normed.address()),
            pool: pages.first,
            page_stride: pages.stride as u64,
            stride: self.down.linear.matrix.n as u32,
            bottleneck: bottleneck.map_or(0, |x| x.up.linear.matrix.k as u32),
        };
        self.append.launch(pass.stream, Launch::new(pass.rows(), 256), &args)
    }

    /// Finishes the queries' projection, and has any indexer choose their keys.
    fn project_queries(&self, pass: &Pass) -> Result<Heads> {
        let head_stride = self.nope_dim + self.shape.rope_dim;
        let heads = |rows: &Region, made_by: &Linear| Heads {
            first: rows.address(),
            token_stride: made_by.matrix.n,
            head_stride,
        };
        let after_entry = heads(&self.projected, &self.down.linear).after(self.shape.query_dim());
        let Some(Bottleneck { normed, up, out, .. }) = &self.bottleneck else {
            return Ok(after_entry);
        };
        let queries = heads(out, &up.linear);
        up.run(pass, normed.address(), queries.first)?;
        if let Some(indexer) = &self.indexer {
            let index_queries = queries.after(self.shape.heads * head_stride);
            indexer.run(pass, after_entry.after(up.linear.matrix.k), index_queries)?;
        }
        Ok(queries)
    }
}

impl Bottleneck {
    fn new(builder: &mut Builder, spec: &model::Latent, down: &model::Bottleneck) -> Result<Self> {
        let width = down.linear.outputs();
        builder.require_width("q_lora_rank", width)?;
        let index_q = spec.indexer().map(|indexer| &indexer.q);
        let up = Projection::new(builder, &Vec::from_iter([&spec.q].into_iter().chain(index_q)))?;
        Ok(Self {
            norm: builder.norm(&down.norm, width)?,
            normed: builder.rows("bottleneck", width),
            out: builder.rows("qkv", up.linear.matrix.n),
            up,
        })
    }
}

impl Op for Latent {
    fn output(&self) -> Term {
        self.o.term()
    }

    fn prepare(&self, pass: &Pass) -> Result<()> {
        self.down.run(pass, self.projected.address())?;
        self.append(pass)
    }

    fn run(&self, pass: &Pass) -> Result<()> {
        let (stream, rows) = (pass.stream, pass.rows());
        let LatentShape { heads, latent_dim, rope_dim, .. } = self.shape;
        let projected = self.project_queries(pass)?;
        let queries = Heads::packed(self.queries.address(), heads, self.shape.query_dim());
        let up_from = |row: usize| {
            let first = self.kv_up.address().offset(self.kv_up.values_at(row));
            (first, (self.nope_dim + self.value_dim) * latent_dim)
        };
        let (unturned, turned) = (projected.after(self.nope_dim), queries.after(latent_dim));
        self.rotation.turn(pass, [heads, rope_dim], unturned, turned)?;
        self.absorb.run(stream, rows, projected, up_from(0), queries)?;
        let adapt = |site: &Option<Site>, x: Heads, y: Heads| {
            site.iter().try_for_each(|site| pass.adapt(site, x.into(), y.into()))
        };
        adapt(&self.absorb_site, projected, queries)?;

        let operands = Operands {
            list: Encoder::item_list(self.planner, false),
            pages: pages(pass, self.place),
            chosen: self.chosen.as_ref().map(Region::address),
            queries: queries.first,
            out: queries.first,
            scale: self.scale,
        };
        self.kernel.run(stream, pass.slots, operands)?;

        let attended = Heads::packed(self.attended.address(), heads, self.value_dim);
        self.expand.run(stream, rows, queries, up_from(self.nope_dim), attended)?;
        adapt(&self.expand_site, queries, attended)?;
        self.o.run(pass, attended.first)
    }
}
