//! `POST /v1/chat/completions`.

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use baton_gateway::{Chunk, Gateway, Prompt};
use baton_text::{Chat, Message};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::answer::{Choice, Shape, answer};
use super::error::ApiError;
use super::fields::Fields;
use super::logprobs::ChatLogprobs;
use super::options;

/// Options that would change how the messages become a prompt, and their harmless values.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("tools", &["[]"]),
    ("functions", &["[]"]),
    ("documents", &["[]"]),
    ("chat_template", &[]),
    ("continue_final_message", &["false"]),
    ("add_special_tokens", &["false"]),
];

pub(super) async fn create(
    State(gateway): State<Gateway>,
    headers: HeaderMap,
    fields: Fields,
) -> Result<Response, ApiError> {
    let mut request = options::request(prompt(&fields)?, &fields, &headers)?;
    let max_completion_tokens = fields.optional("max_completion_tokens")?;
    request.max_tokens = max_completion_tokens.or(request.max_tokens);
    request.logprobs = logprobs(&fields)?;
    let shape = ChatShape {
        has_logprobs: request.logprobs.is_some(),
        has_max_completion_tokens: max_completion_tokens.is_some(),
        role: Some("assistant"),
    };
    let delivery = options::delivery(&fields)?;
    drop(fields); // A large body should not live as long as its answer.
    answer(&gateway, request, delivery, shape).await
}

pub(super) fn prompt(fields: &Fields) -> Result<Prompt, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    let messages = fields.required::<Vec<WireMessage>>("messages")?.into_iter().enumerate();
    let messages = messages.map(|(index, message)| message.convert(index));
    Ok(Prompt::Chat(Chat {
        messages: messages.collect::<Result<_, _>>()?,
        add_generation_prompt: fields.optional("add_generation_prompt")?.unwrap_or(true),
        variables: fields.or_default("chat_template_kwargs")?,
    }))
}

fn logprobs(fields: &Fields) -> Result<Option<u32>, ApiError> {
    match (fields.or_default("logprobs")?, fields.or_default("top_logprobs")?) {
        (true, alternatives) => Ok(Some(alternatives)),
        (false, 0) => Ok(None),
        (false, _) => Err(ApiError::invalid("top_logprobs", "top_logprobs needs logprobs: true")),
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a message with a role and content")]
struct WireMessage {
    role: String,
    content: Option<Content>,
    name: Option<String>,
    tool_calls: Option<Vec<IgnoredAny>>,
    function_call: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of parts that each have a type")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    r#type: String,
    text: Option<String>,
}

impl WireMessage {
    fn convert(self, index: usize) -> Result<Message, ApiError> {
        let param = |field: &str| format!("messages[{index}].{field}");
        let call = match (&self.tool_calls, &self.function_call) {
            (Some(calls), _) if !calls.is_empty() => Some(param("tool_calls")),
            (_, Some(_)) => Some(param("function_call")),
            _ => None,
        };
        if let Some(call) = call {
            return Err(ApiError::unsupported(
                &call,
                format!("{call} is not supported; remove it"),
            ));
        }

        let content = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => {
                let parts = parts.into_iter().enumerate();
                let texts = parts.map(|(at, part)| part.text(param(&format!("content[{at}]"))));
                texts.collect::<Result<Vec<_>, _>>()?.join("\n")
            }
            None => {
                let param = param("content");
                return Err(ApiError::invalid(&param, format!("{param} is required")));
            }
        };
        // OpenAI's newer name for the system role, which few templates know.
        let role = if self.role == "developer" { "system".to_owned() } else { self.role };
        let mut message = Message::new(role, content);
        message.extra.extend(self.name.map(|name| ("name".to_owned(), name.into())));
        Ok(message)
    }
}

impl Part {
    fn text(self, param: String) -> Result<String, ApiError> {
        match (self.r#type.as_str(), self.text) {
            ("text", Some(text)) => Ok(text),
            ("text", None) => Err(ApiError::invalid(&param, format!("{param} has no text"))),
            (kind, _) => {
                let message = format!("{param} has the type {kind:?}, but only text is supported");
                Err(ApiError::unsupported(param, message))
            }
        }
    }
}

struct ChatShape {
    has_logprobs: bool,
    has_max_completion_tokens: bool,
    /// Sent once, since clients join the deltas of every field.
    role: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Reply<'a> {
    Message(ReplyMessage<'a>),
    Delta(ReplyMessage<'a>),
}

#[derive(Serialize)]
struct ReplyMessage<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: &'a str,
}

impl ChatShape {
    fn choice<'a>(
        &mut self,
        chunk: &'a Chunk,
        reply: fn(ReplyMessage<'a>) -> Reply<'a>,
    ) -> Choice<Reply<'a>, ChatLogprobs<'a>> {
        let message = ReplyMessage { role: self.role.take(), content: &chunk.text };
        let logprobs = self.has_logprobs.then(|| ChatLogprobs::new(&chunk.logprobs));
        Choice::new(chunk, reply(message), logprobs)
    }
}

impl Shape for ChatShape {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn param(&self, field: &'static str) -> &'static str {
        match field {
            "prompt" => "messages",
            "logprobs" => "top_logprobs",
            "max_tokens" if self.has_max_completion_tokens => "max_completion_tokens",
            _ => field,
        }
    }

    fn whole(&mut self, answer: &Chunk) -> impl Serialize {
        self.choice(answer, Reply::Message)
    }

    fn delta(&mut self, chunk: &Chunk) -> impl Serialize {
        self.choice(chunk, Reply::Delta)
    }
}
