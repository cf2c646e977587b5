//! What the gateway gives a front.

use baton_core::TokenId;
use baton_text::{Part, Parts, ToolCall};

use crate::RoutedExperts;

/// What clients may know about a served model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelCard {
    pub name: String,
    /// Further names by which requests may ask for it.
    pub aliases: Vec<String>,
    /// For a LoRA adapter, the name of its base.
    pub parent: Option<String>,
    /// Identifies the weights, the configuration and the tokenizer.
    pub fingerprint: String,
    /// The BLAKE3 hash of `tokenizer.json`, in hexadecimal. Stored sessions contain it.
    pub tokenizer_fingerprint: String,
    /// The most tokens that a prompt and its answer may have together.
    pub max_model_len: u32,
    pub vocab_size: u32,
    /// How it writes tool calls, if that is known.
    pub tool_format: Option<baton_text::ToolFormat>,
    pub reasoning_format: Option<baton_text::ReasoningFormat>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokenized {
    pub tokens: Vec<TokenId>,
    pub max_model_len: u32,
}

/// The part of an answer that came since the previous chunk.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chunk {
    /// Lag `tokens` while a character, a marker or a possible stop string is incomplete. Text and
    /// reasoning continue the part before them if that is of their kind, across chunks too.
    pub parts: Parts<ToolCallDelta>,
    pub tokens: Vec<TokenId>,
    /// One for each of `tokens` if the request asked for them, and otherwise empty.
    pub logprobs: Vec<TokenLogprobs>,
    /// If asked for, the first chunk has one for each prompt token but the first.
    pub prompt_logprobs: Vec<TokenLogprobs>,
    /// If asked for, those of the positions before the last of `tokens` that no earlier chunk had.
    pub routed_experts: Option<RoutedExperts>,
    /// If asked for, the first chunk has it.
    pub echo: Option<Echo>,
    /// Present in the last chunk only.
    pub finish: Option<Finish>,
}

impl Chunk {
    /// Extends this chunk by the one that follows it.
    pub fn append(&mut self, next: Self) {
        next.parts.into_iter().for_each(|part| self.push(part));
        self.echo = self.echo.take().or(next.echo);
        self.tokens.extend(next.tokens);
        self.logprobs.extend(next.logprobs);
        self.prompt_logprobs.extend(next.prompt_logprobs);
        match (&mut self.routed_experts, next.routed_experts) {
            (Some(own), Some(next)) => own.ids.extend(next.ids),
            (own, next) => *own = own.take().or(next),
        }
        self.finish = next.finish;
    }

    /// Joins the deltas of one call, so that a whole answer has one for each.
    pub(crate) fn push(&mut self, part: Part<ToolCallDelta>) {
        match (self.parts.last_call_mut(), part) {
            (Some(last), Part::Call(delta)) if last.index == delta.index => {
                last.arguments.push_str(&delta.arguments);
            }
            (_, part) => self.parts.push(part),
        }
    }
}

/// What is new of one tool call. No other part comes between the deltas of a call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCallDelta {
    /// Counts the answer's calls from 0.
    pub index: u32,
    /// Empty but in the call's first delta.
    pub id: String,
    /// Likewise.
    pub name: String,
    /// Joined, they are a JSON object.
    pub arguments: String,
}

impl From<ToolCallDelta> for ToolCall {
    fn from(ToolCallDelta { id, name, arguments, .. }: ToolCallDelta) -> Self {
        Self { id, name, arguments }
    }
}

/// The prompt, for a client that wants it back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Echo {
    /// As it was sent, or else the text of its tokens.
    pub text: String,
    /// Never empty. The first has no entry in `prompt_logprobs`.
    pub tokens: Vec<TokenId>,
    pub first_token_bytes: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finish {
    pub reason: FinishReason,
    /// Absent if the model ended the answer itself, or ran out of tokens.
    pub stop: Option<Stop>,
    pub usage: Usage,
}

/// The stop string or the request's own stop token that ended an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    String(String),
    Token(TokenId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// An end-of-sequence token, a stop token or a stop string.
    Stop,
    /// `max_tokens` or the end of the context.
    Length,
    /// As `Stop`, after one or more complete tool calls.
    ToolCalls,
}

impl FinishReason {
    /// As OpenAI spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: u32,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: u32,
    /// Up to and including the token that ended the answer.
    pub completion_tokens: u32,
    /// Completion tokens between the markers of reasoning.
    pub reasoning_tokens: u32,
}

/// The log-probabilities at one position.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Logprob,
    /// Likeliest first.
    pub top: Vec<Logprob>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    pub token: TokenId,
    /// Always finite.
    pub logprob: f32,
    /// The token's text, which may be a part of a character.
    pub bytes: Vec<u8>,
}
