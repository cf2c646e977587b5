//! The model's forward pass: a fixed run of launches over fixed buffers. Everything that differs
//! from step to step is read from device memory, so any step can replay a captured pass.

use baton_model::ModelSpec;

use crate::{
    attention::{Attention, Operands},
    driver::{Address, Buffer, Kernel, Launch, Stream},
    error::Result,
    kernels::{Loader, Shape},
    pool::Pool,
    product::{Output, Products, Use, room_for},
    sampler::Logits,
    slots::Slots,
    step::Limits,
    weights::{DeviceWeights, Layer, Projection},
};

#[repr(C)]
struct EmbedArgs {
    step: Address,
    page_tables: Address,
    table: Address,
    inv_freq: Address,
    residual: Address,
    places: Address,
    turns: Address,
    table_pages: u32,
    magnitude: f32,
}

#[repr(C)]
struct AddNormArgs {
    residual: Address,
    delta: Address,
    bias: Address,
    weight: Address,
    out: Address,
    step: Address,
    epsilon: f32,
}

#[repr(C)]
struct RopeAppendArgs {
    qkv: Address,
    bias: Address,
    query_norm: Address,
    key_norm: Address,
    places: Address,
    turns: Address,
    queries: Address,
    pool: Address,
    tokens: u32,
    epsilon: f32,
}

/// Memory that holds nothing from one step to the next.
pub struct Scratch {
    places: Buffer,
    turns: Buffer,
    residual: Buffer,
    normed: Buffer,
    qkv: Buffer,
    queries: Buffer,
    attended: Buffer,
    gate_up: Buffer,
    activated: Buffer,
    /// The output of a layer's attention or MLP, until the next norm adds it to the residual.
    delta: Buffer,
    logits: Buffer,
}

impl Scratch {
    fn new(
        stream: &Stream,
        spec: &ModelSpec,
        shape: Shape,
        limits: &Limits,
        logits: usize,
    ) -> Result<Self> {
        let rows = room_for(limits.tokens.max(limits.slots));
        let bf16_rows = |width: usize| Buffer::zeroed(stream, rows * width * 2);
        Ok(Self {
            places: Buffer::zeroed(stream, rows * 16)?,
            turns: Buffer::zeroed(stream, rows * shape.head_dim * 4)?,
            residual: bf16_rows(shape.hidden)?,
            normed: bf16_rows(shape.hidden)?,
            qkv: bf16_rows(shape.qkv_heads() * shape.head_dim)?,
            queries: bf16_rows(shape.heads * shape.padded_dim())?,
            attended: bf16_rows(shape.heads * shape.head_dim)?,
            gate_up: bf16_rows(2 * spec.intermediate_size)?,
            activated: bf16_rows(spec.intermediate_size)?,
            delta: bf16_rows(shape.hidden)?,
            logits: Buffer::zeroed(stream, room_for(limits.slots) * logits * 4)?,
        })
    }

    #[cfg(all(test, feature = "gpu-tests"))]
    pub fn buffers(&self) -> [&Buffer; 11] {
        let Self {
            places,
            turns,
            residual,
            normed,
            qkv,
            queries,
            attended,
            gate_up,
            activated,
            delta,
            logits,
        } = self;
        [places, turns, residual, normed, qkv, queries, attended, gate_up, activated, delta, logits]
    }
}

pub struct Forward {
    spec: ModelSpec,
    shape: Shape,
    weights: DeviceWeights,
    inv_freq: Buffer,
    pub slots: Slots,
    pub scratch: Scratch,
    embed: Kernel,
    add_norm: Kernel,
    rope_append: Kernel,
    pub attention: Attention,
    products: Products,
}

impl Forward {
    pub fn new(
        loader: Loader,
        stream: &Stream,
        spec: &ModelSpec,
        weights: DeviceWeights,
        limits: &Limits,
        invariant: bool,
    ) -> Result<Self> {
        let shape = Shape::of(spec)?;
        let layer = &weights.layers[0];
        let uses = [
            (&layer.qkv.matrix, Output::Bf16, limits.tokens),
            (&layer.o.matrix, Output::Bf16, limits.tokens),
            (&layer.gate_up.matrix, Output::Activated, limits.tokens),
            (&layer.down.matrix, Output::Bf16, limits.tokens),
            (weights.head(), Output::F32, limits.slots),
        ];
        let uses = uses.map(|(w, output, rows_max)| Use { w, output, rows_max });
        let attention = Attention::new(loader, stream, shape)?;
        Ok(Self {
            spec: spec.clone(),
            shape,
            products: Products::new(loader, stream, &uses, invariant)?,
            inv_freq: Buffer::holding(stream, &spec.rope.inv_freq)?,
            slots: Slots::new(loader, stream, limits, &attention.planner)?,
            scratch: Scratch::new(stream, spec, shape, limits, weights.head().n)?,
            embed: loader.ordered(shape.embed())?,
            add_norm: loader.overlapping(shape.add_norm())?,
            rope_append: loader.overlapping(shape.rope_append())?,
            attention,
            weights,
        })
    }

