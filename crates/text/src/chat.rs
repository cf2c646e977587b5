//! What a chat template is given, and how it can refuse.

use std::time::SystemTime;

use baton_core::TokenId;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::template::FUEL_MAX;
use crate::{Image, Part, Parts, Tools, Variables};

/// A conversation to be turned into a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub ending: Ending,
    pub tools: Tools,
    pub thinking: Thinking,
    pub response_format: Box<ResponseFormat>,
    /// Further variables of the template. They go before those that `thinking` sets.
    pub variables: Variables,
}

impl Chat {
    /// A conversation that the assistant is to answer.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// In the order in which the prompt has them.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(|message| &message.images)
    }

    /// The text that the answer goes on with. Empty if it begins a message of its own.
    pub fn continued_text(&self) -> String {
        let last = self.messages.last().filter(|_| self.ending == Ending::ContinueFinalMessage);
        last.map(|message| message.parts.text()).unwrap_or_default()
    }
}

/// Where a chat's prompt ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// After the opening of a new turn of the assistant's.
    #[default]
    GenerationPrompt,
    /// After the last message.
    Closed,
    /// Inside the last message, so that the model goes on with its text.
    ContinueFinalMessage,
}

impl Ending {
    /// From the two options that transformers has for it.
    pub fn from_options(
        add_generation_prompt: Option<bool>,
        continue_final_message: bool,
    ) -> Result<Self, ChatError> {
        match (add_generation_prompt, continue_final_message) {
            (Some(true), true) => Err(ChatError::TwoEndings),
            (_, true) => Ok(Self::ContinueFinalMessage),
            (Some(false), false) => Ok(Self::Closed),
            (_, false) => Ok(Self::GenerationPrompt),
        }
    }
}

/// What a model is told about the JSON that it has to answer with. Only Harmony has a place for it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResponseFormat {
    pub name: Option<String>,
    pub description: Option<String>,
    /// Without one, the model is told nothing. A request's constraint replaces it.
    pub schema: Option<Value>,
}

/// How much a model that can reason is to do so. What is unset is left to its template.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Thinking {
    /// Unset, it follows from `effort`.
    pub enabled: Option<bool>,
    pub effort: Option<ReasoningEffort>,
    /// The reasoning is closed after this many tokens.
    pub token_budget: Option<u32>,
}

impl Thinking {
    /// As templates know them.
    pub(crate) fn variables(self) -> impl Iterator<Item = (&'static str, Value)> {
        let enabled = self.enabled.or(self.effort.map(|it| it != ReasoningEffort::None));
        let enabled = enabled.map(|it| ("enable_thinking", it.into()));
        enabled.into_iter().chain(self.effort.map(|it| ("reasoning_effort", it.name().into())))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl ReasoningEffort {
    /// As OpenAI spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Minimal => "minimal",
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
            Self::Xhigh => "xhigh",
            Self::Max => "max",
        }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub role: String,
    pub parts: Parts,
    /// In the order of their places in the text.
    pub images: Vec<Image>,
    /// The call whose result this is, or empty.
    pub tool_call_id: String,
    /// Further keys that the template sees on this message, such as `name`.
    pub extra: Map<String, Value>,
}

impl Message {
    pub fn new(role: impl Into<String>, text: impl Into<String>) -> Self {
        Self { role: role.into(), parts: Part::Text(text.into()).into(), ..Self::default() }
    }

    pub(crate) fn has_calls(&self) -> bool {
        self.parts.calls().next().is_some()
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
    #[error("continue_final_message cannot be used with add_generation_prompt; remove that")]
    TwoEndings,
    #[error(
        "the model's chat template drops the final message's text, so that cannot be continued"
    )]
    CannotContinue,
    #[error(
        "the conversation has {images} images, but the model's chat template gives a place to \
         {places}; put each image in a message of the user's"
    )]
    ImagesLost { images: usize, places: usize },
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
