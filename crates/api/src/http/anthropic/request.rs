//! The fields of a request, around its conversation.

use axum::http::HeaderMap;
use baton_gateway::{Constraint, GenerateRequest, Prompt};
use baton_text::{Chat, Function, ReasoningEffort, ResponseFormat, Thinking, ToolChoice, Tools};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::conversation::Conversation;
use crate::http::messages;
use crate::openai::error::ApiError;
use crate::openai::fields::Fields;
use crate::openai::{options, structured};

/// Fields that need what only Anthropic's servers run or keep, or that only a chat completion has,
/// and their harmless values.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("mcp_servers", &["[]"]),
    ("container", &[]),
    ("thread", &[]),
    ("compaction", &[]),
    ("n", &["1"]),
    ("prompt_logprobs", &[]),
    ("return_token_ids", &["false"]),
    ("return_tokens_as_token_ids", &["false"]),
];

#[derive(Deserialize)]
#[serde(expecting = "a tool with a name and an input_schema")]
struct Tool {
    r#type: Option<String>,
    #[serde(default)]
    name: String,
    description: Option<String>,
    input_schema: Option<Box<RawValue>>,
    strict: Option<bool>,
    defer_loading: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object with a type")]
struct WireToolChoice {
    #[serde(flatten)]
    mode: ToolMode,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ToolMode {
    #[default]
    Auto,
    Any,
    None,
    Tool {
        name: String,
    },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a type")]
enum WireThinking {
    Enabled {
        budget_tokens: Option<u32>,
    },
    #[serde(alias = "between_tools")]
    Adaptive,
    Disabled,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<ReasoningEffort>,
    format: Option<OutputFormat>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a type")]
enum OutputFormat {
    JsonSchema { schema: Value },
}

pub(super) fn read(fields: &Fields, headers: &HeaderMap) -> Result<GenerateRequest, ApiError> {
    let mut request = options::request(prompt(fields)?, fields, headers)?;
    request.max_tokens = Some(fields.required("max_tokens")?);
    // The field is required, so agents send a number that suits Anthropic's own models.
    request.clamp_max_tokens = true;
    request.stop.extend(fields.or_default::<Vec<String>>("stop_sequences")?);
    let format = schema(fields)?.map(Constraint::JsonSchema);
    structured::add_format(&mut request, format, "output_config.format")?;
    Ok(request)
}

fn schema(fields: &Fields) -> Result<Option<Value>, ApiError> {
    let format = fields.or_default::<OutputConfig>("output_config")?.format;
    // Older clients have it at the top of the body.
    let format = format.or(fields.optional("output_format")?);
    Ok(format.map(|OutputFormat::JsonSchema { schema }| schema))
}

pub(super) fn prompt(fields: &Fields) -> Result<Prompt, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    let conversation = Conversation::read(fields)?;
    Ok(Prompt::Chat(Chat {
        tools: tools(fields, &conversation)?,
        thinking: thinking(fields)?,
        response_format: ResponseFormat { schema: schema(fields)?, ..<_>::default() }.into(),
        variables: messages::variables(fields)?,
        ..conversation.into_chat()
    }))
}

fn tools(fields: &Fields, conversation: &Conversation) -> Result<Tools, ApiError> {
    let WireToolChoice { mode, disable_parallel_tool_use } = fields.or_default("tool_choice")?;
    let choice = match mode {
        ToolMode::Auto => ToolChoice::Auto,
        ToolMode::Any => ToolChoice::Required,
        ToolMode::None => ToolChoice::None,
        ToolMode::Tool { name } => ToolChoice::Named(name),
    };
    let tools: Vec<Tool> = fields.or_default("tools")?;
    let mut functions = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let function = tool.function(index)?;
        let is_deferred = tool.defer_loading == Some(true);
        if conversation.tool_changes.get(&tool.name).copied().unwrap_or(!is_deferred) {
            functions.push(function);
        }
    }
    Tools::from_functions(functions, choice, disable_parallel_tool_use != Some(true))
        .map_err(|error| ApiError::invalid(error.field(), error))
}

impl Tool {
    fn function(&self, index: usize) -> Result<Function<'_>, ApiError> {
        if let Some(kind) = self.r#type.as_deref().filter(|&kind| kind != "custom") {
            let message = format!(
                "tools[{index}] has the type {kind:?}, but only tools with their own input_schema \
                 are supported"
            );
            return Err(ApiError::unsupported("tools", message));
        }
        let missing = || ApiError::invalid("tools", format!("tools[{index}] has no input_schema"));
        Ok(Function {
            name: &self.name,
            description: self.description.as_deref(),
            parameters: Some(self.input_schema.as_ref().ok_or_else(missing)?.get()),
            strict: self.strict == Some(true),
        })
    }
}

fn thinking(fields: &Fields) -> Result<Thinking, ApiError> {
    let (enabled, token_budget) = match fields.optional("thinking")? {
        Some(WireThinking::Enabled { budget_tokens }) => (Some(true), budget_tokens),
        Some(WireThinking::Adaptive) => (Some(true), None),
        Some(WireThinking::Disabled) => (Some(false), None),
        None => (None, None),
    };
    let effort = fields.or_default::<OutputConfig>("output_config")?.effort;
    let of_chat = messages::thinking(fields)?;
    Ok(Thinking {
        enabled,
        effort: effort.or(of_chat.effort),
        token_budget: token_budget.or(of_chat.token_budget),
    })
}
