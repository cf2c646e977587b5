//! `POST /v1/completions`.

use std::borrow::Cow;

use axum::http::HeaderMap;
use axum::response::Response;
use baton_core::TokenId;
use baton_gateway::{Chunk, Fanout, Prompt};
use serde::{Deserialize, Serialize};

use super::answer::{Choice, Shape, answer};
use super::error::ApiError;
use super::fields::Fields;
use super::logprobs::CompletionLogprobs;
use super::options;
use super::port::Own;

/// OpenAI's default, on this endpoint alone.
const MAX_TOKENS_DEFAULT: u32 = 16;

/// Options that only a chat has, and their harmless values.
const UNSUPPORTED: &[(&str, &[&str])] =
    &[("tools", &["[]"]), ("tool_choice", &[r#""none""#, r#""auto""#])];

pub(super) async fn create(
    Own(gateway): Own,
    headers: HeaderMap,
    fields: Fields,
) -> Result<Response, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    let (prompt, more_prompts) = prompts(&fields)?;
    let fanout = Fanout { n: options::n(&fields)?, more_prompts };
    let mut request = options::request(prompt, &fields, &headers)?;
    request.max_tokens.get_or_insert(MAX_TOKENS_DEFAULT);
    request.logprobs = fields.optional("logprobs")?;
    request.echo = fields.or_default("echo")?;
    request.prompt_logprobs = request.logprobs.filter(|_| request.echo);
    let shape = CompletionShape::new(request.logprobs.is_some());
    let delivery = options::delivery(&fields)?;
    drop(fields); // A large body should not live as long as its answer.
    answer(&gateway, request, fanout, delivery, shape).await
}

/// The first prompt, and any others.
pub(super) fn prompts(fields: &Fields) -> Result<(Prompt, Vec<Prompt>), ApiError> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Input {
        Text(String),
        Tokens(Vec<TokenId>),
    }

    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, token ids from 0 up, or a list of either")]
    enum Inputs {
        One(Input),
        List(Vec<Input>),
    }

    let add_special_tokens = fields.optional("add_special_tokens")?.unwrap_or(true);
    let inputs = match fields.required("prompt")? {
        Inputs::One(input) => vec![input],
        Inputs::List(inputs) => inputs,
    };
    let mut prompts = inputs.into_iter().map(|input| match input {
        Input::Text(text) => Prompt::Text { text, add_special_tokens },
        Input::Tokens(tokens) => Prompt::Tokens(tokens),
    });
    Ok((prompts.next().expect("an empty list is read as token ids"), prompts.collect()))
}

#[derive(Clone)]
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

    fn whole(&mut self, index: usize, answer: &Chunk) -> impl Serialize {
        self.delta(index, answer)
    }

    fn delta(&mut self, index: usize, chunk: &Chunk) -> impl Serialize {
        #[derive(Serialize)]
        struct Content<'a> {
            text: Cow<'a, str>,
        }

        let text = match &chunk.echo {
            Some(prompt) => Cow::from([&*prompt.text, &chunk.text].concat()),
            None => Cow::from(&chunk.text),
        };
        let logprobs =
            self.has_logprobs.then(|| CompletionLogprobs::new(chunk, &mut self.text_offset));
        Choice::new(index, chunk, Content { text }, logprobs)
    }
}
