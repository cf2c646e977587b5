//! Gated DeltaNet and Mamba-2: project, convolve, take the state through the tokens, norm, and project back.

mod shape;

use baton_core::{StateLanes, UNCOMMITTED_TOKENS_MAX};
use baton_model::{self as model, Rule};

pub use self::shape::RecurrentShape;
use super::{
    Builder, Input, InputProjection, NarrowSite, Norm, Op, OutputProjection, Pass, residual::Term,
};
use crate::{
    CudaError,
    error::Result,
    linear::{Narrow, Operand},
    runtime::{
        Asleep, Buffer, Kernel, Launch, Region,
        kernels::{convolve, gated_norm, recur, recur_page, recurrent::States},
    },
};

/// A large step may have a single row, and blocks that find no work still take time to start and end. So
/// each multiprocessor gets at most this many, which take the work in turn.
const RECUR_BLOCKS_EACH: usize = 8;

pub(super) struct Recurrent {
    shape: RecurrentShape,
    /// Makes q, k, v and the gate.
    projection: InputProjection,
    /// Makes each head's dt, and any beta.
    rates: Narrow,
    rates_site: NarrowSite,
    /// `[taps, channels]`.
    convolution: Buffer,
    convolution_bias: Option<Buffer>,
    heads: Buffer,
    norm: Norm,
    o: OutputProjection,
    lanes: StateLanes,
    /// Where the layer starts in a lane's bytes.
    state_offset: usize,
    pending: Buffer,
    x_in_bf16: Region,
    projected: Region,
    convolved: Region,
    y: Region,
    convolve: Kernel,
    recur: Kernel,
    gated_norm: Kernel,
}

impl Recurrent {
    pub fn new(
        builder: &mut Builder,
        whole: &model::Recurrent,
        lanes: StateLanes,
        input: &mut Input,
        out: Region,
    ) -> Result<Self> {
        let spec = &whole.part(builder.shard);
        let &model::Recurrent { heads, key_heads, key_dim, value_dim, .. } = spec;
        let beta = if let Rule::Delta { beta } = &spec.rule { Some(beta) } else { None };
        let lag = (builder.limits.tree_nodes - 1).max(UNCOMMITTED_TOKENS_MAX as usize);
        let (taps, is_delta) = (spec.convolution.taps(), beta.is_some());
        let shape = RecurrentShape {
            heads,
            key_heads,
            key_dim,
            value_dim,
            taps,
            is_delta,
            lag,
            lanes: lanes.held,
        };
        shape.check()?;
        let (wide, narrow) = (
            [&spec.q, &spec.k, &spec.v, &spec.gate],
            Vec::from_iter([&spec.dt].into_iter().chain(beta)),
        );
        if wide.iter().chain(&narrow).any(|linear| linear.bias.is_some()) {
            return Err(CudaError::Unsupported(
                "the GPU takes no bias in a recurrent layer's input projections".into(),
            ));
        }

        let (loader, stream) = (builder.loader, builder.stream);
        let projection = InputProjection::new(builder, &wide, input)?;
        let by_channel = spec.convolution.weight.to_f32();
        let by_tap: Vec<_> =
            (0..taps).flat_map(|tap| by_channel[tap..].iter().copied().step_by(taps)).collect();
        let bias =
            spec.convolution.bias.as_ref().map(|bias| Buffer::holding(stream, &bias.to_f32()));
        let gains = if is_delta {
            spec.norm.gains(value_dim).repeat(heads)
        } else {
            spec.norm.gains(shape.values())
        };
        Ok(Self {
            shape,
            rates: builder.narrow("rates", &narrow, builder.limits.tokens)?,
            rates_site: NarrowSite::new(builder, &narrow),
            convolution: Buffer::holding(stream, &by_tap)?,
            convolution_bias: bias.transpose()?,
            heads: Buffer::holding(stream, &each_head(spec))?,
            norm: Norm::new(stream, &gains, spec.norm.eps)?,
            o: OutputProjection::new(builder, &whole.o, whole.columns(), out)?,
            lanes,
            state_offset: builder.state(shape.state_bytes()),
            pending: Buffer::sleeping_as(
                stream.gpu(),
                builder.limits.slots * shape.pending_bytes(),
                Asleep::Zeroed,
            )?,
            x_in_bf16: input.rows(builder, Operand::Bf16)?,
            projected: builder.rows("qkv", projection.linear.matrix.n),
            convolved: builder.rows("queries", shape.channels()),
            y: builder.rows("attended", shape.values()),
            projection,
            convolve: loader.overlapping(shape.source(convolve::FILE)),
            recur: loader.overlapping(shape.source(recur::FILE)),
            gated_norm: loader.overlapping(shape.norm_source()),
        })
    }

