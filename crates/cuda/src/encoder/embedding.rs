//! A text encoder's first states.

use baton_core::{PoolingParams, TokenId};
use baton_model::{Numbering, Tensor, TextEncoder, Weight};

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
    numbering: Numbering,
    norm: RowNorm,
    tokens: Outbox,
    kernel: Kernel,
}

impl Embedding {
    pub fn new(builder: &mut Builder, text: &TextEncoder) -> Result<Self> {
        let mut table = |x: &Tensor| builder.table(&Weight::Dense(x.clone()));
        Ok(Self {
            tables: [table(&text.tokens)?, table(&text.token_types)?, table(&text.positions)?],
            numbering: text.numbering(),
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
        let rows = prompts.iter().flat_map(|&(ids, params)| self.numbering.rows(ids, params));
        let tokens =
            Vec::from_iter(rows.map(|[id, kind, position]| TextToken { id, kind, position }));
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
