//! The forward pass: tokens to logits, in float32.

use std::sync::Arc;

use baton_core::{Placement, TokenId};
use baton_engine::DeviceError;
use baton_model::{LayerWeights, ModelSpec, Tensor, Weights};
use half::bf16;

use crate::{
    KvDType, Machine,
    attention::Attention,
    batch::Batch,
    group::Group,
    kv::KvCache,
    math,
    matrix::{Finish, Matrix},
    mlp::Mlp,
    taps::Taps,
};

pub(crate) struct Decoder {
    pub spec: ModelSpec,
    embedding: Tensor,
    layers: Vec<Layer>,
    final_norm: Vec<f32>,
    head: Arc<Matrix>,
}

struct Layer {
    attention_norm: Vec<f32>,
    qkv: Matrix,
    qk_norm: Option<(Vec<f32>, Vec<f32>)>,
    output: Matrix,
    mlp_norm: Vec<f32>,
    mlp: Mlp,
}

/// One row for each token, kept from step to step only to save allocating them.
#[derive(Default)]
pub(crate) struct Activations {
    /// After a pass, the stream before the final norm, for the batch's `wanted` tokens.
    pub residual: Vec<f32>,
    /// The same after the final norm.
    pub normed: Vec<f32>,
    qkv: Vec<f32>,
    attended: Vec<f32>,
    inner: Vec<f32>,
    /// One row for each of the batch's `wanted` tokens.
    pub logits: Vec<f32>,
    pub taps: Taps,
}

/// What the activations hold when the layers start.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entry {
    Residual,
    /// That, and the input of the first layer's attention.
    Normed,
}

impl Decoder {
    /// `head_from` is a decoder that already holds the same head.
    pub fn new(
        machine: &mut Machine,
        spec: &ModelSpec,
        weights: &Weights,
        placement: Placement,
        head_from: Option<&Self>,
    ) -> Result<Self, DeviceError> {
        let layers = weights.layers.iter().map(|layer| Layer::new(machine, spec, placement, layer));
        let layers = layers.collect::<Result<_, _>>()?;
        let head = weights.head.as_ref().unwrap_or(&weights.embedding).clone().into();
        Ok(Self {
            spec: spec.clone(),
            embedding: weights.embedding.clone(),
            layers,
            final_norm: weights.final_norm.to_f32(),
            head: match head_from {
                Some(other) => other.head.clone(),
                None => Matrix::stacked(machine, &[&head], Finish::Store(spec.logit_scale))?.into(),
            },
        })
    }

    pub fn forward(
        &self,
        machine: &mut Machine,
        group: &Group,
        kv: &mut KvCache,
        batch: &Batch,
        activations: &mut Activations,
    ) -> Result<(), DeviceError> {
        self.embed(&batch.tokens, &mut activations.residual);
        self.forward_from(Entry::Residual, machine, group, kv, batch, activations)
    }

    pub fn embed(&self, tokens: &[TokenId], out: &mut Vec<f32>) {
        out.clear();
        for &token in tokens {
            out.extend(self.embedding.rows(token as usize..token as usize + 1).to_f32());
        }
        out.iter_mut().for_each(|value| *value *= self.spec.embedding_scale);
    }

