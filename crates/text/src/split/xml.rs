//! Qwen3-Coder's calls, whose parameters become a JSON object by the types in the tool's schema.

use std::mem;

use serde_json::Value;

use super::schema::{Types, parameter_names};
use super::transcoder::{Transcoder, escaped};
use super::{Draft, SPACE_BYTES_MAX, Step, certain_len};
use crate::Tools;
use crate::markup::{FUNCTION, FUNCTION_END};
use crate::tools::is_name_character;

const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";
const CALL_END: &str = "</tool_call>";
/// Each ends a value that lacks its [`PARAMETER_END`], unless that still comes.
const DOUBTFUL_ENDS: [&str; 3] = [FUNCTION_END, CALL_END, PARAMETER];

/// Reads what follows [`FUNCTION`].
pub(super) struct XmlCall {
    /// Without `<tool_call>` before it, a function's tag may be a mention, and only the next tag
    /// makes it a call.
    is_announced: bool,
    state: State,
    name: String,
    keys: Vec<String>,
    held: String,
}

enum State {
    Name,
    Between,
    Key,
    Value(OpenValue),
    /// All the arguments as one object, which a grammar makes the model write.
    Json(Transcoder),
}

struct OpenValue {
    types: Types,
    /// Nothing has followed the tag yet.
    is_new: bool,
    /// Some of it has been passed on.
    has_begun: bool,
    /// One of [`DOUBTFUL_ENDS`] is in the held text.
    is_in_doubt: bool,
    /// Where in the held text a line begins with a [`PARAMETER`] tag that is not yet closed.
    next_tag: Option<usize>,
}

impl XmlCall {
    pub fn new(is_announced: bool) -> Self {
        let (name, keys, held) = Default::default();
        Self { is_announced, state: State::Name, name, keys, held }
    }

    pub fn push(&mut self, character: char, draft: &mut Draft, tools: &Tools) -> Step {
        match (&mut self.state, character) {
            (State::Name, '>') => {
                draft.name = self.is_announced.then(|| self.name.clone());
                draft.arguments.push('{');
                self.state = State::Between;
            }
            (State::Name, _) if is_name_character(character) => self.name.push(character),
            (State::Name, _) => return Step::Stray(character.into()),
            (State::Between, '{') if self.keys.is_empty() && self.held.trim().is_empty() => {
                draft.name.get_or_insert_with(|| self.name.clone());
                // The object was opened with the function's tag.
                let transcoder = Transcoder::for_keywords('}', Vec::new(), &mut String::new());
                self.state = State::Json(transcoder);
            }
            (State::Json(transcoder), _) => return draft.transcode(transcoder, character),
            (State::Between, _) => return self.between(character, draft),
            (State::Key, '>') => self.begin_value(tools, &mut draft.arguments),
            (State::Key, _) => self.held.push(character),
            (State::Value(_), _) => return self.value(character, draft, tools),
        }
        Step::More
    }

    /// At the end of the answer.
    pub fn finish(&mut self, draft: &mut Draft, tools: &Tools) -> Step {
        if let State::Json(transcoder) = &mut self.state {
            transcoder.flush(&mut draft.arguments);
        }
        let State::Value(value) = &self.state else { return Step::More };
        if let Some(end) = self.function_end() {
            return self.end_value_at(end, draft, tools);
        }
        if value.types.are_only_string() {
            draft.arguments.push_str(&escaped(&self.held));
        }
        Step::More
    }

    fn between(&mut self, character: char, draft: &mut Draft) -> Step {
        self.held.push(character);
        let tag = self.held.trim_start();
        if tag == PARAMETER || tag == FUNCTION_END {
            draft.name.get_or_insert_with(|| self.name.clone());
        }
        if tag == PARAMETER {
            self.held.clear();
            self.state = State::Key;
        } else if tag == FUNCTION_END {
            draft.arguments.push('}');
            return Step::Complete;
        } else if self.held.len() - tag.len() > SPACE_BYTES_MAX
            || !(PARAMETER.starts_with(tag) || FUNCTION_END.starts_with(tag))
        {
            draft.arguments.push('}');
            return Step::Stray(mem::take(&mut self.held));
        }
        Step::More
    }

