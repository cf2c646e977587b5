//! What a chat template is given, and how it can refuse.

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

    /// Has only the keys that are in use, since templates ask whether a key is there.
    pub(crate) fn for_template(&self) -> Map<String, Value> {
        // OpenAI's newer name for the system role, which few templates know.
        let role = if self.role == "developer" { "system" } else { &self.role };
        let calls = self.tool_calls.iter().map(ToolCall::for_template);
        let keys = [
            ("role", Some(role.into())),
            ("content", Some(self.content.as_str().into())),
            ("reasoning_content", (!self.reasoning.is_empty()).then(|| (&*self.reasoning).into())),
            ("tool_calls", (!self.tool_calls.is_empty()).then(|| calls.collect())),
            ("tool_call_id", (!self.tool_call_id.is_empty()).then(|| (&*self.tool_call_id).into())),
        ];
        let keys = keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
        keys.chain(self.extra.clone()).collect()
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
