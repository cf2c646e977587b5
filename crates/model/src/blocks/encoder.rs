//! An encoder: blocks in which every token of an input sees all the others.

use baton_core::TokenId;

use super::{LayerNorm, Op};
use crate::Tensor;

/// Turns a sequence of vectors into as many, whatever they stand for. Its attention looks both ways
/// and keeps no cache. It has a KV head for each query head, and no window, RoPE, norms or gate.
#[derive(Clone, Debug)]
pub struct Encoder {
    pub blocks: Vec<EncoderBlock>,
}

/// `x = norm(x + op(x))`, or with `norm_first`, as in vision towers, `x = x + op(norm(x))`.
#[derive(Clone, Debug)]
pub struct EncoderBlock {
    /// Attention, or an MLP without a gate.
    pub op: Op,
    pub norm: LayerNorm,
    pub norm_first: bool,
}

/// An encoder of tokens. Each enters as `norm(token + token_type + position)`.
#[derive(Clone, Debug)]
pub struct TextEncoder {
    pub vocab_size: usize,
    /// The longest input that it is served with.
    pub max_positions: usize,
    /// This table and the next two have rows of the hidden size.
    pub tokens: Tensor,
    /// The second text of a pair has the last row, and all else the first.
    pub token_types: Tensor,
    pub positions: Tensor,
    /// If set, this token has the row of `positions` with its id, and the others count on from there.
    pub padding: Option<TokenId>,
    pub norm: LayerNorm,
    pub encoder: Encoder,
}
