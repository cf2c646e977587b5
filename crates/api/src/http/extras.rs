//! What vLLM adds to a completion on request: token ids, routed experts, and the prompt's
//! log-probabilities.

use baton_core::TokenId;
use baton_gateway::{Chunk, GenerateRequest, RoutingOptions};
use serde::Serialize;

use crate::openai::error::ApiError;
use crate::openai::fields::Fields;
use crate::openai::logprobs::{PromptLogprobs, Spelling};

#[derive(Clone, Copy, Default)]
pub(super) struct Extras {
    has_token_ids: bool,
    has_prompt_logprobs: bool,
    pub spelling: Spelling,
}

/// A chat has these beside its choices, and a completion in each.
#[derive(Default, Serialize)]
pub(super) struct PromptExtras<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [TokenId]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
}

impl Extras {
    /// Also makes `request` ask for what they need.
    pub fn read(fields: &Fields, request: &mut GenerateRequest) -> Result<Self, ApiError> {
        let alternatives = match (fields.optional("prompt_logprobs")?, fields.or_default("stream")?)
        {
            (Some(1..), true) => {
                let message = "prompt_logprobs are not sent in a stream; remove one of the two";
                return Err(ApiError::invalid("prompt_logprobs", message));
            }
            (_, true) => None,
            (alternatives, false) => alternatives,
        };
        let has_token_ids = fields.or_default("return_token_ids")?;
        request.prompt_logprobs = alternatives.or(request.prompt_logprobs);
        request.echo |= has_token_ids;
        let prompt_start = fields.or_default("routed_experts_prompt_start")?;
        request.routed_experts = Some(RoutingOptions { prompt_start, is_required: false });
        let as_ids = fields.or_default("return_tokens_as_token_ids")?;
        let spelling = if as_ids { Spelling::Ids } else { Spelling::Text };
        Ok(Self { has_token_ids, has_prompt_logprobs: alternatives.is_some(), spelling })
    }

    /// The choices have their ids, whether or not the prompt's were asked for.
    pub fn with_answer_ids(self) -> Self {
        Self { has_token_ids: true, ..self }
    }

    pub fn token_ids(self, chunk: &Chunk) -> Option<&[TokenId]> {
        self.has_token_ids.then_some(&chunk.tokens)
    }

    pub fn of_prompt(self, chunk: &Chunk) -> PromptExtras<'_> {
        let echo = chunk.echo.as_ref().filter(|_| self.has_token_ids);
        PromptExtras {
            prompt_token_ids: echo.map(|echo| &echo.tokens[..]),
            prompt_logprobs: self
                .has_prompt_logprobs
                .then(|| PromptLogprobs(&chunk.prompt_logprobs)),
        }
    }
}
