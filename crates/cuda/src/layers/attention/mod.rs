//! Paged causal attention: project, store keys and values, attend, and project back.

mod append;
mod kernel;
mod layers;
mod planner;
mod shape;

use baton_core::{LayerPlace, PAGE_TOKENS};
use baton_model as model;

use self::append::Append;
#[cfg(test)]
pub use self::{
    append::source as append_source,
    kernel::{fold_source, source as attention_source},
};
pub use self::{
    kernel::{AttentionKernel, Operands, Sinks},
    layers::{AttentionLayers, StoredLayer, shape_of},
    planner::Planner,
    shape::HeadShape,
};
use super::{
    Builder, Input, InputProjection, Op, OutputProjection, Pass, embedding::Embedding,
    residual::Term,
};
use crate::{
    error::Result,
    runtime::{
        Kernel, Launch, Region, Source,
        kernels::{fork_kv, output_gate},
    },
    step::{Encoder, Gather, Wanted},
};

pub(super) struct Attention {
    /// It ends in the rows of any gate.
    qkv: InputProjection,
    append: Append,
    /// Copies pages for the side branches of trees.
    fork: Option<Kernel>,
    kernel: AttentionKernel,
    gate: Option<Kernel>,
    gather: Gather,
    o: OutputProjection,
    /// Of a row of the heads' outputs.
    width: usize,
    place: LayerPlace,
    planner: usize,
    window: Option<u32>,
    sinks: Option<Sinks>,
    scale: f32,
    out_scale: f32,
    projected: Region,
    queries: Region,
    attended: Region,
}

impl Attention {
    pub fn new(
        builder: &mut Builder,
        layers: &mut AttentionLayers,
        embedding: &Embedding,
        whole: &model::Attention,
        input: &mut Input,
        out: Region,
    ) -> Result<Self> {
        let spec = &whole.part(builder.shard);
        let width = spec.heads * spec.head_dim;
        let stored = layers.stored[spec.cache_layer];
        let shape =
            HeadShape { heads: spec.heads, has_sinks: spec.sinks.is_some(), ..stored.shape };
        let (loader, stream) = (builder.loader, builder.stream);
        let inputs: Vec<_> = spec.linears().collect();
        let qkv = InputProjection::new(builder, &inputs[..inputs.len() - 1], input)?;
        let projected = builder.rows("qkv", qkv.linear.matrix.n);
        let queries = builder.rows("queries", shape.heads * shape.padded_dim());
        Ok(Self {
            append: Append::new(builder, whole, shape, stored, &embedding.positions)?,
            fork: builder.limits.branches.then(|| loader.overlapping(shape.source(fork_kv::FILE))),
            kernel: AttentionKernel::new(loader, &mut builder.scratch, shape),
            gather: Gather::new(loader),
            o: OutputProjection::new(builder, &whole.o, whole.columns(), out)?,
            width,
            place: stored.place,
            planner: layers.planner(Planner::new(
                shape,
                spec.window,
                loader.kernel_set,
                loader.gpu.multiprocessors,
            )),
            window: spec.window,
            sinks: spec.sinks.as_ref().map(|x| Sinks::new(stream, &x.to_f32())).transpose()?,
            scale: spec.scale * stored.scales.k,
            out_scale: stored.scales.v,
            attended: builder.rows("attended", width),
            gate: spec.gate.as_ref().map(|_| loader.overlapping(Source::new(output_gate::FILE))),
            qkv,
            projected,
            queries,
        })
    }

    fn apply_gate(&self, pass: &Pass, kernel: &Kernel) -> Result<()> {
        let (tokens, width, stride) = (pass.size.tokens, self.width, self.qkv.linear.matrix.n);
        let args = output_gate::Args {
            attended: self.attended.address(),
            gates: self.projected.address().offset(2 * (stride - width)),
            bias: self.qkv.linear.bias_address().map(|bias| bias.offset(4 * (stride - width))),
            tokens: tokens as u32,
            width: width as u32,
            stride: stride as u32,
        };
        kernel.launch(pass.stream, Launch::covering(tokens * width / 8, 256), &args)
    }

    fn fork_pages(&self, pass: &Pass, kernel: &Kernel) -> Result<()> {
        let args = fork_kv::Args {
            step: pass.slots.step(),
            page_tables: pass.slots.page_tables(self.place.group),
            pool: pass.pool.layer(self.place),
            page_stride: pass.pool.plane_bytes as u64,
            table_pages: pass.slots.table_pages(),
            first_page: pass.pool.first_fork_page(self.place),
        };
        let launch = Launch::new(pass.stream.gpu().multiprocessors, 32 * PAGE_TOKENS);
        kernel.launch(pass.stream, launch, &args)
    }
}

impl Op for Attention {
    fn output(&self) -> Term {
        self.o.term()
    }

    fn prepare(&self, pass: &Pass) -> Result<()> {
        let projected = self.projected.address();
        self.qkv.run(pass, projected)?;
        self.append.run(pass, &self.qkv.linear, projected, self.queries.address())?;
        match &self.fork {
            Some(kernel) if pass.size.forks => self.fork_pages(pass, kernel),
            _ => Ok(()),
        }
    }

    fn run(&self, pass: &Pass) -> Result<()> {
        let (Pass { stream, slots, pool, .. }, rows) = (pass, pass.rows());
        let mut attended = self.attended.address();
        let operands = Operands {
            step: slots.step(),
            page_tables: slots.page_tables(self.place.group),
            table_pages: slots.table_pages(),
            queries: self.queries.address(),
            pool: pool.layer(self.place),
            page_stride: pool.plane_bytes,
            first_fork_page: pool.first_fork_page(self.place),
            out: attended,
            window: self.window,
            sinks: self.sinks.as_ref(),
            scale: self.scale,
            out_scale: self.out_scale,
            list: Encoder::item_list(self.planner, pass.is_narrowed),
            folds_apart: pass.size.chunks,
        };
        self.kernel.run(stream, operands)?;
        self.gate.iter().try_for_each(|kernel| self.apply_gate(pass, kernel))?;
        if pass.is_narrowed {
            // The projections are spent, so their memory can take the rows that go on.
            let (picked, width) = (self.projected.address(), self.width);
            self.gather.run(stream, slots, Wanted::LogitTokens(rows), attended, picked, width)?;
            attended = picked;
        }
        self.o.run(pass, attended)
    }
}
