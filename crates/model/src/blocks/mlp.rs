//! A gated MLP, and a mixture of them.

use super::{Linear, Norm};
use crate::Tensor;

/// How a gate and its input make one value. Unless a variant says otherwise, that is
/// `activation(gate) * up`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// GELU in its approximation by `tanh`.
    GeluTanh,
    /// `gate * sigmoid(1.702 * gate) * (up + 1)`, once `gate` is at most `limit` and `up` is within
    /// `limit` of zero.
    ClampedSwiglu {
        limit: f32,
    },
}

/// `down(activation(gate(x), up(x)))`.
#[derive(Clone, Debug)]
pub struct Mlp {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

/// A mixture of experts. The weighted outputs of a token's experts are added in the order in which
/// the router chose them. All experts have one shape and one activation. Either all of their
/// matrices have biases, or none has.
#[derive(Clone, Debug)]
pub struct Moe {
    pub router: Router,
    pub experts: Vec<Mlp>,
}

/// A softmax of the router's logits gives each expert a weight. A token goes to the `top_k`
/// heaviest, the lower index first among equals.
#[derive(Clone, Debug)]
pub struct Router {
    /// With a norm, the router reads the block's residual stream through it. Without one, it reads
    /// the op's input.
    pub norm: Option<Norm>,
    /// Has an output for each expert.
    pub linear: Linear,
    /// From 1 to the number of experts.
    pub top_k: usize,
    /// Whether the chosen weights are divided by their sum.
    pub normalize: bool,
    /// `[experts]`. Each multiplies its expert's weight, after the choice and the division.
    pub expert_scales: Option<Tensor>,
}

impl Mlp {
    pub fn linears(&self) -> [&Linear; 3] {
        [&self.gate, &self.up, &self.down]
    }
}
