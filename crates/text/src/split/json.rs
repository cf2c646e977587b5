//! Calls whose arguments are JSON, which is passed on as it comes.

use std::mem;

use super::{Draft, Step};
use crate::tools::is_name_character;

/// Where in a JSON value the text so far ends. A parser could not tell before the value is whole.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    fn push(&mut self, character: char) {
        match (self.in_string, character) {
            _ if mem::take(&mut self.is_escaped) => {}
            (true, '\\') => self.is_escaped = true,
            (_, '"') => self.in_string = !self.in_string,
            (false, '{' | '[') => self.depth += 1,
            (false, '}' | ']') => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    fn is_outside(&self) -> bool {
        self.depth == 0 && !self.in_string
    }
}

/// `{"name": "f", "arguments": {...}}`, in any order and with any other keys.
#[derive(Default)]
pub(super) struct JsonCall {
    is_open: bool,
    /// Within the key or value that is being read.
    nesting: Nesting,
    /// The key or value that is being read.
    token: String,
    /// While its value is read.
    key: Option<String>,
    has_arguments: bool,
}

impl JsonCall {
    pub fn push(&mut self, character: char, draft: &mut Draft) -> Step {
        if !mem::replace(&mut self.is_open, true) {
            return Step::More;
        }
        if self.nesting.is_outside() {
            match character {
                _ if character.is_whitespace() => return Step::More,
                ':' if self.key.is_none() => self.key = serde_json::from_str(&self.take()).ok(),
                ',' => self.end_value(draft),
                '}' => return self.end(draft, Step::Complete),
                _ if self.key.is_none() && character != '"' => {
                    return self.end(draft, Step::Stray(character.into()));
                }
                _ => {}
            }
            if matches!(character, ':' | ',') {
                return Step::More;
            }
        }
        self.nesting.push(character);
        if self.wants_arguments()
            && self.token.is_empty()
            && (character == '{' || self.has_arguments)
        {
            self.has_arguments = true;
            draft.arguments.push(character);
        } else {
            self.token.push(character);
        }
        if self.key.is_some() && self.nesting.is_outside() && matches!(character, '"' | '}' | ']') {
            self.end_value(draft);
        }
        Step::More
    }

    fn take(&mut self) -> String {
        mem::take(&mut self.token)
    }

    /// Llama 3 calls them parameters.
    fn wants_arguments(&self) -> bool {
        matches!(self.key.as_deref(), Some("arguments" | "parameters"))
    }

    fn end_value(&mut self, draft: &mut Draft) {
        if let Ok(text) = serde_json::from_str::<String>(&self.take()) {
            if self.key.as_deref() == Some("name") {
                draft.name.get_or_insert(text);
            } else if self.wants_arguments() && !text.is_empty() {
                // Some models quote the object, as OpenAI's API does.
                self.has_arguments = true;
                draft.arguments.push_str(&text);
            }
        }
        self.key = None;
    }

    fn end(&mut self, draft: &mut Draft, step: Step) -> Step {
        if !self.has_arguments {
            draft.arguments.push_str("{}");
        }
        step
    }
}

/// `f[ARGS]{...}`, as newer Mistral models write.
#[derive(Default)]
pub(super) struct NamedCall {
    head: String,
    nesting: Nesting,
}

impl NamedCall {
    pub const MARKERS: &[&str] = &["[CALL_ID]", "[ARGS]"];

    pub fn push(&mut self, character: char, draft: &mut Draft) -> Step {
        if draft.name.is_none() {
            if is_name_character(character) || matches!(character, '[' | ']') {
                self.head.push(character);
                return Step::More;
            }
            if character != '{' {
                return Step::Stray(character.into());
            }
            draft.name = self.head.split('[').next().map(str::to_owned);
        }
        draft.arguments.push(character);
        self.nesting.push(character);
        if self.nesting.is_outside() { Step::Complete } else { Step::More }
    }
}
