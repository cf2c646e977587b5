//! The shape and arithmetic of a decoder, whatever its family.

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// Of the dense MLPs.
    pub intermediate_size: usize,
    pub num_heads: usize,
    /// Divides `num_heads`.
    pub num_kv_heads: usize,
    /// Even.
    pub head_dim: usize,
    /// The longest context that the model supports.
    pub max_positions: usize,
    pub rms_norm_eps: f32,
    /// Multiplies query-key products before the softmax.
    pub attention_scale: f32,
    /// Multiplies a token's embedding.
    pub embedding_scale: f32,
    /// Multiplies the output of attention and of the MLP before each joins the residual stream.
    pub residual_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    pub rope: Rope,
    pub layers: Vec<LayerSpec>,
    /// `None` when every layer is dense.
    pub experts: Option<ExpertsSpec>,
}

/// A mixture of experts. A softmax of the router's logits gives each expert a weight. A token goes
/// to the `top_k` heaviest, the lower index first among equals, and their weighted outputs are
/// added in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertsSpec {
    pub count: usize,
    /// From 1 to `count`.
    pub top_k: usize,
    pub intermediate_size: usize,
    /// Whether the chosen weights are divided by their sum.
    pub normalize: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    /// How many positions a token attends to, itself included; `None` is all before it.
    pub window: Option<u32>,
}

/// Rotary embedding with any scaling applied. Dimension `i` turns with `i + head_dim / 2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians a position for each of the `head_dim / 2` pairs.
    pub inv_freq: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub magnitude: f32,
}
