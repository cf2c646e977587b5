//! A layer that remembers earlier tokens in a state of fixed size: gated DeltaNet, or Mamba-2.

use super::{Linear, Norm};
use crate::Tensor;

/// Each head has a matrix `S` of `[key_dim, value_dim]`, in float32, which starts as zeros. For
/// each token `x` in turn:
///
/// ```text
/// q, k, v = silu(convolution(q(x), k(x), v(x)))
/// dt      = softplus(dt(x) + dt_bias)              one for each head, and never clamped
/// S       = exp(-exp(a_log) * dt) * S
/// S       = S + k uᵀ                               the rule gives u
/// y       = Sᵀ q
/// ```
///
/// Head `h` uses the `q` and `k` of key head `h / (heads / key_heads)`. The [`Rule`] then makes one
/// vector from all heads' `y` and `gate(x)`, and `o` projects that.
#[derive(Clone, Debug)]
pub struct Recurrent {
    pub heads: usize,
    /// Divides `heads`. Mamba-2 calls them groups.
    pub key_heads: usize,
    /// Mamba-2's state size.
    pub key_dim: usize,
    pub value_dim: usize,
    /// `key_heads * key_dim` outputs. Mamba-2's C.
    pub q: Linear,
    /// `key_heads * key_dim` outputs. Mamba-2's B.
    pub k: Linear,
    /// `heads * value_dim` outputs. Mamba-2's x.
    pub v: Linear,
    /// `heads * value_dim` outputs, often called z.
    pub gate: Linear,
    /// `heads` outputs. DeltaNet's a. It is often stored more precisely than the four above.
    pub dt: Linear,
    pub convolution: Convolution,
    /// `[heads]`.
    pub dt_bias: Tensor,
    /// `[heads]`.
    pub a_log: Tensor,
    pub rule: Rule,
    pub norm: Norm,
    pub o: Linear,
    /// An index among the recurrent layers, in their order.
    pub state_layer: usize,
}

/// What a token writes to the state, and how the output is normed and gated.
#[derive(Clone, Debug)]
pub enum Rule {
    /// Gated DeltaNet. Before they meet the state, each key head's `q` and `k` are divided by
    /// `sqrt(sum of their squares + L2_EPS)`, and `q` also by `sqrt(key_dim)`.
    ///
    /// ```text
    /// u      = sigmoid(beta(x)) * (v - Sᵀ k)       S has decayed already
    /// output = norm(y) * silu(gate(x))
    /// ```
    ///
    /// Each head is normed on its own, all with the same `value_dim` weights.
    Delta {
        /// `heads` outputs, stored as `dt` is.
        beta: Linear,
    },
    /// ```text
    /// u      = dt * v
    /// output = norm((y + skip * v) * silu(gate(x)))
    /// ```
    ///
    /// The heads of each key head are normed as one vector, and the norm has `heads * value_dim`
    /// weights.
    Mamba2 {
        /// `[heads]`, often called D.
        skip: Tensor,
    },
}

/// A causal convolution of each channel on its own. The channels are the outputs of `q`, then of
/// `k`, then of `v`. At position `t`, with zeros before the first token, a channel's output is
/// `bias + Σ weight[j] * input[t - (taps - 1) + j]`.
#[derive(Clone, Debug)]
pub struct Convolution {
    /// `[channels, taps]`.
    pub weight: Tensor,
    /// `[channels]`.
    pub bias: Option<Tensor>,
}

impl Recurrent {
    /// Those of q, k, v, gate, dt, any beta, and o.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let beta = if let Rule::Delta { beta } = &self.rule { Some(beta) } else { None };
        [&self.q, &self.k, &self.v, &self.gate, &self.dt].into_iter().chain(beta).chain([&self.o])
    }
}

impl Rule {
    pub const L2_EPS: f32 = 1e-6;
}

impl Convolution {
    pub fn channels(&self) -> usize {
        self.weight.shape()[0]
    }

    /// How many positions it reads, the token's own included.
    pub fn taps(&self) -> usize {
        self.weight.shape()[1]
    }
}
