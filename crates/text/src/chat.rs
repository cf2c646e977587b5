//! What a chat template is given, and how it can refuse.

use serde::Serialize;
use serde_json::{Map, Value};

/// A conversation to be turned into a prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// Whether the prompt ends by opening the assistant's turn.
    pub add_generation_prompt: bool,
    /// Further variables of the template, such as `tools` or `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// A conversation that the assistant is to answer.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, add_generation_prompt: true, variables: Map::new() }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Further keys that the template sees on this message, such as `name`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), extra: Map::new() }
    }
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
    #[error("the model's chat template ran past its limit of work; shorten the conversation")]
    TooMuchWork,
    #[error("the model's chat template failed on this conversation: {0}")]
    Failed(String),
    #[error(transparent)]
    Encode(#[from] crate::EncodeError),
}
