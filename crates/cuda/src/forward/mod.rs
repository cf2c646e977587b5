//! The model's forward pass: a fixed run of launches over fixed buffers. Everything that differs
//! from step to step is read from device memory, so any step can replay a captured pass.

mod args;

use baton_core::StepPlan;
use baton_model::ModelSpec;

use self::args::{AddNormArgs, EmbedArgs, RopeAppendArgs};
use crate::{
    CudaOptions,
    attention::{Attention, Operands},
    driver::{Address, Buffer, Kernel, Launch, Pinned, Stream},
    error::Result,
    experts::{Experts, Rows},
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
    weights::{DeviceWeights, Matrix, Mlp},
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
        let normed = self.scratch.normed.address();
        let tap = |layer, bias| match &self.taps {
            Some(taps) => taps.keep(stream, &self.scratch, tokens, layer, bias),
            None => Ok(()),
        };
        let mut last = None;
        for (index, layer) in self.weights.layers.iter().enumerate() {
            tap(index, last)?;
            if first_input.is_none() {
                self.add_norm(stream, tokens, last, &layer.attention_norm, Address::default())?;
            }
            self.attend(stream, pass, first_input.take().unwrap_or(normed), pool, index)?;
            self.add_norm(
                stream,
                tokens,
                Some(Buffer::address_of(&layer.o.bias)),
                &layer.mlp_norm,
                Address::default(),
            )?;
            last = Some(self.mlp(stream, tokens, &layer.mlp, exchange)?);
        }
        tap(self.weights.layers.len(), last)?;
        if logits == 0 {
            return Ok(());
        }
        self.add_norm(stream, logits, last, &self.weights.final_norm, self.slots.step.address())?;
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

    /// There is a `bias`, if only a null one, whenever `delta` has been written. With a `step`, only
    /// the rows that need logits are made, and those never in FP8.
    fn add_norm(
        &self,
        stream: &Stream,
        rows: usize,
        bias: Option<Address>,
        weight: &Buffer,
        step: Address,
    ) -> Result<()> {
        let args = AddNormArgs {
            residual: self.scratch.residual.address(),
            delta: bias.map(|_| self.scratch.delta.address()).unwrap_or_default(),
            bias: bias.unwrap_or_default(),
            weight: weight.address(),
            out: self.scratch.normed.address(),
            step,
            epsilon: self.spec.rms_norm_eps,
            delta_scale: self.spec.residual_scale,
            quantize: (self.fp8_weights && step == Address::default()).into(),
        };
        self.add_norm.launch(stream, Launch::new(rows, self.shape.norm_threads()), &args)
    }

    fn attend(
        &self,
        stream: &Stream,
        Pass { tokens, forks, .. }: Pass,
        x: Address,
        pool: &Pool,
        index: usize,
    ) -> Result<()> {
        let (scratch, layer) = (&self.scratch, &self.weights.layers[index]);
        let qkv = scratch.qkv.address();
        self.products.multiply(stream, tokens, x, &layer.qkv.matrix, qkv, Output::Bf16)?;
        let args = RopeAppendArgs {
            qkv,
            bias: Buffer::address_of(&layer.qkv.bias),
            query_norm: Buffer::address_of(&layer.query_norm),
            key_norm: Buffer::address_of(&layer.key_norm),
            places: scratch.places.address(),
            turns: scratch.turns.address(),
            queries: scratch.queries.address(),
            pool: pool.layer(index),
            tokens: tokens as u32,
            epsilon: self.spec.rms_norm_eps,
        };
        let threads = tokens * self.shape.qkv_heads() * self.shape.padded_dim() / 16;
        self.rope_append.launch(stream, Launch::new(threads.div_ceil(128), 128), &args)?;
        if let Some(forks) = self.forks.as_ref().filter(|_| forks) {
            forks.run(stream, &self.slots, pool, index)?;
        }
        let operands = Operands {
            queries: scratch.queries.address(),
            pool: pool.layer(index),
            first_fork_page: pool.first_fork_page(index),
            out: scratch.attended.address(),
            window: self.spec.layers[index].window,
            scale: self.spec.attention_scale,
        };
        self.attention.run(stream, &self.slots, operands)?;
        self.make_delta(stream, tokens, &scratch.attended, &layer.o.matrix)
    }

    /// Leaves the output in `delta`, and returns the bias that is still to be added.
    fn mlp(
        &self,
        stream: &Stream,
        tokens: usize,
        mlp: &Mlp,
        exchange: Option<&Communicator>,
    ) -> Result<Address> {
        let Scratch { normed, activated, delta, .. } = &self.scratch;
        let x = normed.address();
        match mlp {
            Mlp::Dense { gate_up, down } => {
                let w = (&gate_up.matrix, Buffer::address_of(&gate_up.bias));
                let scratch = self.scratch.gate_up.address();
                self.products.multiply_and_activate(
                    stream,
                    tokens,
                    x,
                    w,
                    scratch,
                    activated.address(),
                )?;
                self.make_delta(stream, tokens, activated, &down.matrix)?;
                Ok(Buffer::address_of(&down.bias))
            }
            Mlp::Experts(weights) => {
                let experts = self.experts.as_ref().expect("the model has experts");
                let rows =
                    Rows { tokens, step: self.slots.step.address(), x, out: delta.address() };
                experts.run(stream, weights, rows, exchange)?;
                Ok(Address::default())
            }
        }
    }

    /// The product that ends attention or an MLP.
    fn make_delta(&self, stream: &Stream, rows: usize, x: &Buffer, w: &Matrix) -> Result<()> {
        let (quantized, delta) = (self.scratch.quantized.address(), self.scratch.delta.address());
        self.products.quantize_and_multiply(stream, rows, x.address(), w, quantized, delta)
    }
}
