//! How tokens enter a decoder, and how logits leave it.

use super::{Activation, Linear, Norm};
use crate::Tensor;

#[derive(Clone, Debug)]
pub struct Embedding {
    /// `[vocab_size, hidden_size]`.
    pub table: Tensor,
    /// Multiplies a token's row.
    pub scale: f32,
    pub per_layer: Option<PerLayerEmbedding>,
}

/// Gives each layer an input of its own. With `x` the scaled embedding, layer `l` gets
/// `(norm((projection(x) * projection_scale)[l]) + table[token][l] * table_scale) * scale`.
#[derive(Clone, Debug)]
pub struct PerLayerEmbedding {
    /// The number of values that one layer gets.
    pub width: usize,
    /// `[vocab_size, layers * width]`.
    pub table: Tensor,
    pub table_scale: f32,
    /// Has `layers * width` outputs.
    pub projection: Linear,
    pub projection_scale: f32,
    pub norm: Norm,
    pub scale: f32,
}

/// `projection(activation(gate(x)) * input)`, where `input` is what [`PerLayerEmbedding`] gives the
/// block's layer.
#[derive(Clone, Debug)]
pub struct PerLayerGate {
    pub gate: Linear,
    pub projection: Linear,
    pub activation: Activation,
}

/// `logits = softcap(linear(norm(x)) * scale)`.
#[derive(Clone, Debug)]
pub struct Head {
    pub norm: Norm,
    pub linear: Linear,
    /// Whether the weight of `linear` is the embedding's table, so that one copy serves both.
    pub tied: bool,
    pub scale: f32,
    /// With `c`, a logit `z` becomes `c * tanh(z / c)`.
    pub softcap: Option<f32>,
}
