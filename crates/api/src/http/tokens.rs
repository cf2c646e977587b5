//! vLLM's `POST /tokenize` and `POST /detokenize`.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use baton_core::TokenId;
use baton_gateway::{Gateway, Prompt};
use baton_proto::inbound::aside;
use serde::Serialize;
use serde::de::IgnoredAny;

use super::{completions, messages};
use crate::openai::error::ApiError;
use crate::openai::fields::{Body, Fields};
use crate::openai::options;

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: u32,
    tokens: Vec<TokenId>,
}

#[derive(Serialize)]
struct Detokenized {
    prompt: String,
}

pub(super) async fn tokenize(
    State(gateway): State<Gateway>,
    body: Body,
) -> Result<Response, ApiError> {
    let (prompt, model) = body.read(|fields| Ok((prompt(fields)?, options::model(fields)?)))?;
    let baton_gateway::Tokenized { tokens, max_model_len } =
        gateway.tokenize(model.as_deref(), prompt).await?;
    let count = tokens.len();
    Ok(aside(count, || Json(Tokenized { count, max_model_len, tokens }).into_response()))
}

fn prompt(fields: &Fields) -> Result<Prompt, ApiError> {
    fields.refuse(&[("return_token_strs", &["false"])])?;
    match fields.optional::<IgnoredAny>("messages")? {
        Some(_) => messages::prompt(fields),
        None => match completions::prompts(fields)? {
            (prompt, more) if more.is_empty() => Ok(prompt),
            _ => Err(ApiError::invalid("prompt", "send one prompt, not a list of prompts")),
        },
    }
}

pub(super) async fn detokenize(
    State(gateway): State<Gateway>,
    body: Body,
) -> Result<Response, ApiError> {
    let (tokens, model) = body.read(|it| Ok((it.required("tokens")?, options::model(it)?)))?;
    let prompt = gateway.detokenize(model.as_deref(), tokens).await?;
    Ok(aside(prompt.len(), || Json(Detokenized { prompt }).into_response()))
}
