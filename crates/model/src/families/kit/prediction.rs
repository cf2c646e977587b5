//! A multi-token prediction layer, as a family describes it.

use crate::{Block, Linear, Norm};

/// A family's prediction layer, without the embedding and the head, which are the model's.
pub(crate) struct PredictionLayer {
    pub style: PredictionStyle,
    pub token_norm: Norm,
    pub state_norm: Norm,
    /// `[hidden_size, 2 * hidden_size]`.
    pub projection: Linear,
    pub blocks: Vec<Block>,
    pub final_norm: Norm,
}

/// How a prediction layer takes its inputs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PredictionStyle {
    /// The token, and then the model's state after its final norm.
    Usual,
    /// The same, but the token is zeros at position 0.
    DeepSeek,
    /// The model's state before its final norm, and then the token, which is zeros at position 0.
    Mimo,
}
