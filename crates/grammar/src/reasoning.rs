//! Room for a model's reasoning, ahead of an answer that has a grammar.

use baton_core::TokenId;

use crate::WHITESPACE_RUN_MAX;
use crate::constraint::literal;

/// What opens or closes reasoning.
#[derive(Clone, Debug)]
pub struct Marker {
    pub text: String,
    /// Its tokens, if one of them is special and so no text to a grammar.
    pub special_tokens: Option<Vec<TokenId>>,
}

#[derive(Clone, Debug)]
pub struct Reasoning {
    /// `None` if the prompt has opened the reasoning. Otherwise the model may also answer at once.
    pub open: Option<Marker>,
    pub close: Marker,
}

impl Reasoning {
    /// A grammar for any text up to the first closing marker, and then for what `grammar` allows,
    /// whose first rule is `start`.
    pub fn before(&self, grammar: &str) -> String {
        let answer = grammar.strip_prefix("start").expect("the first rule is `start`");
        let or_tokens = |marker: &Marker, before: &str| {
            let Some(tokens) = &marker.special_tokens else { return String::new() };
            let tokens: Vec<_> = tokens.iter().map(|id| format!("<[{id}]>")).collect();
            format!(" | {before} {}", tokens.join(" "))
        };
        // A lazy lexeme ends at its first match, where the parser of the text sees the marker too.
        let start = match &self.open {
            None => "start: reasoning answer".to_owned(),
            Some(open) => format!(
                "start: ((open{}) reasoning)? answer\nopen[lazy]: {}",
                or_tokens(open, ""),
                literal(&open.text)
            ),
        };
        format!(
            "{start}\n\
             reasoning: (closed{}) GAP?\n\
             closed[lazy]: THOUGHT {}\n\
             THOUGHT: /(?s:.*)/\n\
             GAP: /[ \\n]{{1,{WHITESPACE_RUN_MAX}}}/\n\
             answer{answer}",
            or_tokens(&self.close, "THOUGHT"),
            literal(&self.close.text),
        )
    }
}
