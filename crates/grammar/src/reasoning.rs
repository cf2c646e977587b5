//! Room for a model's reasoning, ahead of an answer that has a grammar.

use crate::constraint::literal;
use crate::{Marker, WHITESPACE_RUN_MAX};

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
        let start = match &self.open {
            None => "start: reasoning answer".to_owned(),
            Some(open) => format!(
                "start: ((open{}) reasoning)? answer\nopen[lazy]: {}",
                open.or_tokens(""),
                literal(&open.text)
            ),
        };
        format!(
            "{start}\n\
             reasoning: thought GAP?\n\
             {}\
             GAP: /[ \\n]{{1,{WHITESPACE_RUN_MAX}}}/\n\
             answer{answer}",
            self.close.rule_after_text("thought"),
        )
    }
}
