//! The fields of a request, apart from its conversation and its tools.

use std::collections::BTreeMap;

use axum::http::HeaderMap;
use baton_gateway::{Constraint, GenerateRequest, Prompt};
use baton_text::{Chat, ReasoningEffort, ResponseFormat};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::conversation::Sources;
use super::tools::{self, ToolNames};
use crate::http::messages;
use crate::openai::error::ApiError;
use crate::openai::fields::Fields;
use crate::openai::options;
use crate::openai::structured::{self, NamedSchema};

/// Options that would change the answer or its delivery, and their harmless values.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("background", &["false"]),
    ("conversation", &[]),
    ("prompt", &[]),
    ("context_management", &["[]"]),
    ("moderation", &[]),
    ("n", &["1"]),
    ("continue_final_message", &["false"]),
    ("prompt_logprobs", &[]),
    ("return_token_ids", &["false"]),
    ("return_tokens_as_token_ids", &["false"]),
];

pub struct Request {
    pub sources: Sources,
    /// It has no messages yet.
    pub chat: Chat,
    /// It has no prompt yet.
    pub generate: GenerateRequest,
    pub tool_names: ToolNames,
    /// The fields that the response repeats.
    pub echo: Map<String, Value>,
    pub is_streamed: bool,
    pub is_stored: bool,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct Reasoning {
    effort: Option<ReasoningEffort>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct Text {
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a type")]
enum Format {
    Text,
    JsonObject,
    JsonSchema(NamedSchema),
}

pub fn read(fields: &Fields, headers: &HeaderMap) -> Result<Request, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    let (tools, tool_names) = tools::read(fields)?;
    let mut thinking = messages::thinking(fields)?;
    thinking.effort = fields.or_default::<Reasoning>("reasoning")?.effort.or(thinking.effort);
    let variables = messages::variables(fields)?;
    let response_format = format_description(fields)?.into();
    let chat = Chat { tools, thinking, response_format, variables, ..Chat::new(Vec::new()) };
    let mut generate = options::request(Prompt::Tokens(Vec::new()), fields, headers)?;
    generate.max_tokens = fields.optional("max_output_tokens")?.or(generate.max_tokens);
    generate.logprobs = logprobs(fields)?;
    structured::add_format(&mut generate, text_format(fields)?, "text.format")?;
    Ok(Request {
        sources: Sources::read(fields)?,
        chat,
        generate,
        tool_names,
        echo: echo(fields)?,
        is_streamed: fields.or_default("stream")?,
        is_stored: fields.optional("store")?.unwrap_or(true),
    })
}

/// This API's name for a field that the gateway blames.
pub fn param(field: &'static str) -> &'static str {
    match field {
        "prompt" | "messages" => "input",
        "max_tokens" => "max_output_tokens",
        "logprobs" => "top_logprobs",
        "json_schema" | "json_object" => "text.format",
        _ => field,
    }
}

fn text_format(fields: &Fields) -> Result<Option<Constraint>, ApiError> {
    Ok(fields.or_default::<Text>("text")?.format.and_then(|format| match format {
        Format::Text => None,
        Format::JsonObject => Some(Constraint::JsonObject),
        Format::JsonSchema(schema) => Some(schema.into_constraint()),
    }))
}

fn format_description(fields: &Fields) -> Result<ResponseFormat, ApiError> {
    Ok(match fields.or_default::<Text>("text")?.format {
        Some(Format::JsonSchema(schema)) => schema.into_description(),
        _ => ResponseFormat::default(),
    })
}

fn logprobs(fields: &Fields) -> Result<Option<u32>, ApiError> {
    let include: Vec<String> = fields.or_default("include")?;
    let is_included = include.iter().any(|it| it == "message.output_text.logprobs");
    let alternatives = fields.or_default("top_logprobs")?;
    Ok((is_included || alternatives > 0).then_some(alternatives))
}

fn echo(fields: &Fields) -> Result<Map<String, Value>, ApiError> {
    // Nothing else reads these, but clients refuse a response in which they have other types.
    fields.optional::<BTreeMap<String, String>>("metadata")?;
    fields.optional::<u32>("max_tool_calls")?;
    fields.optional::<String>("safety_identifier")?;
    fields.optional::<String>("user")?;
    let Value::Object(mut echo) = json!({
        "background": false, "instructions": null, "max_output_tokens": null,
        "max_tool_calls": null, "metadata": {}, "parallel_tool_calls": true,
        "previous_response_id": null, "prompt_cache_key": null, "reasoning": null,
        "safety_identifier": null, "temperature": null, "text": {"format": {"type": "text"}},
        "tool_choice": "auto", "tools": [], "top_logprobs": 0, "top_p": null, "user": null,
    }) else {
        unreachable!("the literal is an object")
    };
    for (name, default) in &mut echo {
        if let Some(value) = fields.optional(name)? {
            *default = value;
        }
    }
    // Whatever the client allows, a conversation that is too long is refused and never cut.
    echo.insert("truncation".into(), "disabled".into());
    Ok(echo)
}
