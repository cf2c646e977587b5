//! What a chat template is given, and how it can refuse.

use std::time::SystemTime;

use baton_core::TokenId;
use serde_json::{Map, Value};

use crate::template::FUEL_MAX;
use crate::{ToolCall, Tools};

/// A conversation to be turned into a prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// Whether the prompt ends by opening the assistant's turn.
    pub add_generation_prompt: bool,
    pub tools: Tools,
    /// Further variables of the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// A conversation that the assistant is to answer.
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            add_generation_prompt: true,
            tools: Tools::default(),
            variables: Map::new(),
        }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// What the assistant thought before it answered.
    pub reasoning: String,
    /// The calls that the assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The call whose result this is, or empty.
    pub tool_call_id: String,
    /// Further keys that the template sees on this message, such as `name`.
    pub extra: Map<String, Value>,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// `developer` is OpenAI's newer name for the system role, which few templates know.
    pub(crate) fn is_instruction(&self) -> bool {
        matches!(self.role.as_str(), "system" | "developer")
    }
}

/// A chat as the model reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EncodedChat {
    pub tokens: Vec<TokenId>,
    /// If the template printed the date or the time: a time at which it gives these tokens.
    pub time: Option<SystemTime>,
}

/// Why a conversation could not become a prompt.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChatError {
    #[error("this model has no chat template; send a plain text prompt instead")]
    NoTemplate,
    #[error("this model's chat template does not compile ({0}); send a plain text prompt instead")]
    BrokenTemplate(String),
    #[error("the conversation is empty; send at least one message")]
    NoMessages,
    #[error("the model's chat template refuses this conversation: {0}")]
    Refused(String),
    #[error(
        "the model's chat template ran past its limit of {FUEL_MAX} units of work; shorten the \
         conversation"
    )]
    TooMuchWork,
    #[error("the model's chat template failed on this conversation: {0}")]
    Failed(String),
    #[error(transparent)]
    Encode(#[from] crate::EncodeError),
}
