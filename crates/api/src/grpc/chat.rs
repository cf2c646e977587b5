//! Between `baton.v1.Chat` and the conversation that a template is given.

use baton_gateway::Error;
use baton_proto::inbound::aside;
use baton_proto::v1;
use baton_proto::v1::chat::{ToolChoice as WireChoice, ToolMode};
use baton_text::{Chat, Ending, Function, Message, Parts, ToolCall, ToolChoice, Tools};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::json::Values;
use crate::rpc::given;

pub fn chat(wire: v1::Chat) -> Result<Chat, Error> {
    aside(prost::Message::encoded_len(&wire), || convert(wire))
}

fn convert(wire: v1::Chat) -> Result<Chat, Error> {
    let messages: Vec<_> = wire.messages.into_iter().map(message).collect();
    let mut values = Values::default();
    values.add_arguments(&messages)?;
    values.add(&wire.chat_template_kwargs)?;
    wire.tools.iter().try_for_each(|tool| values.add(&tool.parameters))?;
    let is_parallel = wire.parallel_tool_calls.unwrap_or(true);
    let functions = wire.tools.iter().map(function);
    let tools = Tools::from_functions(functions, tool_choice(wire.tool_choice)?, is_parallel);
    Ok(Chat {
        ending: match wire.add_generation_prompt {
            Some(false) => Ending::Closed,
            _ => Ending::GenerationPrompt,
        },
        tools: tools.map_err(|error| Error::invalid(error.field(), error))?,
        variables: object("chat_template_kwargs", &wire.chat_template_kwargs)?.unwrap_or_default(),
        ..Chat::new(messages)
    })
}

fn function(tool: &v1::Tool) -> Function<'_> {
    let [description, parameters] =
        [&tool.description, &tool.parameters].map(|it| (!it.is_empty()).then_some(&**it));
    Function { name: &tool.name, description, parameters, strict: tool.strict }
}

fn object<T: DeserializeOwned>(field: &'static str, json: &str) -> Result<Option<T>, Error> {
    let invalid = |error| Error::invalid(field, format!("{field} must be a JSON object: {error}"));
    (!json.is_empty()).then(|| serde_json::from_str(json)).transpose().map_err(invalid)
}

fn tool_choice(wire: Option<WireChoice>) -> Result<ToolChoice, Error> {
    let mode = match wire {
        None => return Ok(ToolChoice::Auto),
        Some(WireChoice::ToolName(name)) => return Ok(ToolChoice::Named(name)),
        Some(WireChoice::ToolMode(mode)) => mode,
    };
    match ToolMode::try_from(mode) {
        Ok(ToolMode::Unspecified | ToolMode::Auto) => Ok(ToolChoice::Auto),
        Ok(ToolMode::None) => Ok(ToolChoice::None),
        Ok(ToolMode::Required) => Ok(ToolChoice::Required),
        Err(_) => Err(Error::invalid("tool_mode", format!("tool_mode has no value {mode}"))),
    }
}

fn message(wire: v1::ChatMessage) -> Message {
    let v1::ChatMessage { role, content, name, reasoning, tool_calls, tool_call_id } = wire;
    let call = |v1::ToolCall { id, name, arguments, .. }| ToolCall { id, name, arguments };
    let parts = Parts::from_fields(reasoning, content, tool_calls.into_iter().map(call));
    let extra = given(name).map(|name| ("name".to_owned(), name.into())).into_iter().collect();
    Message { role, parts, tool_call_id, extra }
}

pub fn wire_message(message: Message) -> v1::ChatMessage {
    let Message { role, parts, tool_call_id, extra } = message;
    let call =
        |(ToolCall { id, name, arguments }, index)| v1::ToolCall { index, id, name, arguments };
    let (content, reasoning) = (parts.text(), parts.reasoning());
    let tool_calls = parts.calls().cloned().zip(0..).map(call).collect();
    let name = extra.get("name").and_then(Value::as_str).unwrap_or_default().to_owned();
    v1::ChatMessage { role, content, name, reasoning, tool_calls, tool_call_id }
}
