//! `POST /v1/completions`.

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use baton_core::TokenId;
use baton_gateway::{Chunk, Gateway, Prompt};
use serde::{Deserialize, Serialize};

use super::answer::{Choice, Shape, answer};
use super::error::ApiError;
use super::fields::Fields;
use super::logprobs::CompletionLogprobs;
use super::options;

/// OpenAI's default, on this endpoint alone.
const MAX_TOKENS_DEFAULT: u32 = 16;

pub(super) async fn create(
    State(gateway): State<Gateway>,
    headers: HeaderMap,
    fields: Fields,
) -> Result<Response, ApiError> {
    let mut request = options::request(prompt(&fields)?, &fields, &headers)?;
    request.max_tokens.get_or_insert(MAX_TOKENS_DEFAULT);
    request.logprobs = fields.optional("logprobs")?;
    let shape = CompletionShape::new(request.logprobs.is_some());
    let delivery = options::delivery(&fields)?;
    drop(fields); // A large body should not live as long as its answer.
    answer(&gateway, request, delivery, shape).await
}

pub(super) fn prompt(fields: &Fields) -> Result<Prompt, ApiError> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, or a list of token ids from 0 up")]
    enum Input {
        Text(String),
        Tokens(Vec<TokenId>),
        List(Vec<Input>),
    }

    let mut input = fields.required("prompt")?;
    // Some clients wrap even a single prompt in a list.
    if let Input::List(list) = &mut input
        && list.len() == 1
    {
        input = list.remove(0);
    }
    match input {
        Input::Text(text) => {
            let add_special_tokens = fields.optional("add_special_tokens")?.unwrap_or(true);
            Ok(Prompt::Text { text, add_special_tokens })
        }
        Input::Tokens(tokens) => Ok(Prompt::Tokens(tokens)),
        Input::List(_) => Err(ApiError::unsupported(
            "prompt",
            "a list of prompts is not supported; send one request for each",
        )),
    }
}

pub(super) struct CompletionShape {
    has_logprobs: bool,
    /// Characters in the tokens that have been reported so far.
    text_offset: usize,
}

impl CompletionShape {
    pub fn new(has_logprobs: bool) -> Self {
        Self { has_logprobs, text_offset: 0 }
    }
}

impl Shape for CompletionShape {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn param(&self, field: &'static str) -> &'static str {
        field
    }

    fn whole(&mut self, answer: &Chunk) -> impl Serialize {
        self.delta(answer)
    }

    fn delta(&mut self, chunk: &Chunk) -> impl Serialize {
        #[derive(Serialize)]
        struct Content<'a> {
            text: &'a str,
        }

        let logprobs = self
            .has_logprobs
            .then(|| CompletionLogprobs::new(&chunk.logprobs, &mut self.text_offset));
        Choice::new(chunk, Content { text: &chunk.text }, logprobs)
    }
}
