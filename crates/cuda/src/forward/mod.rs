//! The model's forward pass: a fixed run of launches over fixed buffers. Everything that differs
//! from step to step is read from device memory, so any step can replay a captured pass.

mod args;
mod layer;

use baton_core::StepPlan;
use baton_model::ModelSpec;

use self::{
    args::EmbedArgs,
    layer::{Normed, Residual},
};
use crate::{
    CudaOptions,
    attention::Attention,
    driver::{Address, Buffer, Kernel, Launch, Pinned, Stream},
    error::Result,
    experts::Experts,
    gather::Gather,
    group::Communicator,
    kernels::{Family, Loader, Shape},
    pool::Pool,
    product::{Output, Products, Use},
    sampler::Logits,
    scratch::Scratch,
    slots::Slots,
    step::{self, Limits},
    taps::Taps,
    trees::Forks,
    weights::{DeviceWeights, Mlp},
};

/// The most that a pass has to do.
#[derive(Clone, Copy)]
pub struct Pass {
    pub tokens: usize,
    pub logits: usize,
    /// Whether a tree may have a side branch.
    pub forks: bool,
}

pub struct Forward {
    spec: ModelSpec,
    shape: Shape,
    pub weights: DeviceWeights,
    /// The most rows of logits in one product.
    head_rows: usize,
    inv_freq: Buffer,
    pub slots: Slots,
    pub scratch: Scratch,
    embed: Kernel,
    add_norm: Kernel,
    rope_append: Kernel,
    pub gather: Gather,
    pub attention: Attention,
    products: Products,
    fp8_weights: bool,
    pub experts: Option<Experts>,
    forks: Option<Forks>,
    pub taps: Option<Taps>,
}

impl Forward {
    pub fn new(
        loader: Loader,
        stream: &Stream,
        spec: &ModelSpec,
        weights: DeviceWeights,
        limits: &Limits,
        options: &CudaOptions,
    ) -> Result<Self> {
        let (shape, placement) = (Shape::of(spec, options.fp8)?, options.placement);
        // A portable product's bits follow from its largest size, which trees must not change.
        let head_rows = if loader.family == Family::Hopper { limits.logits } else { limits.slots };
        let mut uses = vec![Use { w: &weights.head, output: Output::F32, rows_max: head_rows }];
        for layer in &weights.layers {
            let usage = |w, output| Use { w, output, rows_max: limits.tokens };
            uses.extend([&layer.qkv, &layer.o].map(|by| usage(&by.matrix, Output::Bf16)));
            if let Mlp::Dense { gate_up, down } = &layer.mlp {
                uses.push(usage(&gate_up.matrix, Output::Activated));
                uses.push(usage(&down.matrix, Output::Bf16));
            }
        }
        let experts = spec
            .experts
            .as_ref()
            .map(|experts| Experts::new(loader, stream, experts, shape.hidden, limits, placement));
        let attention = Attention::new(loader, stream, shape)?;
        Ok(Self {
            spec: spec.clone(),
            shape,
            products: Products::new(loader, stream, &uses, options.deterministic)?,
            fp8_weights: options.fp8.weights,
            inv_freq: Buffer::holding(stream, &spec.rope.inv_freq)?,
            slots: Slots::new(loader, stream, limits, &attention.planner)?,
            scratch: Scratch::new(stream, spec, shape, limits, weights.head.n)?,
            embed: loader.ordered(shape.embed())?,
            add_norm: loader.overlapping(shape.add_norm())?,
            rope_append: loader.overlapping(shape.rope_append())?,
            gather: Gather::new(loader, shape)?,
            experts: experts.transpose()?,
            forks: limits.branches.then(|| Forks::new(loader, shape)).transpose()?,
            taps: None,
            head_rows,
            attention,
            weights,
        })
    }

    pub fn logits(&self) -> Logits {
        Logits {
            values: self.scratch.logits.address(),
            stride: self.weights.head.n,
            places: self.scratch.places.address(),
            step: self.slots.step.address(),
            slots: self.slots.states.address(),
        }
    }