    fn schema<'a>(&self, tools: &'a Tools) -> &'a Value {
        tools.parameters(&self.name).unwrap_or(&Value::Null)
    }

    fn begin_value(&mut self, tools: &Tools, json: &mut String) {
        let key = mem::take(&mut self.held);
        let types = Types::of_parameter(self.schema(tools), &key);
        let comma = if self.keys.is_empty() { "" } else { ", " };
        let quote = if types.are_only_string() { "\"" } else { "" };
        json.push_str(&format!("{comma}\"{}\": {quote}", escaped(&key)));
        self.keys.push(key);
        let value =
            OpenValue { types, is_new: true, has_begun: false, is_in_doubt: false, next_tag: None };
        self.state = State::Value(value);
    }

    /// A string is passed on as it comes, since it may be a whole file.
    fn value(&mut self, character: char, draft: &mut Draft, tools: &Tools) -> Step {
        let State::Value(value) = &mut self.state else { return Step::More };
        // A value stands on lines of its own, so one line break at each end is not part of it.
        if mem::take(&mut value.is_new) && character == '\n' {
            return Step::More;
        }
        self.held.push(character);
        if let Some(text) = self.held.strip_suffix(PARAMETER_END) {
            let len = text.len();
            self.held.truncate(len);
            return self.end_value_at(len, draft, tools);
        }
        value.is_in_doubt |= DOUBTFUL_ENDS.iter().any(|end| self.held.ends_with(end));
        if let Some(text) = self.held.strip_suffix(PARAMETER) {
            let begins_line = text.ends_with('\n') || (text.is_empty() && !value.has_begun);
            value.next_tag = begins_line.then_some(text.len());
        }
        if !value.is_in_doubt && value.types.are_only_string() {
            let certain =
                certain_len(&self.held, &[PARAMETER_END, FUNCTION_END, CALL_END, PARAMETER]);
            value.has_begun |= certain > 0;
            draft.arguments.push_str(&escaped(self.held.drain(..certain).as_str()));
        }
        let end = match value.next_tag.take_if(|_| character == '>') {
            Some(at) => self.is_new_key(&self.held[at + PARAMETER.len()..], tools).then_some(at),
            None if value.is_in_doubt && self.held.ends_with(FUNCTION) => self.function_end(),
            None => None,
        };
        end.map_or(Step::More, |end| self.end_value_at(end, draft, tools))
    }

    fn is_new_key(&self, tag_end: &str, tools: &Tools) -> bool {
        let key = tag_end.trim_end_matches('>');
        parameter_names(self.schema(tools)).any(|it| it == key)
            && !self.keys.iter().any(|it| it == key)
    }

    /// Where the held text closes the function, for a value that was not closed itself.
    fn function_end(&self) -> Option<usize> {
        self.held.rfind(FUNCTION_END).or_else(|| self.held.rfind(CALL_END))
    }

    /// Ends the value after `len` bytes of the held text, and reads the rest again as markup.
    fn end_value_at(&mut self, len: usize, draft: &mut Draft, tools: &Tools) -> Step {
        let held = mem::take(&mut self.held);
        let (text, rest) = held.split_at(len);
        if let State::Value(OpenValue { types, .. }) = mem::replace(&mut self.state, State::Between)
        {
            let text = text.strip_suffix('\n').unwrap_or(text);
            let json =
                if types.are_only_string() { escaped(text) + "\"" } else { types.json(text) };
            draft.arguments.push_str(&json);
        }
        let mut rest = rest.chars();
        while let Some(character) = rest.next() {
            match self.push(character, draft, tools) {
                Step::More => {}
                Step::Complete => return Step::Stray(rest.collect()),
                Step::Stray(text) => return Step::Stray(text + rest.as_str()),
            }
        }
        Step::More
    }
}
