//! A checkpoint's tensors by role, with their shapes checked against the spec.

use crate::Tensor;

#[derive(Clone, Debug)]
pub struct Weights {
    /// `[vocab_size, hidden_size]`.
    pub embedding: Tensor,
    pub layers: Vec<LayerWeights>,
    pub final_norm: Tensor,
    /// `[vocab_size, hidden_size]`; `None` when it is tied to `embedding`.
    pub head: Option<Tensor>,
}

#[derive(Clone, Debug)]
pub struct LayerWeights {
    pub attention_norm: Tensor,
    pub q: Linear,
    pub k: Linear,
    pub v: Linear,
    /// RMS norm weights `[head_dim]` for each query head and each key head, applied before RoPE.
    pub qk_norm: Option<(Tensor, Tensor)>,
    pub o: Linear,
    pub mlp_norm: Tensor,
    /// The MLP is `down(silu(gate(x)) * up(x))`.
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
}
