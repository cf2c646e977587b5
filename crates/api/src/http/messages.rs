//! The messages and tools of a chat request.

use baton_gateway::Prompt;
use baton_text::{Chat, Ending, Message, Parts, Thinking, ToolCall, ToolChoice, Tools, Variables};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::content::{self, WireContent};
use crate::json::Values;
use crate::openai::error::{ApiError, required};
use crate::openai::fields::Fields;

/// Options that would change how the messages become a prompt, and their harmless values.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("functions", &["[]"]),
    ("documents", &["[]"]),
    ("chat_template", &[]),
    ("add_special_tokens", &["false"]),
];

pub(super) fn prompt(fields: &Fields) -> Result<Prompt, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    let messages = fields.required::<Vec<WireMessage>>("messages")?.into_iter().enumerate();
    let messages = messages.map(|(index, message)| message.convert(index));
    let messages: Vec<_> = messages.collect::<Result<_, _>>()?;
    Values::default().add_arguments(&messages)?;
    let continues = fields.or_default("continue_final_message")?;
    let ending = Ending::from_options(fields.optional("add_generation_prompt")?, continues);
    Ok(Prompt::Chat(Chat {
        response_format: crate::openai::structured::description(fields)?.into(),
        messages,
        ending: ending.map_err(|error| ApiError::invalid("continue_final_message", error))?,
        tools: tools(fields)?,
        thinking: thinking(fields)?,
        variables: variables(fields)?,
    }))
}

pub(super) fn thinking(fields: &Fields) -> Result<Thinking, ApiError> {
    // vLLM's clients write -1 for "no limit".
    let has_budget = fields.json("thinking_token_budget") != "-1";
    Ok(Thinking {
        enabled: None,
        effort: fields.optional("reasoning_effort")?,
        token_budget: if has_budget { fields.optional("thinking_token_budget")? } else { None },
    })
}

pub(super) fn variables(fields: &Fields) -> Result<Variables, ApiError> {
    match fields.json("chat_template_kwargs") {
        "" | "null" => Ok(Variables::default()),
        json => json.parse().map_err(|error| ApiError::invalid("chat_template_kwargs", error)),
    }
}

fn tools(fields: &Fields) -> Result<Tools, ApiError> {
    let choice = fields.optional("tool_choice")?.map(tool_choice).transpose()?;
    let is_parallel = fields.optional("parallel_tool_calls")?.unwrap_or(true);
    Tools::new(fields.or_default("tools")?, choice.unwrap_or_default(), is_parallel)
        .map(|tools| tools.with_source(fields.json("tools")))
        .map_err(|error| ApiError::invalid(error.field(), error))
}

fn tool_choice(choice: Value) -> Result<ToolChoice, ApiError> {
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.to_owned())),
        _ => Err(ApiError::unsupported(
            "tool_choice",
            r#"tool_choice must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}"#,
        )),
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a message with a role and content")]
struct WireMessage {
    role: String,
    content: Option<WireContent>,
    refusal: Option<String>,
    name: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<WireCall>>,
    tool_call_id: Option<String>,
    function_call: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(expecting = "a call with an id and a function")]
struct WireCall {
    id: Option<String>,
    function: WireFunction,
}

#[derive(Deserialize)]
#[serde(expecting = "a function with a name and arguments")]
struct WireFunction {
    name: String,
    /// JSON text, though some clients send the object itself.
    arguments: Option<Box<RawValue>>,
}

impl WireMessage {
    fn convert(self, index: usize) -> Result<Message, ApiError> {
        let param = format!("messages[{index}]");
        if self.function_call.is_some() {
            let param = format!("{param}.function_call");
            let message = format!("{param} is not supported; use tool_calls");
            return Err(ApiError::unsupported(param, message));
        }
        // An answer that was all calls or reasoning has no content.
        let none = (self.role == "assistant").then(|| WireContent::Parts(Vec::new()));
        let wire = required(self.content.or(none), &param, "content")?;
        let takes_images = matches!(self.role.as_str(), "user" | "tool");
        let (mut content, images) =
            content::join(wire.read(&format!("{param}.content"), takes_images)?);
        // What the assistant said instead of answering. Some clients repeat it in the content.
        if let Some(refusal) = self.refusal.filter(|it| !content.contains(it)) {
            content.extend([if content.is_empty() { "" } else { "\n" }, &refusal]);
        }
        let reasoning = self.reasoning_content.or(self.reasoning).unwrap_or_default();
        let calls = self.tool_calls.into_iter().flatten().map(WireCall::convert);
        Ok(Message {
            role: self.role,
            parts: Parts::from_fields(reasoning, content, calls),
            images,
            tool_call_id: self.tool_call_id.unwrap_or_default(),
            extra: self.name.map(|name| ("name".to_owned(), name.into())).into_iter().collect(),
        })
    }
}

impl WireCall {
    fn convert(self) -> ToolCall {
        let json = self.function.arguments.as_ref().map_or("", |it| it.get());
        let arguments = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
        ToolCall { id: self.id.unwrap_or_default(), name: self.function.name, arguments }
    }
}
