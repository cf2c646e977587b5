//! A step's rows laid end to end, with every position and pending token resolved.

use std::ops::Range;

use baton_core::{PageId, TokenId};

#[derive(Default)]
pub(crate) struct Batch<'a> {
    pub tokens: Vec<TokenId>,
    pub sequences: Vec<Sequence<'a>>,
    /// The indices of the tokens after which logits are wanted.
    pub wanted: Vec<usize>,
}

pub(crate) struct Sequence<'a> {
    /// Indices into the batch.
    pub tokens: Range<usize>,
    /// The position of the first of them.
    pub start: usize,
    pub pages: &'a [PageId],
}

impl Sequence<'_> {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }
}
