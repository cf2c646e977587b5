//! vLLM's `POST /tokenize` and `POST /detokenize`.

use axum::Json;
use axum::extract::State;
use baton_core::TokenId;
use baton_gateway::Gateway;
use serde::Serialize;
use serde::de::IgnoredAny;

use super::error::ApiError;
use super::fields::Fields;
use super::{completions, messages, options};

#[derive(Serialize)]
pub(super) struct Tokenized {
    count: usize,
    max_model_len: u32,
    tokens: Vec<TokenId>,
}

#[derive(Serialize)]
pub(super) struct Detokenized {
    prompt: String,
}

pub(super) async fn tokenize(
    State(gateway): State<Gateway>,
    fields: Fields,
) -> Result<Json<Tokenized>, ApiError> {
    fields.refuse(&[("return_token_strs", &["false"])])?;
    let prompt = match fields.optional::<IgnoredAny>("messages")? {
        Some(_) => messages::prompt(&fields)?,
        None => match completions::prompts(&fields)? {
            (prompt, more) if more.is_empty() => prompt,
            _ => return Err(ApiError::invalid("prompt", "send one prompt, not a list of prompts")),
        },
    };
    let baton_gateway::Tokenized { tokens, max_model_len } =
        gateway.tokenize(options::model(&fields)?.as_deref(), prompt).await?;
    Ok(Json(Tokenized { count: tokens.len(), max_model_len, tokens }))
}

pub(super) async fn detokenize(
    State(gateway): State<Gateway>,
    fields: Fields,
) -> Result<Json<Detokenized>, ApiError> {
    let tokens = fields.required("tokens")?;
    let prompt = gateway.detokenize(options::model(&fields)?.as_deref(), tokens).await?;
    Ok(Json(Detokenized { prompt }))
}
