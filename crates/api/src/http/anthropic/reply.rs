//! An answer as Anthropic's message.

use baton_gateway::{Chunk, Finish, FinishReason, Generation, Stop, ToolCallDelta};
use baton_text::Part;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// Clients send a thinking block back only if it has a signature. Baton checks none.
pub(super) const SIGNATURE: &str = "unsigned";

/// What is known of a message before its first token.
pub(super) struct Head {
    pub id: String,
    pub model: String,
    pub prompt_tokens: u32,
    /// The client's limit and strings. The context and the model may have their own.
    pub max_tokens: Option<u32>,
    pub stop_sequences: Vec<String>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "message")]
pub(super) struct Message<'a> {
    id: &'a str,
    role: &'static str,
    model: &'a str,
    content: Vec<Block<'a>>,
    #[serde(flatten)]
    ending: Ending<'a>,
    usage: Value,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Block<'a> {
    Text { text: &'a str },
    Thinking { thinking: &'a str, signature: &'static str },
    ToolUse { id: &'a str, name: &'a str, input: &'a RawValue },
}

#[derive(Default, Serialize)]
pub(super) struct Ending<'a> {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

impl Head {
    pub fn new(generation: &Generation, max_tokens: Option<u32>, stops: Vec<String>) -> Self {
        Self {
            id: format!("msg_{}", generation.request_id()),
            model: generation.model().name.clone(),
            prompt_tokens: generation.prompt_tokens().len() as u32,
            max_tokens,
            stop_sequences: stops,
        }
    }

    /// `answer` is all that there is so far.
    pub fn message<'a>(&'a self, answer: &'a Chunk) -> Message<'a> {
        let finish = answer.finish.as_ref();
        let so_far = baton_gateway::Usage { prompt_tokens: self.prompt_tokens, ..<_>::default() };
        Message {
            id: &self.id,
            role: "assistant",
            model: &self.model,
            content: answer.parts.iter().map(Block::whole).collect(),
            ending: finish.map(|finish| self.ending(finish)).unwrap_or_default(),
            usage: usage(finish.map_or(so_far, |finish| finish.usage)),
        }
    }

    pub fn ending<'a>(&self, finish: &'a Finish) -> Ending<'a> {
        let is_at_limit = Some(finish.usage.completion_tokens) == self.max_tokens;
        let (reason, stop_sequence) = match (finish.reason, &finish.stop) {
            (FinishReason::ToolCalls, _) => ("tool_use", None),
            (FinishReason::Length, _) if is_at_limit => ("max_tokens", None),
            (FinishReason::Length, _) => ("model_context_window_exceeded", None),
            (FinishReason::Stop, Some(Stop::String(stop)))
                if self.stop_sequences.contains(stop) =>
            {
                ("stop_sequence", Some(stop.as_str()))
            }
            (FinishReason::Stop, _) => ("end_turn", None),
        };
        Ending { stop_reason: Some(reason), stop_sequence }
    }
}

impl<'a> Block<'a> {
    fn whole(part: &'a Part<ToolCallDelta>) -> Self {
        match part {
            Part::Text(text) => Self::Text { text },
            Part::Reasoning(thinking) => Self::Thinking { thinking, signature: SIGNATURE },
            Part::Call(call) => Self::tool_use(call, &call.arguments),
        }
    }

    /// The block that `part` begins, as a stream announces it.
    pub fn empty(part: &'a Part<ToolCallDelta>) -> Self {
        match part {
            Part::Text(_) => Self::Text { text: "" },
            Part::Reasoning(_) => Self::Thinking { thinking: "", signature: "" },
            Part::Call(call) => Self::tool_use(call, "{}"),
        }
    }

    /// The input has to be an object. If it was cut off it is empty, since a client might run the
    /// tool on a part of it.
    fn tool_use(call: &'a ToolCallDelta, arguments: &'a str) -> Self {
        let parse = serde_json::from_str::<&RawValue>;
        let input = parse(arguments).ok().filter(|input| input.get().starts_with('{'));
        let input = input.unwrap_or_else(|| parse("{}").expect("it is JSON"));
        Self::ToolUse { id: &call.id, name: &call.name, input }
    }
}

/// Anthropic's three counts of input add up to the prompt.
pub(super) fn usage(usage: baton_gateway::Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    })
}
