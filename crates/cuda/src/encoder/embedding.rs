//! A text encoder's first states.

use baton_core::{PoolingParams, TokenId};
use baton_model::{Tensor, TextEncoder, Weight};

use super::{Outbox, RowNorm, norm};
use crate::{
    error::Result,
    layers::Builder,
    linear::Matrix,
    runtime::{
        Address, Kernel, Stream,
        kernels::embed_text::{self, TextToken},
    },
};

pub struct Embedding {
    /// Of tokens, their types and their positions.
    tables: [Matrix; 3],
    last_type: u32,
    padding: Option<TokenId>,
    norm: RowNorm,
    tokens: Outbox,
    kernel: Kernel,
}

impl Embedding {
    pub fn new(builder: &mut Builder, text: &TextEncoder) -> Result<Self> {
        let mut table = |x: &Tensor| builder.table(&Weight::Dense(x.clone()));
        Ok(Self {
            tables: [table(&text.tokens)?, table(&text.token_types)?, table(&text.positions)?],
            last_type: text.token_types.shape()[0] as u32 - 1,
            padding: text.padding,
            norm: RowNorm::layer(builder, &text.norm)?,
            tokens: Outbox::new(
                &builder.loader.gpu,
                builder.limits.tokens * size_of::<TextToken>(),
            )?,
            kernel: builder.loader.ordered(norm::source(embed_text::FILE, builder.hidden)),
        })
    }

    /// Writes a row of `out` for each token of each prompt.
    pub fn run(
        &mut self,
        stream: &Stream,
        prompts: &[(&[TokenId], PoolingParams)],
        out: Address,
    ) -> Result<()> {
        let mut tokens = Vec::new();
        for &(ids, PoolingParams { second_segment }) in prompts {
            let mut next_position = self.padding.map_or(0, |id| id + 1);
            tokens.extend((0..).zip(ids).map(|(index, &id)| {
                let is_padding = self.padding == Some(id);
                let position = if is_padding { id } else { next_position };
                next_position += u32::from(!is_padding);
                let is_second = second_segment.is_some_and(|start| index >= start);
                TextToken { id, kind: if is_second { self.last_type } else { 0 }, position }
            }));
        }
        self.tokens.send(stream, &tokens)?;
        let [ids, kinds, positions] = self.tables.each_ref().map(Matrix::address);
        let (norm, rows) = (RowNorm::argument(Some(&self.norm)), tokens.len() as u32);
        let args = embed_text::Args {
            tokens: self.tokens.address(),
            ids,
            kinds,
            positions,
            norm,
            out,
            rows,
        };
        self.kernel.launch(stream, norm::launch(tokens.len(), self.norm.width), &args)
    }
}
