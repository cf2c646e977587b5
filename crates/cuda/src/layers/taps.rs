//! Keeps some of a pass's residual streams, side by side, for a drafter to read.

use super::{
    Builder, Pass,
    residual::{AddNorm, Residual, Update, View},
};
use crate::{
    error::Result,
    linear::Operand,
    runtime::{Address, Region},
};

pub struct Taps {
    /// `[tokens, width]` bf16, as of the latest pass.
    kept: Region,
    pub width: usize,
    /// Each with the index of the block that it precedes. The final norm counts as one more block.
    copies: Vec<(usize, AddNorm)>,
}

impl Taps {
    /// Each tap is the index of a block, with the update of the block before it.
    pub fn new(
        builder: &mut Builder,
        taps: &[(usize, &Update)],
        norm: Option<&baton_model::Norm>,
    ) -> Result<Self> {
        let (hidden, width) = (builder.hidden, taps.len() * builder.hidden);
        let kept = builder.scratch.activations("taps", builder.limits.tokens * width * 2);
        let norm = norm.map(|norm| builder.norm(norm, hidden)).transpose()?;
        let copy = |(index, &(block, before))| {
            let view = View {
                to: kept.clone(),
                columns: (index * hidden, width),
                norm: norm.clone(),
                format: Operand::Bf16,
            };
            Ok((block, AddNorm::new(builder, before, vec![view])?))
        };
        let copies = taps.iter().enumerate().map(copy).collect::<Result<_>>()?;
        Ok(Self { kept, width, copies })
    }

    pub fn address(&self) -> Address {
        self.kept.address()
    }

    /// Whether a stream is kept after this block has run.
    pub fn follow(&self, block: usize) -> bool {
        self.copies.iter().any(|&(next, _)| next > block)
    }

    /// Goes just before `block`.
    pub fn keep(&self, pass: &Pass, residual: &Residual, block: usize) -> Result<()> {
        let mut copies = self.copies.iter().filter(|&&(next, _)| next == block);
        copies.try_for_each(|(_, copy)| copy.peek(pass, residual))
    }
}
