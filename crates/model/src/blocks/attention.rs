//! Attention, in which groups of query heads share a KV head. It is causal in a decoder.

use std::{iter, sync::Arc};

use super::{Linear, Norm};
use crate::{Rope, Tensor};

/// A query is projected, normed, rotated and scaled, in that order.
#[derive(Clone, Debug)]
pub struct Attention {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    /// Even.
    pub head_dim: usize,
    /// Multiplies query-key products before the softmax.
    pub scale: f32,
    /// How many positions a token attends to, itself included; `None` is all before it.
    pub window: Option<u32>,
    /// Layers that rotate alike share one. `None` in a layer without position embeddings.
    pub rope: Option<Arc<Rope>>,
    pub query_scaling: Option<QueryScaling>,
    /// `[heads]`. Each is one more logit in its head's softmax, which takes weight from the keys and
    /// has no value. `scale` does not multiply it.
    pub sinks: Option<Tensor>,
    pub q: Linear,
    pub q_norm: Option<HeadNorm>,
    /// `None` in a layer that reads what an earlier one stored at `cache_layer`.
    pub kv: Option<KeysValues>,
    /// An index among the layers that store KV, in their order.
    pub cache_layer: usize,
    /// Has as many outputs as `q`. The heads' outputs are multiplied by `sigmoid(gate(x))` before
    /// `o` projects them.
    pub gate: Option<Linear>,
    pub o: Linear,
}

/// Multiplies the query at a position by `1 + beta * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScaling {
    pub beta: f32,
    pub period: u32,
}

/// How a layer computes the keys and values that it stores.
#[derive(Clone, Debug)]
pub struct KeysValues {
    pub k: Linear,
    /// Applied before RoPE.
    pub k_norm: Option<HeadNorm>,
    /// `None` when the values are the output of `k`, before its norm and RoPE.
    pub v: Option<Linear>,
    pub v_norm: Option<HeadNorm>,
    pub scales: Option<KvScales>,
}

/// A checkpoint's calibration for KV in FP8. Keys and values are divided by these when they are
/// stored in that type. Both are finite and above zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvScales {
    pub k: f32,
    pub v: f32,
}

#[derive(Clone, Debug)]
pub enum HeadNorm {
    /// Norms each head on its own, all with the same `head_dim` weights.
    EachHead(Norm),
    /// Norms a token's heads as one vector.
    AllHeads(Norm),
}

impl Attention {
    /// Those that it has of q, k, v, gate and o.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let kv = self.kv.iter().flat_map(|kv| iter::once(&kv.k).chain(&kv.v));
        iter::once(&self.q).chain(kv).chain(&self.gate).chain([&self.o])
    }
}

impl QueryScaling {
    pub fn at(self, position: usize) -> f32 {
        let periods = position / self.period as usize;
        1.0 + self.beta * (1.0 + periods as f64).ln() as f32
    }
}
