//! `POST /v1/chat/completions`.

use axum::http::HeaderMap;
use baton_gateway::{Chunk, Fanout, ToolCallDelta};
use serde::Serialize;

use super::answer::{Asked, Choice, Identity, Shape};
use super::extras::{Extras, PromptExtras};
use super::messages;
use crate::openai::error::ApiError;
use crate::openai::fields::Fields;
use crate::openai::logprobs::ChatLogprobs;
use crate::openai::options;

fn logprobs(fields: &Fields) -> Result<Option<u32>, ApiError> {
    match (fields.or_default("logprobs")?, fields.or_default("top_logprobs")?) {
        (true, alternatives) => Ok(Some(alternatives)),
        (false, 0) => Ok(None),
        (false, _) => Err(ApiError::invalid("top_logprobs", "top_logprobs needs logprobs: true")),
    }
}

#[derive(Clone)]
pub(super) struct ChatShape {
    has_logprobs: bool,
    has_max_completion_tokens: bool,
    extras: Extras,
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
    content: Option<String>,
    /// Clients know it by one name or the other.
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning: String,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call<'a>>,
}

#[derive(Serialize)]
struct Call<'a> {
    /// In a delta only.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<u32>,
    #[serde(skip_serializing_if = "str::is_empty")]
    id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: Function<'a>,
}

#[derive(Serialize)]
struct Function<'a> {
    #[serde(skip_serializing_if = "str::is_empty")]
    name: &'a str,
    arguments: &'a str,
}

impl<'a> Call<'a> {
    fn new(call: &'a ToolCallDelta, is_delta: bool) -> Self {
        Self {
            index: is_delta.then_some(call.index),
            id: &call.id,
            r#type: (!call.id.is_empty()).then_some("function"),
            function: Function { name: &call.name, arguments: &call.arguments },
        }
    }
}

impl ChatShape {
    fn choice<'a>(
        &mut self,
        index: usize,
        chunk: &'a Chunk,
        is_delta: bool,
    ) -> Choice<'a, Reply<'a>, ChatLogprobs<'a>> {
        let (text, reasoning) = (chunk.parts.text(), chunk.parts.reasoning());
        let tool_calls: Vec<_> = chunk.parts.calls().map(|it| Call::new(it, is_delta)).collect();
        let message = ReplyMessage {
            role: self.role.take(),
            content: (!text.is_empty() || tool_calls.is_empty()).then_some(text),
            reasoning: reasoning.clone(),
            reasoning_content: reasoning,
            tool_calls,
        };
        let reply = if is_delta { Reply::Delta(message) } else { Reply::Message(message) };
        let logprobs =
            self.has_logprobs.then(|| ChatLogprobs::new(&chunk.logprobs, self.extras.spelling));
        Choice::new(index, chunk, self.extras, reply, logprobs)
    }
}

impl Shape for ChatShape {
    fn read(fields: &Fields, headers: &HeaderMap) -> Result<Asked<Self>, ApiError> {
        let fanout = Fanout { n: options::n(fields)?, ..Fanout::default() };
        fields.refuse(&[("echo", &["false"])])?;
        let mut request = options::request(messages::prompt(fields)?, fields, headers)?;
        let max_completion_tokens = fields.optional("max_completion_tokens")?;
        request.max_tokens = max_completion_tokens.or(request.max_tokens);
        request.logprobs = logprobs(fields)?;
        let shape = Self {
            has_logprobs: request.logprobs.is_some(),
            has_max_completion_tokens: max_completion_tokens.is_some(),
            extras: Extras::read(fields, &mut request)?,
            role: Some("assistant"),
        };
        Ok(Asked { request, fanout, delivery: options::delivery(fields)?, shape })
    }

    fn identity(request_id: &str, is_stream: bool) -> Identity {
        let object = if is_stream { "chat.completion.chunk" } else { "chat.completion" };
        Identity::OpenAi { id: format!("chatcmpl-{request_id}"), object }
    }

    fn param(&self, field: &'static str) -> &'static str {
        match field {
            "prompt" => "messages",
            "logprobs" => "top_logprobs",
            "max_tokens" if self.has_max_completion_tokens => "max_completion_tokens",
            _ => field,
        }
    }

    fn extras(&self) -> Extras {
        self.extras
    }

    fn beside_choices<'a>(&self, chunk: &'a Chunk) -> PromptExtras<'a> {
        self.extras.of_prompt(chunk)
    }

    fn whole(&mut self, index: usize, answer: &Chunk) -> impl Serialize {
        self.choice(index, answer, false)
    }

    fn delta(&mut self, index: usize, chunk: &Chunk) -> impl Serialize {
        self.choice(index, chunk, true)
    }
}
