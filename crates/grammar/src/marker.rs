//! The markers around reasoning and tool calls, as parts of a Lark grammar.

use baton_core::TokenId;

use crate::constraint::literal;

/// The Lark expression for any text.
pub const ANY_TEXT: &str = "/(?s:.*)/";

#[derive(Clone, Debug)]
pub struct Marker {
    pub text: String,
    /// Its tokens, if one of them is special and so no text to a grammar.
    pub special_tokens: Option<Vec<TokenId>>,
}

impl Marker {
    /// One that has no special token.
    pub fn plain(text: &str) -> Self {
        Self { text: text.to_owned(), special_tokens: None }
    }

    /// The Lark expression for the marker alone.
    pub fn expression(&self) -> String {
        format!("({}{})", literal(&self.text), self.or_tokens(""))
    }

    /// Like [`Self::expression`], but a marker that has special tokens cannot be spelled out.
    pub fn exact_expression(&self) -> String {
        self.tokens().unwrap_or_else(|| literal(&self.text))
    }

    /// Defines the rule `name` as any text, and then the marker.
    pub fn rule_after_text(&self, name: &str) -> String {
        // A lazy lexeme ends at its first match, where the parser of the text sees the marker too.
        format!(
            "{name}: {name}_spelled{}\n{name}_spelled[lazy]: {ANY_TEXT} {}\n",
            self.or_tokens(ANY_TEXT),
            literal(&self.text)
        )
    }

    /// One more alternative, if it has special tokens.
    pub(crate) fn or_tokens(&self, before: &str) -> String {
        self.tokens().map(|tokens| format!(" | {before} {tokens}")).unwrap_or_default()
    }

    fn tokens(&self) -> Option<String> {
        let tokens = self.special_tokens.as_ref()?.iter().map(|id| format!("<[{id}]>"));
        Some(tokens.collect::<Vec<_>>().join(" "))
    }
}
