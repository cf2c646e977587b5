//! Calls that are one JSON object, whose arguments are passed on as they come.

use std::mem;

use serde_json::Value;

use super::transcoder::Transcoder;
use super::{Draft, Step};

/// `{"name": "f", "arguments": {...}}`, in any order and with any other keys.
pub(super) struct JsonCall {
    transcoder: Transcoder,
    /// Where the transcoder's JSON has got to. A parser could not tell before the value is whole.
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// The key or value that is being read, unless that is the object of arguments.
    token: String,
    /// While its value is read.
    key: Option<String>,
    arguments: Progress,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Awaited,
    Passing,
    Passed,
}

impl JsonCall {
    pub fn new() -> Self {
        Self {
            transcoder: Transcoder::for_envelope(),
            depth: 0,
            in_string: false,
            is_escaped: false,
            token: String::new(),
            key: None,
            arguments: Progress::Awaited,
        }
    }

    pub fn push(&mut self, character: char, draft: &mut Draft) -> Step {
        let mut json = String::new();
        let step = self.transcoder.push(character, &mut json);
        json.chars().for_each(|character| self.read(character, draft));
        draft.is_doubtful |= self.transcoder.has_guessed;
        if !matches!(step, Step::More) && self.arguments == Progress::Awaited {
            draft.arguments.push_str("{}");
        }
        step
    }

    pub fn flush(&mut self, draft: &mut Draft) {
        if self.arguments == Progress::Passing {
            self.transcoder.flush(&mut draft.arguments);
        }
    }

    fn is_between_members(&self) -> bool {
        self.depth <= 1 && !self.in_string
    }

    fn read(&mut self, character: char, draft: &mut Draft) {
        if self.is_between_members() {
            match character {
                '{' if self.depth == 0 => return self.depth = 1,
                '{' if self.awaits_arguments() => self.arguments = Progress::Passing,
                ':' => return self.key = serde_json::from_str(&mem::take(&mut self.token)).ok(),
                ',' | '}' => return self.end_value(draft),
                _ => {}
            }
        }
        match (self.in_string, character) {
            _ if mem::take(&mut self.is_escaped) => {}
            (true, '\\') => self.is_escaped = true,
            (_, '"') => self.in_string = !self.in_string,
            (false, '{' | '[') => self.depth += 1,
            (false, '}' | ']') => self.depth -= 1,
            _ => {}
        }
        match self.arguments {
            Progress::Passing => draft.arguments.push(character),
            _ => self.token.push(character),
        }
        if self.key.is_some() && self.is_between_members() && matches!(character, '"' | '}' | ']') {
            self.end_value(draft);
        }
    }

    /// Llama 3 calls them parameters.
    fn awaits_arguments(&self) -> bool {
        self.arguments == Progress::Awaited
            && matches!(self.key.as_deref(), Some("arguments" | "parameters"))
    }

    fn end_value(&mut self, draft: &mut Draft) {
        match serde_json::from_str(&mem::take(&mut self.token)) {
            _ if self.arguments == Progress::Passing => self.arguments = Progress::Passed,
            Ok(Value::String(name)) if self.key.as_deref() == Some("name") => {
                draft.name.get_or_insert(name);
            }
            _ if !self.awaits_arguments() => {}
            // Some models quote the object, as OpenAI's API does.
            Ok(Value::String(text)) if !text.trim().is_empty() => {
                let json =
                    Transcoder::default().whole(text.trim()).filter(|it| it.starts_with('{'));
                draft.is_doubtful |= json.is_none();
                draft.arguments.push_str(&json.unwrap_or(text));
                self.arguments = Progress::Passed;
            }
            Ok(Value::Null | Value::String(_)) => {}
            Ok(Value::Array(items)) if items.is_empty() => {}
            _ => draft.is_doubtful = true,
        }
        self.key = None;
    }
}
