//! Requests that are answered with one vector for the whole prompt, such as an embedding or a score.

use crate::{RowInput, StepPlan, TokenId};

/// What a worker makes of prompts. It is the same for all of its requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Runner {
    #[default]
    Generate,
    /// The vector follows from the last token of a causal model. So a prompt may come in chunks,
    /// and its start from the prefix cache.
    PoolLastToken,
    /// The vector needs all tokens at once, as an encoder's does. Each row is a whole prompt.
    PoolWholePrompt,
}

impl Runner {
    pub fn pools(self) -> bool {
        self != Self::Generate
    }
}

/// What a pooling model needs to know of a prompt besides its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolingParams {
    /// In a pair of texts, the position from which tokens have the second token type.
    pub second_segment: Option<u32>,
}

/// A row that ends its prompt, and whose vector is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PooledRow {
    /// An index into the plan's rows.
    pub row: usize,
    pub params: PoolingParams,
}

impl StepPlan {
    /// The prompt of each row, for [`Runner::PoolWholePrompt`]. An error says what is wrong with the step.
    pub fn whole_prompts(&self) -> Result<Vec<(&[TokenId], PoolingParams)>, &'static str> {
        if !self.pooled.iter().map(|pooled| pooled.row).eq(0..self.rows.len()) {
            return Err("a row does not end its prompt");
        }
        let prompts = self.rows.iter().zip(&self.pooled).map(|(row, pooled)| match &row.input {
            RowInput::Chunk { start: 0, tokens } => Ok((&tokens[..], pooled.params)),
            _ => Err("a row does not start its prompt"),
        });
        prompts.collect()
    }
}