    /// The layers and the head.
    pub fn forward_from(
        &self,
        entry: Entry,
        machine: &mut Machine,
        group: &Group,
        kv: &mut KvCache,
        batch: &Batch,
        activations: &mut Activations,
    ) -> Result<(), DeviceError> {
        let Activations { residual, normed, qkv, attended, inner, logits, taps } = activations;
        let (spec, depth) = (&self.spec, self.layers.len());
        let angles: Vec<_> =
            batch.sequences.iter().flat_map(|x| spec.rope.table(x.positions())).collect();

        for (index, layer) in self.layers.iter().enumerate() {
            taps.offer(index, residual);
            if index > 0 || entry == Entry::Residual {
                self.normalize(machine, residual, &layer.attention_norm, normed);
            }
            layer.qkv.apply(machine, normed, qkv);
            self.rotate(machine, layer, &angles, qkv);
            let attention = Attention { spec, layer: index, batch, qkv };
            match kv.dtype {
                KvDType::F32 => attention.run::<f32>(machine, kv, attended),
                KvDType::Bf16 => attention.run::<bf16>(machine, kv, attended),
            }
            // Past the last layer's keys and values, only tokens that need logits matter.
            if index + 1 == depth && !taps.has(depth) {
                keep_rows(residual, spec.hidden_size, &batch.wanted);
                keep_rows(attended, spec.num_heads * spec.head_dim, &batch.wanted);
            }
            layer.output.apply(machine, attended, residual);
            self.normalize(machine, residual, &layer.mlp_norm, normed);
            layer.mlp.apply(machine, group, normed, inner, residual)?;
        }
        if taps.has(depth) {
            taps.offer(depth, residual);
            keep_rows(residual, spec.hidden_size, &batch.wanted);
        }
        self.normalize(machine, residual, &self.final_norm, normed);
        self.head.apply(machine, normed, logits);
        Ok(())
    }

    pub fn normalize(&self, machine: &mut Machine, x: &[f32], weight: &[f32], out: &mut Vec<f32>) {
        let (isa, width, epsilon) = (machine.isa, self.spec.hidden_size, self.spec.rms_norm_eps);
        out.resize(x.len(), 0.0);
        machine.pool.for_rows(out, width, |token, row| {
            row.copy_from_slice(&x[token * width..][..width]);
            isa.vectorize(
                #[inline(always)]
                || math::rms_norm(row, weight, epsilon),
            );
        });
    }

    /// Applies RoPE to queries and keys, after their norms if the layer has them.
    fn rotate(&self, machine: &mut Machine, layer: &Layer, angles: &[f32], qkv: &mut [f32]) {
        let ModelSpec { num_heads, num_kv_heads, head_dim, rms_norm_eps, .. } = self.spec;
        let isa = machine.isa;
        machine.pool.for_rows(qkv, (num_heads + 2 * num_kv_heads) * head_dim, |token, row| {
            let angles = &angles[token * head_dim..][..head_dim];
            let heads = row.chunks_exact_mut(head_dim).take(num_heads + num_kv_heads);
            isa.vectorize(
                #[inline(always)]
                || {
                    for (index, head) in heads.enumerate() {
                        if let Some((query, key)) = &layer.qk_norm {
                            let weight = if index < num_heads { query } else { key };
                            math::rms_norm(head, weight, rms_norm_eps);
                        }
                        math::rotate(head, angles);
                    }
                },
            );
        });
    }
}

impl Layer {
    fn new(
        machine: &mut Machine,
        spec: &ModelSpec,
        placement: Placement,
        weights: &LayerWeights,
    ) -> Result<Self, DeviceError> {
        Ok(Self {
            attention_norm: weights.attention_norm.to_f32(),
            qkv: Matrix::stacked(machine, &[&weights.q, &weights.k, &weights.v], Finish::STORE)?,
            qk_norm: weights.qk_norm.as_ref().map(|(q, k)| (q.to_f32(), k.to_f32())),
            output: Matrix::stacked(machine, &[&weights.o], Finish::Add(spec.residual_scale))?,
            mlp_norm: weights.mlp_norm.to_f32(),
            mlp: Mlp::new(machine, spec, placement, &weights.mlp)?,
        })
    }
}

impl Activations {
    pub fn with_taps(layers: &[usize]) -> Self {
        Self { taps: Taps::new(layers), ..Self::default() }
    }

    pub fn fill_with_nan(&mut self) {
        let Self { residual, normed, qkv, attended, inner, logits, taps } = self;
        taps.fill_with_nan();
        for buffer in [residual, normed, qkv, attended, inner, logits] {
            buffer.fill(f32::NAN);
        }
    }
}

/// `rows` must ascend.
fn keep_rows(values: &mut Vec<f32>, width: usize, rows: &[usize]) {
    for (to, &from) in rows.iter().enumerate() {
        values.copy_within(from * width..(from + 1) * width, to * width);
    }
    values.truncate(rows.len() * width);
}
