//! An MLP, and a mixture of them.

use super::{Linear, Norm};
use crate::Tensor;

/// How a gate and its input make one value. Unless a variant says otherwise, that is
/// `activation(gate) * up`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// The exact GELU. Only encoders have it.
    Gelu,
    /// GELU in its approximation by `tanh`.
    GeluTanh,
    /// `gate * sigmoid(1.702 * gate) * (up + 1)`, once `gate` is at most `limit` and `up` is within
    /// `limit` of zero.
    ClampedSwiglu {
        limit: f32,
    },
    /// `max(x, 0)²`. Only MLPs without a gate have it, and in a decoder they have no other.
    SquaredRelu,
}

/// `down(activation(gate(x), up(x)))`, or without a gate `down(activation(up(x)))`.
#[derive(Clone, Debug)]
pub struct Mlp {
    pub gate: Option<Linear>,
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
    pub shared: Option<SharedExpert>,
}

/// An expert that every token goes to. `sigmoid(gate(x)) * mlp(x)`, or without a gate `mlp(x)`, is
/// added to the sum of the chosen experts.
#[derive(Clone, Debug)]
pub struct SharedExpert {
    /// It may be wider than the other experts.
    pub mlp: Mlp,
    /// Has one output.
    pub gate: Option<Linear>,
}

/// The router's logits give each expert a weight and a score. A token goes to the `top_k` with the
/// highest scores, the lower index first among equals.
#[derive(Clone, Debug)]
pub struct Router {
    /// With a norm, the router reads the block's residual stream through it. Without one, it reads
    /// the op's input.
    pub norm: Option<Norm>,
    /// Has an output for each expert.
    pub linear: Linear,
    pub scoring: Scoring,
    pub groups: Option<ExpertGroups>,
    /// From 1 to the number of experts that may be chosen.
    pub top_k: usize,
    /// Whether the chosen weights are divided by their sum.
    pub normalize: bool,
    /// `[experts]`. Each multiplies its expert's weight, after the choice and the division.
    pub expert_scales: Option<Tensor>,
}

/// Consecutive experts form `count` groups of one size, which is at least 2. A group's score is the
/// sum of its two highest scores. A token chooses only among the experts of the `kept` best groups,
/// the lower index first among equals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    /// Less than `count`.
    pub kept: usize,
}

#[derive(Clone, Debug)]
pub enum Scoring {
    /// The weights are a softmax of the logits, and are also the scores.
    Softmax,
    /// A weight is the sigmoid of its logit, and a score is the weight plus `bias`.
    Sigmoid {
        /// `[experts]`.
        bias: Tensor,
    },
}

impl Mlp {
    /// Any gate, and then up.
    pub fn gate_and_up(&self) -> Vec<&Linear> {
        self.gate.iter().chain([&self.up]).collect()
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.gate.iter().chain([&self.up, &self.down])
    }
}

impl Moe {
    /// Those of all experts, the shared one's last.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let shared = self.shared.as_ref().map(|shared| &shared.mlp);
        self.experts.iter().chain(shared).flat_map(Mlp::linears)
    }
}