    /// Starts copying the description of the next pass to the device, by way of `words` and `pinned`.
    pub fn send(
        &self,
        stream: &Stream,
        plan: &StepPlan,
        states: &[u32],
        words: &mut Vec<u32>,
        pinned: &mut Pinned,
    ) -> Result<()> {
        step::encode(plan, &self.attention.planner, states, words);
        pinned.store(words)?;
        pinned.send(stream, 0..size_of_val(&words[..]), &self.slots.step, 0)
    }

    /// Launches a pass as far as the embeddings, which start the residual stream.
    pub fn begin(&self, stream: &Stream, tokens: usize) -> Result<()> {
        self.slots.begin_step(stream)?;
        self.embed(stream, tokens)
    }

    /// Launches the rest. Shared experts need the group's `exchange`. With `first_input`, the first
    /// layer's q, k and v read that, and not the norm of the residual stream.
    pub fn finish(
        &self,
        stream: &Stream,
        pool: &Pool,
        exchange: Option<&Communicator>,
        pass: Pass,
        mut first_input: Option<Address>,
    ) -> Result<()> {
        let Pass { tokens, logits, .. } = pass;
        let (scratch, layers) = (&self.scratch, &self.weights.layers);
        let normed = scratch.normed.address();
        let tap = |layer, bias| match &self.taps {
            Some(taps) => taps.keep(stream, scratch, tokens, layer, bias),
            None => Ok(()),
        };
        // Of most tokens, the last layer has to make only the keys and values. But a tap keeps every
        // token, and ranks that share experts exchange as many as they have agreed on.
        let may_narrow = logits < tokens
            && !self.taps.as_ref().is_some_and(|taps| taps.keeps(layers.len()))
            && !self.experts.as_ref().is_some_and(Experts::are_shared);
        let mut rows = Residual { at: scratch.residual.address(), rows: tokens };
        let mut last = None;
        for (index, layer) in layers.iter().enumerate() {
            let narrows = may_narrow && index + 1 == layers.len();
            tap(index, last)?;
            if first_input.is_none() {
                self.add_norm(stream, rows, last, &layer.attention_norm, Normed::ForLayer)?;
            }
            self.append_kv(stream, pass, first_input.take().unwrap_or(normed), pool, index)?;
            if narrows && logits == 0 {
                return Ok(());
            }
            let mut attended = self.attend(stream, pool, index, narrows)?;
            if narrows {
                (rows, attended) = self.narrow(stream, logits)?;
            }
            self.make_delta(stream, rows.rows, attended, &layer.o.matrix)?;
            let bias = Some(Buffer::address_of(&layer.o.bias));
            self.add_norm(stream, rows, bias, &layer.mlp_norm, Normed::ForLayer)?;
            last = Some(self.mlp(stream, rows.rows, &layer.mlp, exchange)?);
        }
        tap(layers.len(), last)?;
        if logits == 0 {
            return Ok(());
        }
        let (rows, purpose) =
            (Residual { rows: logits, ..rows }, Normed::ForHead { picks: !may_narrow });
        self.add_norm(stream, rows, last, &self.weights.final_norm, purpose)?;
        let head = &self.weights.head;
        (0..logits).step_by(self.head_rows).try_for_each(|first| {
            let x = normed.offset(first * head.k * 2);
            let out = self.scratch.logits.address().offset(first * head.n * 4);
            let rows = self.head_rows.min(logits - first);
            self.products.multiply(stream, rows, x, head, out, Output::F32)
        })
    }

    fn embed(&self, stream: &Stream, tokens: usize) -> Result<()> {
        let args = EmbedArgs {
            step: self.slots.step.address(),
            page_tables: self.slots.page_tables.address(),
            table: self.weights.embedding.buffer.address(),
            inv_freq: self.inv_freq.address(),
            residual: self.scratch.residual.address(),
            places: self.scratch.places.address(),
            turns: self.scratch.turns.address(),
            table_pages: self.slots.table_pages,
            magnitude: self.spec.rope.magnitude,
            scale: self.spec.embedding_scale,
        };
        self.embed.launch(stream, Launch::new(tokens, self.shape.norm_threads()), &args)
    }
}
