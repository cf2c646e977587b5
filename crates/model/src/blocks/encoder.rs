//! An encoder: blocks in which every token of an input sees all the others.

use baton_core::{PoolingParams, TokenId};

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
    pub token_types: Tensor,
    pub positions: Tensor,
    /// If set, this token has the row of `positions` with its id, and the others count on from there.
    pub padding: Option<TokenId>,
    pub norm: LayerNorm,
    pub encoder: Encoder,
}

impl TextEncoder {
    pub fn numbering(&self) -> Numbering {
        Numbering { last_type: self.token_types.shape()[0] as u32 - 1, padding: self.padding }
    }
}

/// Which rows of a [`TextEncoder`]'s tables the tokens of a prompt have.
#[derive(Clone, Copy, Debug)]
pub struct Numbering {
    last_type: u32,
    padding: Option<TokenId>,
}

impl Numbering {
    /// Each token's id, type and position. The second text of a pair has the last type, and all else the first.
    pub fn rows(self, tokens: &[TokenId], params: PoolingParams) -> impl Iterator<Item = [u32; 3]> {
        let mut next_position = self.padding.map_or(0, |id| id + 1);
        (0..).zip(tokens).map(move |(index, &id)| {
            let is_padding = self.padding == Some(id);
            let position = if is_padding { id } else { next_position };
            next_position += u32::from(!is_padding);
            let is_second = params.second_segment.is_some_and(|start| index >= start);
            [id, if is_second { self.last_type } else { 0 }, position]
        })
    }
}
