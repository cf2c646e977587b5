//! A checkpoint's tensors by role, with their shapes checked against the spec.

use std::slice;

use crate::{DType, Tensor};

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
    pub mlp: Mlp,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each layer")]
pub enum Mlp {
    Dense(GatedMlp),
    /// Mixed as [`crate::ExpertsSpec`] describes. Neither the router nor an expert has a bias.
    Experts {
        /// `[experts, hidden_size]`.
        router: Tensor,
        experts: Vec<GatedMlp>,
    },
}

/// `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Debug)]
pub struct GatedMlp {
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

impl From<Tensor> for Linear {
    fn from(weight: Tensor) -> Self {
        Self { weight, bias: None }
    }
}

impl Weights {
    pub fn has_fp8(&self) -> bool {
        self.tensors().any(|tensor| tensor.dtype() == DType::Fp8)
    }

    /// Every tensor once, in an order that does not depend on how they are stored.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let layers = self.layers.iter().flat_map(LayerWeights::tensors);
        [&self.embedding, &self.final_norm].into_iter().chain(&self.head).chain(layers)
    }
}

impl LayerWeights {
    /// Those of attention and of the MLP or every expert.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let mlps = match &self.mlp {
            Mlp::Dense(mlp) => slice::from_ref(mlp),
            Mlp::Experts { experts, .. } => &experts[..],
        };
        [&self.q, &self.k, &self.v, &self.o]
            .into_iter()
            .chain(mlps.iter().flat_map(|mlp| [&mlp.gate, &mlp.up, &mlp.down]))
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let router = match &self.mlp {
            Mlp::Dense(_) => None,
            Mlp::Experts { router, .. } => Some(router),
        };
        [&self.attention_norm, &self.mlp_norm]
            .into_iter()
            .chain(self.qk_norm.iter().flat_map(|(q, k)| [q, k]))
            .chain(self.linears().flat_map(|x| [&x.weight].into_iter().chain(&x.bias)))
            .chain(router)
    }
}
