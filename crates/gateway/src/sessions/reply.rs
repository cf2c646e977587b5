//! An answer as a front reads it, whether it is computed, committed or replayed.

use futures::StreamExt;
use futures::stream::BoxStream;

use crate::{Chunk, Error, Generation};

/// What is known of an answer before its first token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Opening {
    pub request_id: String,
    pub seed: u64,
    /// The model's, with the prompt's date if it has one.
    pub fingerprint: String,
}

pub struct Reply {
    pub opening: Opening,
    /// Like a [`Generation`]: one finish or one error ends them, and dropping them cancels.
    pub chunks: BoxStream<'static, Result<Chunk, Error>>,
}

impl From<&Generation> for Opening {
    fn from(generation: &Generation) -> Self {
        Self {
            request_id: generation.request_id().to_owned(),
            seed: generation.seed(),
            fingerprint: generation.fingerprint().to_owned(),
        }
    }
}

impl From<Generation> for Reply {
    fn from(generation: Generation) -> Self {
        Self { opening: Opening::from(&generation), chunks: generation.boxed() }
    }
}
