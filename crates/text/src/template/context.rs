//! A chat as the variables that a template reads.

use std::collections::BTreeMap;

use minijinja::Value;
use minijinja::value::{Serde, ValueKind};

use super::json;
use crate::clock::Clock;
use crate::control::{Masker, entries};
use crate::images::{Segment, segments};
use crate::split::complete_object;
use crate::{Chat, ChatError, Ending, Message, Thinking, ToolCall, Tools};

/// Put after the text that is to be continued, as transformers does, to find its end in the prompt.
const CONTINUATION_TAG: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// What a template gets for an earlier call's arguments.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ArgumentsForm {
    /// An object, or text if they are not one, as happens when an answer is cut off.
    AsWritten,
    /// An object with as much as can be read of them.
    Completed,
    /// Always text.
    Text,
}

#[derive(Clone)]
pub(super) struct Context {
    messages: Vec<Value>,
    /// The tools and the caller's own variables.
    variables: BTreeMap<String, Value>,
    ending: Ending,
    /// Whether content is a list of parts even where it has no image.
    pub lists_content: bool,
    pub clock: Clock,
}

impl Context {
    /// Has no messages yet. `thinking` stands in for the chat's own.
    pub fn new(chat: &Chat, thinking: Thinking, clock: Clock) -> Self {
        let thinking = thinking.variables().map(|(name, it)| (name.into(), Serde(it).into()));
        let mut variables: BTreeMap<_, Value> = thinking.chain(chat.variables.entries()).collect();
        if !chat.tools.definitions().is_empty() {
            variables.insert("tools".into(), tools(&chat.tools));
        }
        Self { messages: Vec::new(), variables, ending: chat.ending, lists_content: false, clock }
    }

    pub fn variable(&self, name: &str) -> Option<&Value> {
        self.variables.get(name)
    }

    pub fn with_messages(&self, messages: &[Message], form: ArgumentsForm) -> Self {
        let messages = messages.iter().map(|it| message(it, form, self.lists_content)).collect();
        Self { messages, ..self.clone() }
    }

    pub fn masked(&self, masker: &mut Masker<'_>) -> Self {
        let messages = self.messages.iter().map(|it| masker.message(it)).collect();
        let variables = self.variables.iter().map(|(name, it)| (name.clone(), masker.value(it)));
        Self { messages, variables: variables.collect(), clock: self.clock.clone(), ..*self }
    }

    pub fn to_value(&self) -> Value {
        let (mut all, mut messages) = (self.variables.clone(), self.messages.clone());
        if let (Ending::ContinueFinalMessage, Some(last)) = (self.ending, messages.last_mut()) {
            *last = Value::from_pairs(entries(last).map(|(key, value)| match key.as_str() {
                Some("content") => (key, tagged(&value)),
                _ => (key, value),
            }));
        }
        let add_generation_prompt = self.ending == Ending::GenerationPrompt;
        all.insert("messages".into(), messages.into());
        all.insert("add_generation_prompt".into(), add_generation_prompt.into());
        all.insert("strftime_now".into(), self.clock.function());
        all.into()
    }

    /// What a template made of [`Self::to_value`], up to where the chat ends.
    pub fn cut(&self, mut prompt: String) -> Result<String, ChatError> {
        if self.ending == Ending::ContinueFinalMessage {
            let at = prompt.rfind(CONTINUATION_TAG.trim_end()).ok_or(ChatError::CannotContinue)?;
            // A template that has trimmed the tag would have trimmed the text.
            let is_trimmed = !prompt[at..].starts_with(CONTINUATION_TAG);
            prompt.truncate(if is_trimmed { prompt[..at].trim_end().len() } else { at });
        }
        Ok(prompt)
    }
}

pub(super) fn tools(tools: &Tools) -> Value {
    tools.source().and_then(json::parse).unwrap_or_else(|| Serde(tools.definitions()).into())
}

/// `content` with [`CONTINUATION_TAG`] at its end.
fn tagged(content: &Value) -> Value {
    if let Some(text) = content.as_str() {
        return format!("{text}{CONTINUATION_TAG}").into();
    }
    let mut parts: Vec<_> = content.try_iter().into_iter().flatten().collect();
    let text_of = |part: &Value| part.get_attr("text").ok()?.as_str().map(str::to_owned);
    let last = parts.pop_if(|last| text_of(last).is_some()).as_ref().and_then(text_of);
    parts.push(content_part(Segment::Text(&(last.unwrap_or_default() + CONTINUATION_TAG))));
    parts.into()
}

/// As transformers' processors give it to a template.
fn content_part(segment: Segment<'_>) -> Value {
    match segment {
        Segment::Text(text) => Value::from_pairs([("type", "text"), ("text", text)]),
        Segment::Image => Value::from_pairs([("type", "image")]),
    }
}

/// Has only the keys that are in use, since templates ask whether a key is there.
fn message(message: &Message, form: ArgumentsForm, lists_content: bool) -> Value {
    let Message { role, parts, images, tool_call_id, extra } = message;
    let content = match lists_content || !images.is_empty() {
        true => {
            Vec::from_iter(segments(&parts.text(), images).into_iter().map(content_part)).into()
        }
        false => Value::from(parts.text()),
    };
    let role = if message.is_instruction() { "system" } else { role };
    let reasoning = parts.reasoning();
    let calls: Vec<_> = parts.calls().map(|it| call(it, form)).collect();
    let keys = [
        ("role", Some(Value::from(role))),
        ("content", Some(content)),
        ("reasoning_content", (!reasoning.is_empty()).then(|| reasoning.into())),
        ("tool_calls", (!calls.is_empty()).then(|| calls.into())),
        ("tool_call_id", (!tool_call_id.is_empty()).then(|| tool_call_id.as_str().into())),
    ];
    let keys = keys.into_iter().filter_map(|(key, value)| Some((key, value?)));
    Value::from_pairs(keys.chain(extra.iter().map(|(key, it)| (key.as_str(), Serde(it).into()))))
}

fn call(call: &ToolCall, form: ArgumentsForm) -> Value {
    let (id, name) = (call.id.as_str().into(), call.name.as_str().into());
    let function = Value::from_pairs([("name", name), ("arguments", arguments(call, form))]);
    Value::from_pairs([("id", id), ("type", "function".into()), ("function", function)])
}

pub(super) fn arguments(call: &ToolCall, form: ArgumentsForm) -> Value {
    let text = call.arguments.trim();
    match json::parse(text) {
        _ if form == ArgumentsForm::Text => if text.is_empty() { "{}" } else { text }.into(),
        Some(object) if object.kind() == ValueKind::Map => object,
        other if form == ArgumentsForm::AsWritten && !text.is_empty() => {
            other.unwrap_or_else(|| text.into())
        }
        // Some clients quote the object twice.
        other => complete_object(other.as_ref().and_then(Value::as_str).unwrap_or(text))
            .and_then(|it| json::parse(&it))
            .unwrap_or_else(|| BTreeMap::<String, Value>::new().into()),
    }
}
