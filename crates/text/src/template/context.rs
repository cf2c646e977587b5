//! A chat as the variables that a template reads.

use std::collections::BTreeMap;

use minijinja::Value;
use minijinja::value::{Serde, ValueKind};

use super::clock::Clock;
use super::json;
use crate::control::Masker;
use crate::split::complete_object;
use crate::{Chat, Ending, Message, ToolCall};

/// What a template gets for an earlier call's arguments that are not a JSON object, as happens when
/// an answer is cut off.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BrokenArguments {
    AsWritten,
    /// An object with as much as can be read of them.
    Completed,
}

#[derive(Clone)]
pub(super) struct Context {
    messages: Vec<Value>,
    /// The tools and the caller's own variables.
    variables: BTreeMap<String, Value>,
    add_generation_prompt: bool,
    pub clock: Clock,
}

impl Context {
    /// Has no messages yet.
    pub fn new(chat: &Chat, clock: Clock) -> Self {
        let thinking = chat.thinking.variables().map(|(name, it)| (name.into(), Serde(it).into()));
        let own = chat.variables.iter().map(|(name, it)| (name.clone(), Serde(it).into()));
        let mut variables: BTreeMap<_, Value> = thinking.chain(own).collect();
        let tools = chat.tools.definitions();
        if !tools.is_empty() {
            let exact = chat.tools.source().and_then(json::parse);
            variables.insert("tools".into(), exact.unwrap_or_else(|| Serde(tools).into()));
        }
        let add_generation_prompt = chat.ending == Ending::GenerationPrompt;
        Self { messages: Vec::new(), variables, add_generation_prompt, clock }
    }

    pub fn with_messages(&self, messages: &[Message], broken: BrokenArguments) -> Self {
        Self { messages: messages.iter().map(|it| message(it, broken)).collect(), ..self.clone() }
    }

    pub fn masked(&self, masker: &mut Masker<'_>) -> Self {
        let messages = self.messages.iter().map(|it| masker.message(it)).collect();
        let variables = self.variables.iter().map(|(name, it)| (name.clone(), masker.value(it)));
        Self { messages, variables: variables.collect(), clock: self.clock.clone(), ..*self }
    }

    pub fn to_value(&self) -> Value {
        let mut all = self.variables.clone();
        all.insert("messages".into(), self.messages.clone().into());
        all.insert("add_generation_prompt".into(), self.add_generation_prompt.into());
        all.insert("strftime_now".into(), self.clock.function());
        all.into()
    }
}

/// Has only the keys that are in use, since templates ask whether a key is there.
fn message(message: &Message, broken: BrokenArguments) -> Value {
    let Message { role, parts, tool_call_id, extra } = message;
    let role = if message.is_instruction() { "system" } else { role };
    let reasoning = parts.reasoning();
    let calls: Vec<_> = parts.calls().map(|it| call(it, broken)).collect();
    let keys = [
        ("role", Some(Value::from(role))),
        ("content", Some(parts.text().into())),
        ("reasoning_content", (!reasoning.is_empty()).then(|| reasoning.into())),
        ("tool_calls", (!calls.is_empty()).then(|| calls.into())),
        ("tool_call_id", (!tool_call_id.is_empty()).then(|| tool_call_id.as_str().into())),
    ];
    let keys = keys.into_iter().filter_map(|(key, value)| Some((key, value?)));
    Value::from_pairs(keys.chain(extra.iter().map(|(key, it)| (key.as_str(), Serde(it).into()))))
}

fn call(call: &ToolCall, broken: BrokenArguments) -> Value {
    let text = call.arguments.trim();
    let arguments = match json::parse(text) {
        Some(object) if object.kind() == ValueKind::Map => object,
        other if broken == BrokenArguments::AsWritten && !text.is_empty() => {
            other.unwrap_or_else(|| text.into())
        }
        // Some clients quote the object twice.
        other => complete_object(other.as_ref().and_then(Value::as_str).unwrap_or(text))
            .and_then(|it| json::parse(&it))
            .unwrap_or_else(|| BTreeMap::<String, Value>::new().into()),
    };
    let function =
        Value::from_pairs([("name", call.name.as_str().into()), ("arguments", arguments)]);
    let id = call.id.as_str().into();
    Value::from_pairs([("id", id), ("type", "function".into()), ("function", function)])
}
