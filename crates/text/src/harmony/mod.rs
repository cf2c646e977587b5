//! Harmony, the chat format of gpt-oss. A conversation and an answer are both a run of messages:
//!
//! ```text
//! <|start|>assistant<|channel|>analysis<|message|>The user wants the time.<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}<|call|>
//! ```
//!
//! Invariant: a marker is a token of the model's own tokenizer. Text that spells one is text, in
//! prompts and in answers.

mod header;
mod parser;
mod prompt;
mod typescript;

use baton_core::TokenId;

pub(crate) use self::parser::Parser;
pub(crate) use self::prompt::{Prompt, Renderer};
use crate::files::Files;
use crate::{ReasoningFormat, ToolFormat};

/// The role that the model writes as.
const ASSISTANT: &str = "assistant";
/// What a client's tools have before their names.
const NAMESPACE: &str = "functions.";
/// The content type of a call.
const JSON: &str = "json";

/// Decides whether a model's answers are read as Harmony, and whether its chats are rendered
/// without its template. The formats in `files` are then either both Harmony, or neither.
///
/// Other families have adopted the format with system messages of their own, so they keep their
/// templates.
pub(crate) fn detect(
    files: &mut Files<'_>,
    encoder: &tokenizers::Tokenizer,
) -> (Option<Harmony>, Option<Renderer>) {
    let is_of_harmony = |source: &String| ToolFormat::detect(source) == Some(ToolFormat::Harmony);
    let is_gpt_oss = files.model.model_type.as_deref() == Some("gpt_oss")
        && !files.has_custom_template
        && files.templates.values().all(is_of_harmony);
    let is_named = files.tool_format.take_if(|it| *it == ToolFormat::Harmony).is_some()
        | files.reasoning_format.take_if(|it| *it == ReasoningFormat::Harmony).is_some();
    let Some(harmony) = Harmony::find(encoder).filter(|_| is_gpt_oss || is_named) else {
        return (None, None);
    };
    files.tool_format = Some(ToolFormat::Harmony);
    files.reasoning_format = Some(ReasoningFormat::Harmony);
    (Some(harmony), is_gpt_oss.then(|| Renderer::new(harmony, files.default_variables.clone())))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Marker {
    Start,
    Channel,
    Constrain,
    Message,
    /// Ends a message, after which the answer goes on.
    End,
    /// Ends a call, and the answer with it.
    Call,
    /// Ends the final message, and the answer with it.
    Return,
}

impl Marker {
    const ALL: [Self; 7] = [
        Self::Start,
        Self::Channel,
        Self::Constrain,
        Self::Message,
        Self::End,
        Self::Call,
        Self::Return,
    ];

    fn spelling(self) -> &'static str {
        match self {
            Self::Start => "<|start|>",
            Self::Channel => "<|channel|>",
            Self::Constrain => "<|constrain|>",
            Self::Message => "<|message|>",
            Self::End => "<|end|>",
            Self::Call => "<|call|>",
            Self::Return => "<|return|>",
        }
    }

    /// Whether it stands between two messages, and not inside one.
    fn is_boundary(self) -> bool {
        matches!(self, Self::Start | Self::End | Self::Call | Self::Return)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Channel {
    /// Reasoning.
    Analysis,
    /// Calls, their results, and what the model tells the user before a call.
    Commentary,
    Final,
}

impl Channel {
    const ALL: [Self; 3] = [Self::Analysis, Self::Commentary, Self::Final];

    fn name(self) -> &'static str {
        match self {
            Self::Analysis => "analysis",
            Self::Commentary => "commentary",
            Self::Final => "final",
        }
    }
}

/// The tokens of Harmony's markers in one model's vocabulary.
#[derive(Clone, Copy, Debug)]
pub struct Harmony([TokenId; Marker::ALL.len()]);

impl Harmony {
    /// `None` unless every marker is a special token.
    fn find(encoder: &tokenizers::Tokenizer) -> Option<Self> {
        let is_special =
            |spelling: &&str| encoder.get_added_vocabulary().is_special_token(spelling);
        let spellings = Marker::ALL.map(Marker::spelling).into_iter().filter(is_special);
        let ids: Vec<_> = spellings.filter_map(|it| encoder.token_to_id(it)).collect();
        ids.try_into().ok().map(Self)
    }

    /// Makes `tokens`, which the model's files name, those that end an answer. Some files lack
    /// `<|call|>`, and `<|end|>` would end every answer after its reasoning.
    pub fn correct_eos_tokens(&self, tokens: &mut Vec<TokenId>) {
        tokens.retain(|&token| token != self.token(Marker::End));
        tokens.extend([Marker::Return, Marker::Call].map(|marker| self.token(marker)));
    }

    /// The header of the message that `prompt` leaves open, from the marker that precedes it.
    fn open_header<'a>(&self, prompt: &'a [TokenId]) -> &'a [TokenId] {
        let is_boundary = |&token: &TokenId| self.marker(token).is_some_and(Marker::is_boundary);
        let message = &prompt[prompt.iter().rposition(is_boundary).unwrap_or(prompt.len())..];
        let end = self.token(Marker::Message);
        message.split_inclusive(|&token| token == end).next().unwrap_or_default()
    }

    fn token(&self, marker: Marker) -> TokenId {
        self.0[marker as usize]
    }

    fn marker(&self, token: TokenId) -> Option<Marker> {
        Marker::ALL.into_iter().find(|&marker| self.token(marker) == token)
    }
}
