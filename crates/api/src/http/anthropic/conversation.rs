//! From `system` and `messages`, with their content blocks, to the messages of a chat.

use std::collections::HashMap;
use std::fmt;

use baton_text::{Chat, Ending, Image, Message, Part, Parts, ToolCall};
use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::images;
use crate::openai::error::{ApiError, required};
use crate::openai::fields::Fields;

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
                let mut result = Message { tool_call_id, ..Message::new("tool", "") };
                for (at, inner) in block.content.unwrap_or_default().0.into_iter().enumerate() {
                    let (text, images) = self.shown(inner, &format!("{param}.content[{at}]"))?;
                    result.push_block(text, images);
                }
                // Templates have no other way to show it.
                let prefix = if block.is_error == Some(true) { "Error: " } else { "" };
                self.messages.push(result.with_prefix(prefix));
            }
            (Role::User, _) => {
                let (text, images) = self.shown(block, param)?;
                self.turn(role).push_block(text, images);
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

    fn push(&mut self, role: Role, part: Part) {
        self.turn(role).parts.push_block(part);
    }

    /// The last message, which is a new one unless it has `role`. Neighbouring messages of one role
    /// are one turn, as at Anthropic.
    fn turn(&mut self, role: Role) -> &mut Message {
        let role = match role {
            Role::User => "user",
            Role::Assistant => "assistant",
            // Under this name it is moved to the start if the template has no other place for it.
            Role::System => "developer",
        };
        if self.messages.last().is_none_or(|last| last.role != role) {
            self.messages.push(Message::new(role, ""));
        }
        self.messages.last_mut().expect("there is one now")
    }

    /// What a block of the user's or of a tool's shows the model: text, or an image.
    fn shown(&mut self, block: Block, param: &str) -> Result<(String, Vec<Image>), ApiError> {
        match block.r#type.as_str() {
            "image" => Ok((String::new(), vec![image(block.source, param)?])),
            _ => Ok((self.text(block, param)?, Vec::new())),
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
                    "{param} has the type {kind:?}, but only text, documents of plain text, and images \
                     from the user or a tool are supported"
                );
                Err(ApiError::unsupported(param, message))
            }
        }
    }
}

fn image(source: Option<Value>, block: &str) -> Result<Image, ApiError> {
    let (source, param) = (required(source, block, "source")?, &format!("{block}.source"));
    let text = |key| required(source[key].as_str(), param, key);
    let (key, image) = match text("type")? {
        "base64" => {
            let file = baton_media::from_base64(text("data")?);
            ("data", file.map(|file| Image { file: Some(file), ..Image::default() }))
        }
        "url" => ("url", images::from_url(text("url")?)),
        kind => {
            let message = format!("{param} has the type {kind:?}; use base64 or url");
            return Err(ApiError::unsupported(param, message));
        }
    };
    image.map_err(|error| ApiError::invalid(param, format!("{param}.{key} {error}")))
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