    pub fn logits(&self) -> Logits {
        Logits {
            values: self.scratch.logits.address(),
            stride: self.weights.head().n,
            places: self.scratch.places.address(),
            slots: self.slots.states.address(),
        }
    }

    /// Launches the pass for up to `tokens` tokens and `logits` rows of logits.
    pub fn enqueue(
        &self,
        stream: &Stream,
        pool: &Pool,
        tokens: usize,
        logits: usize,
    ) -> Result<()> {
        self.slots.begin_step(stream)?;
        self.embed(stream, tokens)?;
        let mut last = None;
        for (index, layer) in self.weights.layers.iter().enumerate() {
            self.add_norm(stream, tokens, last, &layer.attention_norm, Address::default())?;
            self.attend(stream, tokens, layer, pool.layer(index), self.spec.layers[index].window)?;
            self.add_norm(stream, tokens, Some(&layer.o), &layer.mlp_norm, Address::default())?;
            self.mlp(stream, tokens, layer)?;
            last = Some(&layer.down);
        }
        if logits == 0 {
            return Ok(());
        }
        self.add_norm(stream, logits, last, &self.weights.final_norm, self.slots.step.address())?;
        let (normed, out) = (self.scratch.normed.address(), self.scratch.logits.address());
        self.products.multiply(stream, logits, normed, self.weights.head(), out, Output::F32)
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
        };
        self.embed.launch(stream, Launch::new(tokens, self.shape.norm_threads()), &args)
    }

    /// `from` is the projection that wrote `delta`. With a `step`, only logits' rows are made.
    fn add_norm(
        &self,
        stream: &Stream,
        rows: usize,
        from: Option<&Projection>,
        weight: &Buffer,
        step: Address,
    ) -> Result<()> {
        let args = AddNormArgs {
            residual: self.scratch.residual.address(),
            delta: from.map(|_| self.scratch.delta.address()).unwrap_or_default(),
            bias: from.map(|from| Buffer::address_of(&from.bias)).unwrap_or_default(),
            weight: weight.address(),
            out: self.scratch.normed.address(),
            step,
            epsilon: self.spec.rms_norm_eps,
        };
        self.add_norm.launch(stream, Launch::new(rows, self.shape.norm_threads()), &args)
    }

    fn attend(
        &self,
        stream: &Stream,
        tokens: usize,
        layer: &Layer,
        pool: Address,
        window: Option<u32>,
    ) -> Result<()> {
        let scratch = &self.scratch;
        self.project(stream, tokens, &scratch.normed, &layer.qkv, &scratch.qkv)?;
        let args = RopeAppendArgs {
            qkv: scratch.qkv.address(),
            bias: Buffer::address_of(&layer.qkv.bias),
            query_norm: Buffer::address_of(&layer.query_norm),
            key_norm: Buffer::address_of(&layer.key_norm),
            places: scratch.places.address(),
            turns: scratch.turns.address(),
            queries: scratch.queries.address(),
            pool,
            tokens: tokens as u32,
            epsilon: self.spec.rms_norm_eps,
        };
        let threads = tokens * self.shape.qkv_heads() * self.shape.padded_dim() / 16;
        self.rope_append.launch(stream, Launch::new(threads.div_ceil(128), 128), &args)?;
        let operands = Operands {
            queries: scratch.queries.address(),
            pool,
            out: scratch.attended.address(),
            window,
            scale: self.spec.attention_scale,
        };
        self.attention.run(stream, &self.slots, operands)?;
        self.project(stream, tokens, &scratch.attended, &layer.o, &scratch.delta)
    }

    fn mlp(&self, stream: &Stream, tokens: usize, layer: &Layer) -> Result<()> {
        let Scratch { normed, gate_up, activated, delta, .. } = &self.scratch;
        let w = (&layer.gate_up.matrix, Buffer::address_of(&layer.gate_up.bias));
        let (x, out) = (normed.address(), activated.address());
        self.products.multiply_and_activate(stream, tokens, x, w, gate_up.address(), out)?;
        self.project(stream, tokens, activated, &layer.down, delta)
    }

    fn project(
        &self,
        stream: &Stream,
        rows: usize,
        x: &Buffer,
        by: &Projection,
        out: &Buffer,
    ) -> Result<()> {
        self.products.multiply(stream, rows, x.address(), &by.matrix, out.address(), Output::Bf16)
    }
}