    fn states(&self, Pass { pool, slots, .. }: &Pass) -> States {
        let (pages, state_pages) = slots.state_pages();
        States {
            pool: pool.buffer.address().offset(self.lanes.offset),
            pages,
            pending: self.pending.address(),
            plane_stride: (pool.pages * pool.plane_bytes) as u64,
            planes: pool.planes as u32,
            plane_bytes: pool.plane_bytes as u32,
            cell_bytes: self.lanes.bytes as u32,
            state_pages: state_pages as u32,
            offset: self.state_offset as u32,
        }
    }
}

fn each_head(spec: &model::Recurrent) -> Vec<recur_page::Head> {
    let skips =
        if let Rule::Mamba2 { skip } = &spec.rule { skip.to_f32() } else { vec![0.0; spec.heads] };
    let heads = spec.dt_bias.to_f32().into_iter().zip(spec.a_log.to_f32()).zip(skips);
    heads
        .map(|((dt_bias, a_log), skip)| recur_page::Head { dt_bias, rate: a_log.exp(), skip })
        .collect()
}

impl Op for Recurrent {
    fn output(&self) -> Term {
        self.o.term()
    }

    fn run(&self, pass: &Pass) -> Result<()> {
        let (Pass { stream, gemm, slots, .. }, tokens, shape) = (pass, pass.rows(), self.shape);
        let [projected, convolved, y] =
            [&self.projected, &self.convolved, &self.y].map(Region::address);
        let (step, states) = (slots.step(), self.states(pass));
        let (x, rates) = (self.x_in_bf16.address(), self.rates.out.address());
        self.projection.run(pass, projected)?;
        self.rates.run(stream, tokens, x, gemm.is_own_kernel(tokens), None)?;
        self.rates_site.run(pass, x, rates, self.rates.stride())?;

        let args = convolve::Args {
            step,
            states,
            projected,
            weights: self.convolution.address(),
            bias: self.convolution_bias.as_ref().map(Buffer::address),
            out: convolved,
            l2_epsilon: Rule::L2_EPS,
        };
        self.convolve.launch(
            stream,
            Launch::new(tokens * shape.channels().div_ceil(1024), 128),
            &args,
        )?;
        let rate_stride = self.rates.stride() as u32;
        let rows = slots.rows_max(tokens);
        // Rows of one token need little shared memory, so that more of their states can be on their way.
        let batch = if tokens <= rows { 1 } else { shape.pages_a_batch() };
        let args = recur_page::Args {
            step,
            states,
            projected,
            convolved,
            rates,
            heads: self.heads.address(),
            y,
            rate_stride,
            batch: batch as u32,
        };
        let blocks = (rows * shape.slabs()).min(RECUR_BLOCKS_EACH * stream.gpu().multiprocessors);
        let launch = Launch {
            shared_bytes: 2 * batch * shape.page_bytes(),
            ..Launch::new(blocks, 2 * shape.slab_columns())
        };
        self.recur.launch(stream, launch, &args)?;
        let (pending, norm) = (states.pending, Norm::argument(Some(&self.norm)));
        let args =
            gated_norm::Args { step, pending, projected, convolved, rates, y, norm, rate_stride };
        self.gated_norm.launch(stream, Launch::new(tokens * shape.norm_blocks(), 128), &args)?;

        self.o.run(pass, y)
    }
}
