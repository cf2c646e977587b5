//! The request fields that completions and chat completions have in common.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, HeaderName};
use baton_core::TokenId;
use baton_gateway::{GenerateRequest, Prompt, Sampling, TraceContext};
use serde::Deserialize;

use super::error::ApiError;
use super::fields::Fields;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Options of OpenAI and vLLM that change the answer and that Baton lacks, each with the values
/// that change nothing. Ignoring one would give a client something other than it asked for.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("use_beam_search", &["false"]),
    ("suffix", &[r#""""#]),
    ("prompt_embeds", &[]),
    ("truncate_prompt_tokens", &[]),
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("logits_processors", &["[]"]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("verbosity", &[r#""medium""#]),
    ("include_reasoning", &["true"]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("web_search_options", &[]),
    ("kv_transfer_params", &[]),
    ("ec_transfer_params", &[]),
    ("logprob_token_ids", &["[]"]),
    ("return_prompt_text", &["false"]),
    ("repetition_detection", &[]),
    ("skip_reading_prefix_cache", &["false"]),
    ("watermarking", &["false"]),
    ("vllm_xargs", &["{}"]),
    ("structural_tag", &[]),
    ("guided_whitespace_pattern", &[]),
];

/// Fields of `baton.v1.GenerateRequest` that a body lacks or spells otherwise, and what to do instead.
const GRPC_ONLY: &[(&[&str], &str)] = &[
    (
        &["session_id", "turn_id"],
        "sessions need the gRPC API; prompt_cache_key keeps requests on one worker",
    ),
    (
        &["resume_token_ids"],
        "resuming needs the gRPC API; the same seed gives the same answer again",
    ),
    (&["sampling"], "put its fields at the top of the body"),
    (&["json_object", "json_schema", "regex", "choice"], "use structured_outputs"),
    (&["tool_mode", "tool_name"], "use tool_choice"),
];

/// How the client wants the answer sent.
#[derive(Clone, Copy)]
pub enum Delivery {
    Whole,
    Stream { include_usage: bool },
}

/// A request with every common field filled in.
pub fn request(
    prompt: Prompt,
    fields: &Fields,
    headers: &HeaderMap,
) -> Result<GenerateRequest, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    refuse_grpc_only(fields)?;
    let defaults = GenerateRequest::new(prompt);
    Ok(GenerateRequest {
        model: model(fields)?,
        request_id: request_id(fields, headers)?,
        max_tokens: fields.optional("max_tokens")?,
        min_tokens: fields.or_default("min_tokens")?,
        stop: stop(fields)?,
        include_stop_str_in_output: fields.or_default("include_stop_str_in_output")?,
        stop_token_ids: fields.or_default("stop_token_ids")?,
        ignore_eos: fields.or_default("ignore_eos")?,
        skip_special_tokens: fields
            .optional("skip_special_tokens")?
            .unwrap_or(defaults.skip_special_tokens),
        sampling: sampling(fields)?,
        constraint: super::structured::constraint(fields)?,
        priority: fields.or_default("priority")?,
        cache_salt: fields.or_default("cache_salt")?,
        affinity_key: fields.optional::<String>("prompt_cache_key")?.filter(|key| !key.is_empty()),
        fingerprint: fields.optional::<String>("fingerprint")?.filter(|it| !it.is_empty()),
        trace: TraceContext::from_headers(|name| headers.get(name)?.to_str().ok()),
        ..defaults
    })
}

pub fn request_id(fields: &Fields, headers: &HeaderMap) -> Result<Option<String>, ApiError> {
    let header_id = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).map(str::to_owned);
    Ok(header_id.or(fields.optional("request_id")?).filter(|id| !id.is_empty()))
}

fn refuse_grpc_only(fields: &Fields) -> Result<(), ApiError> {
    const UNSET: [&str; 6] = ["", "null", r#""""#, "[]", "{}", "false"];
    for (names, remedy) in GRPC_ONLY {
        if let Some(&name) = names.iter().find(|name| !UNSET.contains(&fields.json(name))) {
            return Err(ApiError::unsupported(
                name,
                format!("{name} is not supported here: {remedy}"),
            ));
        }
    }
    Ok(())
}

/// The answers to each prompt.
pub fn n(fields: &Fields) -> Result<u32, ApiError> {
    let n = fields.optional("n")?.unwrap_or(1);
    fields.refuse(&[("best_of", &[&u32::to_string(&n), "1"])])?;
    Ok(n)
}

/// Some clients insist on sending a model, and send an empty one when they have none.
pub fn model(fields: &Fields) -> Result<Option<String>, ApiError> {
    Ok(fields.optional::<String>("model")?.filter(|name| !name.is_empty()))
}

pub fn delivery(fields: &Fields) -> Result<Delivery, ApiError> {
    #[derive(Default, Deserialize)]
    #[serde(expecting = "an object")]
    struct StreamOptions {
        include_usage: Option<bool>,
        continuous_usage_stats: Option<bool>,
    }

    let options: StreamOptions = fields.or_default("stream_options")?;
    if options.continuous_usage_stats == Some(true) {
        let param = "stream_options.continuous_usage_stats";
        return Err(ApiError::unsupported(param, format!("{param} is not supported; remove it")));
    }
    Ok(if fields.or_default("stream")? {
        Delivery::Stream { include_usage: options.include_usage == Some(true) }
    } else {
        Delivery::Whole
    })
}

fn stop(fields: &Fields) -> Result<Vec<String>, ApiError> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Stop {
        One(String),
        List(Vec<String>),
    }

    Ok(match fields.optional("stop")? {
        None => Vec::new(),
        Some(Stop::One(stop)) => vec![stop],
        Some(Stop::List(stops)) => stops,
    })
}

fn sampling(fields: &Fields) -> Result<Sampling, ApiError> {
    let logit_bias: BTreeMap<TokenId, f32> = fields.or_default("logit_bias")?;
    Ok(Sampling {
        temperature: fields.optional("temperature")?,
        top_k: fields.optional("top_k")?.map(top_k).transpose()?,
        top_p: fields.optional("top_p")?,
        min_p: fields.optional("min_p")?,
        repetition_penalty: fields.optional("repetition_penalty")?,
        frequency_penalty: fields.optional("frequency_penalty")?,
        presence_penalty: fields.optional("presence_penalty")?,
        seed: fields.optional("seed")?.map(seed).transpose()?,
        logit_bias: logit_bias.into_iter().collect(),
    })
}

/// vLLM's clients write -1 for "keep every token".
fn top_k(top_k: i64) -> Result<u32, ApiError> {
    match top_k {
        -1 => Ok(0),
        0.. => Ok(top_k.try_into().unwrap_or(u32::MAX)),
        _ => Err(ApiError::invalid("top_k", "top_k must be positive, or 0 or -1 to keep all")),
    }
}

/// OpenAI's seeds are signed and ours are not, so both ranges are taken.
fn seed(seed: serde_json::Number) -> Result<u64, ApiError> {
    seed.as_u64()
        .or(seed.as_i64().map(i64::cast_unsigned))
        .ok_or_else(|| ApiError::invalid("seed", "seed must be an integer of at most 64 bits"))
}

/// A request with the options that a body would have, for a front that is handed them as JSON.
pub fn request_from_json(prompt: Prompt, json: &[u8]) -> Result<GenerateRequest, String> {
    const ONE_PLAIN_ANSWER: &[(&str, &[&str])] = &[
        ("n", &["1"]),
        ("best_of", &["1"]),
        ("echo", &["false"]),
        ("prompt_logprobs", &[]),
        ("return_tokens_as_token_ids", &["false"]),
        ("tool_choice", &[]),
        ("lora_name", &[]),
    ];
    let read = |fields: Fields| {
        fields.refuse(ONE_PLAIN_ANSWER)?;
        let request = request(prompt, &fields, &HeaderMap::new())?;
        Ok(GenerateRequest { logprobs: fields.optional("logprobs")?, ..request })
    };
    Fields::parse(json).and_then(read).map_err(|error| error.message)
}
