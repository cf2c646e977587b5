//! From `system` and `messages`, with their content blocks, to the messages of a chat.

use std::collections::HashMap;
use std::fmt;

use baton_text::{Chat, Ending, Message, Part, Parts, ToolCall};
use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::http::error::{ApiError, required};
use crate::http::fields::Fields;

/// Claude Code's first system block starts with this. It is not meant for the model, and it differs
/// between conversations, which would then share no cached prefix.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub(super) struct Conversation {
    messages: Vec<Message>,
    /// The tools that a block has loaded (true) or withdrawn (false).
    pub tool_changes: HashMap<String, bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with a role and content")]
struct WireMessage {
    role: Role,
    content: Option<Blocks>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    User,
    Assistant,
    System,
}

/// A string stands for one text block.
#[derive(Default)]
struct Blocks(Vec<Block>);

/// The fields of every type of block. A tagged enum could not keep `input` as it was written.
#[derive(Default, Deserialize)]
#[serde(expecting = "a content block with a type")]
struct Block {
    r#type: String,
    text: Option<String>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Box<RawValue>>,
    tool_use_id: Option<String>,
    content: Option<Blocks>,
    is_error: Option<bool>,
    tool_name: Option<String>,
    tool: Option<ToolReference>,
    title: Option<String>,
    context: Option<String>,
    source: Option<Value>,
}

#[derive(Deserialize)]
#[serde(expecting = "a reference to one of the request's tools")]
struct ToolReference {
    name: String,
}

impl Conversation {
    pub fn read(fields: &Fields) -> Result<Self, ApiError> {
        let mut conversation = Self::default();
        let mut system: Blocks = fields.or_default("system")?;
        system.0.retain(|it| !it.text.as_ref().is_some_and(|it| it.starts_with(BILLING_HEADER)));
        let system = conversation.texts(system, "system")?;
        if !system.is_empty() {
            conversation.messages.push(Message::new("system", system));
        }
        let messages: Vec<WireMessage> = fields.required("messages")?;
        if messages.is_empty() {
            return Err(ApiError::invalid("messages", "messages must have at least one message"));
        }
        for (index, WireMessage { role, content }) in messages.into_iter().enumerate() {
            let param = format!("messages[{index}].content");
            // A system message may carry settings alone.
            let content = content.or((role == Role::System).then(Blocks::default));
            let content = required(content, &format!("messages[{index}]"), "content")?;
            for (at, block) in content.0.into_iter().enumerate() {
                conversation.add(role, block, &format!("{param}[{at}]"))?;
            }
        }
        Ok(conversation)
    }

    /// The answer continues a last message of the assistant's, if that ends with text.
    pub fn into_chat(mut self) -> Chat {
        self.messages.pop_if(|last| last.role == "assistant" && last.parts.is_empty());
        let last = self.messages.last().filter(|last| last.role == "assistant");
        let ending = match last.and_then(|last| last.parts.last()) {
            Some(Part::Text(_)) => Ending::ContinueFinalMessage,
            _ => Ending::GenerationPrompt,
        };
        Chat { ending, ..Chat::new(self.messages) }
    }

    fn add(&mut self, role: Role, block: Block, param: &str) -> Result<(), ApiError> {
        match (role, block.r#type.as_str()) {
            (Role::Assistant, "thinking") => {
                self.push(role, Part::Reasoning(required(block.thinking, param, "thinking")?));
            }
            // Only Anthropic can read it.
            (Role::Assistant, "redacted_thinking") => {}
            (Role::Assistant, "tool_use") => {
                let call = ToolCall {
                    id: required(block.id, param, "id")?,
                    name: required(block.name, param, "name")?,
                    arguments: required(block.input, param, "input")?.get().to_owned(),
                };
                self.push(role, Part::Call(call));
            }
            (Role::User, "tool_result") => {
                let tool_call_id = required(block.tool_use_id, param, "tool_use_id")?;
                let content = block.content.unwrap_or_default();
                let mut text = self.texts(content, &format!("{param}.content"))?;
                // Templates have no other way to show it.
                if block.is_error == Some(true) {
                    text.insert_str(0, "Error: ");
                }
                self.messages.push(Message { tool_call_id, ..Message::new("tool", text) });
            }
            (Role::System, kind @ ("tool_addition" | "tool_removal")) => {
                let name = required(block.tool, param, "tool")?.name;
                self.tool_changes.insert(name, kind == "tool_addition");
            }
            _ => {
                let text = self.text(block, param)?;
                self.push(role, Part::Text(text));
            }
        }
        Ok(())
    }

    /// Neighbouring messages of one role are one turn, as at Anthropic.
    fn push(&mut self, role: Role, part: Part) {
        let role = match role {
            Role::User => "user",
            Role::Assistant => "assistant",
            // Under this name it is moved to the start if the template has no other place for it.
            Role::System => "developer",
        };
        match self.messages.last_mut().filter(|last| last.role == role) {
            Some(last) => last.parts.push_block(part),
            None => self.messages.push(Message { parts: part.into(), ..Message::new(role, "") }),
        }
    }

    /// The text of blocks that are nothing else, each on a line of its own.
    fn texts(&mut self, blocks: Blocks, param: &str) -> Result<String, ApiError> {
        let mut parts: Parts = Parts::default();
        for (at, block) in blocks.0.into_iter().enumerate() {
            parts.push_block(Part::Text(self.text(block, &format!("{param}[{at}]"))?));
        }
        Ok(parts.text())
    }

    fn text(&mut self, block: Block, param: &str) -> Result<String, ApiError> {
        let source = block.source.as_ref().filter(|source| source["type"] == "text");
        match (block.r#type.as_str(), source) {
            ("text", _) => required(block.text, param, "text"),
            ("document", Some(source)) => {
                let data = required(source["data"].as_str(), param, "source.data")?;
                let lines = [block.title.as_deref(), block.context.as_deref(), Some(data)];
                Ok(lines.into_iter().flatten().collect::<Vec<_>>().join("\n"))
            }
            ("tool_reference", _) => {
                let name = required(block.tool_name, param, "tool_name")?;
                let text = format!("The tool {name} is now available.");
                self.tool_changes.insert(name, true);
                Ok(text)
            }
            (kind, _) => {
                let message = format!(
                    "{param} has the type {kind:?}, but only text and documents of plain text are \
                     supported there"
                );
                Err(ApiError::unsupported(param, message))
            }
        }
    }
}

impl<'de> Deserialize<'de> for Blocks {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BlocksVisitor)
    }
}

struct BlocksVisitor;

impl<'de> Visitor<'de> for BlocksVisitor {
    type Value = Blocks;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a string or a list of content blocks")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Blocks, E> {
        let block = Block { r#type: "text".into(), text: Some(text.into()), ..Block::default() };
        Ok(Blocks(vec![block]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, blocks: A) -> Result<Blocks, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(blocks)).map(Blocks)
    }
}
