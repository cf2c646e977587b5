//! The grammar of an answer in Harmony: reasoning, and then a call or the final message.
//!
//! The model reasons once at most, so that it cannot begin again when its budget is spent. It calls
//! one tool at most, since `<|call|>` ends an answer.

use std::sync::Arc;

use baton_grammar::{ANY_TEXT, GrammarError, Marker};
use baton_text::{Splitter, Tools};

use super::calls::argument_rules;

/// Where a prompt leaves the model.
#[derive(Clone, Copy)]
pub enum Position {
    Header,
    Reasoning,
    Text,
}

impl Position {
    /// `splitter` has read nothing of the answer yet.
    pub fn of(splitter: &Splitter) -> Self {
        match (splitter.may_open_reasoning(), splitter.is_reasoning()) {
            (true, _) => Self::Header,
            (_, true) => Self::Reasoning,
            _ => Self::Text,
        }
    }
}

pub struct HarmonyGrammar {
    position: Position,
    /// What the final message has to fit. Its first rule is `start`.
    constraint: Option<Arc<str>>,
    must_call: bool,
    names: Vec<String>,
    argument_rules: String,
}

impl HarmonyGrammar {
    pub fn new(
        tools: &Tools,
        constraint: Option<Arc<str>>,
        position: Position,
    ) -> Result<Self, GrammarError> {
        let (names, argument_rules) = argument_rules(tools)?;
        Ok(Self { position, constraint, must_call: tools.are_forced(), names, argument_rules })
    }

    /// `marker` says how the model writes a marker.
    pub fn lark(&self, marker: impl Fn(&str) -> Marker) -> String {
        let [start, channel, constrain, message, end] =
            ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
                .map(|text| marker(text).exact_expression());
        let whole = match self.position {
            Position::Header => r#"role? (channel "analysis" message rest)? reply"#,
            Position::Reasoning => "rest reply",
            Position::Text if self.must_call => "next reply",
            Position::Text => "answer",
        };
        let reply = match (self.must_call, self.names.is_empty(), &self.constraint) {
            (true, ..) => "call",
            (_, true, _) => "final",
            (_, _, Some(_)) => "call | final",
            // A preamble is text, so a constraint leaves no place for one.
            (_, _, None) => r#"(channel "commentary" message rest)? (call | final)"#,
        };
        let answer = match &self.constraint {
            Some(grammar) => grammar.replacen("start", "answer", 1),
            None => format!("answer: {ANY_TEXT}"),
        };
        format!(
            r#"start: {whole}
reply: {reply}
final: channel "final" json? message answer
rest: {ANY_TEXT} next
next: {end} role
role: {start} "assistant"
json: " "? {constrain} "json" | " json"
channel: {channel}
message: {message}
{}{}{answer}"#,
            self.call_rule(),
            self.argument_rules
        )
    }

    /// The recipient follows the role or the channel. No name has a character that needs an escape.
    fn call_rule(&self) -> String {
        let call = |(index, name)| {
            let (to, channel) = (format!(r#"" to=functions.{name}""#), r#"channel "commentary""#);
            format!("({to} {channel} | {channel} {to}) json? message arguments_{index}")
        };
        let calls: Vec<_> = self.names.iter().enumerate().map(call).collect();
        if calls.is_empty() { String::new() } else { format!("call: {}\n", calls.join(" | ")) }
    }
}
