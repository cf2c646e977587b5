//! A forward pass's activations, which hold nothing from one step to the next.

use baton_model::ModelSpec;

use crate::{
    driver::{Buffer, Stream},
    error::Result,
    kernels::Shape,
    product::room_for,
    quantize::SCALE_BYTES,
    step::Limits,
};

pub struct Scratch {
    pub places: Buffer,
    pub turns: Buffer,
    pub residual: Buffer,
    /// Of just the tokens that logits follow, for the last layer.
    pub logit_residual: Buffer,
    pub normed: Buffer,
    pub qkv: Buffer,
    pub queries: Buffer,
    pub attended: Buffer,
    pub gate_up: Buffer,
    pub activated: Buffer,
    /// The output of a layer's attention or MLP, until the next norm adds it to the residual.
    pub delta: Buffer,
    /// A product's input in FP8, unless a norm made it.
    pub quantized: Buffer,
    pub logits: Buffer,
}

impl Scratch {
    /// `logits` is the length of a row of them.
    pub fn new(
        stream: &Stream,
        spec: &ModelSpec,
        shape: Shape,
        limits: &Limits,
        logits: usize,
    ) -> Result<Self> {
        let rows = room_for(limits.tokens).max(limits.logit_room());
        let bf16_rows = |width: usize| Buffer::zeroed(stream, rows * width * 2);
        let widest_input = spec.intermediate_size.max(shape.heads * shape.head_dim);
        Ok(Self {
            places: Buffer::zeroed(stream, rows * 16)?,
            turns: Buffer::zeroed(stream, rows * shape.head_dim * 4)?,
            residual: bf16_rows(shape.hidden)?,
            logit_residual: Buffer::zeroed(stream, limits.logits * shape.hidden * 2)?,
            normed: bf16_rows(shape.hidden + SCALE_BYTES / 2)?,
            qkv: bf16_rows(shape.qkv_heads() * shape.head_dim)?,
            queries: bf16_rows(shape.heads * shape.padded_dim())?,
            attended: bf16_rows(shape.heads * shape.head_dim)?,
            gate_up: bf16_rows(2 * spec.intermediate_size)?,
            activated: bf16_rows(spec.intermediate_size)?,
            delta: bf16_rows(shape.hidden)?,
            quantized: Buffer::zeroed(stream, rows * (widest_input + SCALE_BYTES))?,
            logits: Buffer::zeroed(stream, limits.logit_room() * logits * 4)?,
        })
    }

    #[cfg(all(test, feature = "gpu-tests"))]
    pub fn buffers(&self) -> Vec<&Buffer> {
        let Self { places, turns, residual, logit_residual, normed, qkv, queries, .. } = self;
        let Self { attended, gate_up, activated, delta, quantized, logits, .. } = self;
        vec![
            places,
            turns,
            residual,
            logit_residual,
            normed,
            qkv,
            queries,
            attended,
            gate_up,
            activated,
            delta,
            quantized,
            logits,
        ]
    }
}
