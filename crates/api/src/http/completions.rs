//! `POST /v1/completions`.

use std::fmt;

use axum::http::HeaderMap;
use baton_core::TokenId;
use baton_gateway::{Chunk, Fanout, Prompt};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

use super::answer::{Asked, Choice, Identity, Shape};
use super::extras::{Extras, PromptExtras};
use crate::openai::error::ApiError;
use crate::openai::fields::Fields;
use crate::openai::logprobs::CompletionLogprobs;
use crate::openai::options;

/// OpenAI's default, on this endpoint alone.
const MAX_TOKENS_DEFAULT: u32 = 16;

/// Options that only a chat has, and their harmless values.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("tools", &["[]"]),
    ("tool_choice", &[r#""none""#, r#""auto""#]),
    ("top_logprobs", &["0"]),
    ("reasoning_effort", &[]),
    ("thinking_token_budget", &["-1"]),
];

/// The first prompt, and any others.
pub(super) fn prompts(fields: &Fields) -> Result<(Prompt, Vec<Prompt>), ApiError> {
    let add_special_tokens = fields.optional("add_special_tokens")?.unwrap_or(true);
    let mut prompts = inputs(fields, "prompt")?.into_iter().map(|input| match input {
        Input::Text(text) => Prompt::Text { text, add_special_tokens },
        Input::Tokens(tokens) => Prompt::Tokens(tokens),
    });
    Ok((prompts.next().expect("an empty list is read as token ids"), prompts.collect()))
}

/// One input or a list of them, from the field `name`.
pub(super) fn inputs(fields: &Fields, name: &str) -> Result<Vec<Input>, ApiError> {
    const EXPECTED: &str = "expected a string, token ids from 0 up, or a list of either";
    let first_item = fields.json(name).strip_prefix('[').unwrap_or_default().trim_start();
    let inputs = if first_item.starts_with(['"', '[']) {
        fields.optional(name)
    } else {
        fields.optional(name).map(|input| input.map(|input| vec![input]))
    };
    (inputs.map_err(|_| ApiError::invalid(name, format!("{name}: {EXPECTED}")))?)
        .ok_or_else(|| ApiError::invalid(name, format!("{name} is required")))
}

/// Not `untagged`, which would first copy each token id into 32 bytes.
pub(super) enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
}

impl<'de> Deserialize<'de> for Input {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(InputVisitor)
    }
}

struct InputVisitor;

impl<'de> Visitor<'de> for InputVisitor {
    type Value = Input;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a string or token ids")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Input, E> {
        Ok(Input::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, ids: A) -> Result<Input, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(ids)).map(Input::Tokens)
    }
}

#[derive(Clone, Default)]
pub(super) struct CompletionShape {
    has_logprobs: bool,
    has_echo: bool,
    extras: Extras,
    /// Characters in the tokens that have been reported so far.
    text_offset: usize,
}

impl Shape for CompletionShape {
    fn read(fields: &Fields, headers: &HeaderMap) -> Result<Asked<Self>, ApiError> {
        fields.refuse(UNSUPPORTED)?;
        let (prompt, more_prompts) = prompts(fields)?;
        let fanout = Fanout { n: options::n(fields)?, more_prompts };
        let mut request = options::request(prompt, fields, headers)?;
        let max_tokens = fields.optional("max_completion_tokens")?.or(request.max_tokens);
        request.max_tokens = max_tokens.or(Some(MAX_TOKENS_DEFAULT));
        request.logprobs = fields.optional("logprobs")?;
        request.echo = fields.or_default("echo")?;
        request.prompt_logprobs = request.logprobs.filter(|_| request.echo);
        let (has_logprobs, has_echo) = (request.logprobs.is_some(), request.echo);
        let extras = Extras::read(fields, &mut request)?;
        let shape = Self { has_logprobs, has_echo, extras, text_offset: 0 };
        Ok(Asked { request, fanout, delivery: options::delivery(fields)?, shape })
    }

    fn identity(request_id: &str, _: bool) -> Identity {
        Identity::OpenAi { id: format!("cmpl-{request_id}"), object: "text_completion" }
    }

    fn param(&self, field: &'static str) -> &'static str {
        field
    }

    fn extras(&self) -> Extras {
        self.extras
    }

    fn beside_choices<'a>(&self, _: &'a Chunk) -> PromptExtras<'a> {
        PromptExtras::default()
    }

    fn whole(&mut self, index: usize, answer: &Chunk) -> impl Serialize {
        self.delta(index, answer)
    }

    fn delta(&mut self, index: usize, chunk: &Chunk) -> impl Serialize {
        #[derive(Serialize)]
        struct Content<'a> {
            text: String,
            #[serde(flatten)]
            prompt: PromptExtras<'a>,
        }

        let echo = chunk.echo.as_ref().filter(|_| self.has_echo);
        let text = match echo {
            Some(prompt) => prompt.text.clone() + &chunk.parts.text(),
            None => chunk.parts.text(),
        };
        let logprobs = self.has_logprobs.then(|| {
            CompletionLogprobs::new(chunk, echo, self.extras.spelling, &mut self.text_offset)
        });
        let content = Content { text, prompt: self.extras.of_prompt(chunk) };
        Choice::new(index, chunk, self.extras, content, logprobs)
    }
}
