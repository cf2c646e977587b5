//! Calls that have an element for each parameter, as Qwen3-Coder's, GLM's, MiniMax's and DeepSeek
//! V3.2's do. The parameters become a JSON object by the types in the tool's schema.

use std::mem;

use serde_json::Value;

use super::schema::{Types, parameter_names};
use super::transcoder::{Transcoder, escaped};
use super::{Draft, SPACE_BYTES_MAX, Step, certain_len};
use crate::Tools;
use crate::markup::{Elements, GLM_KEY_END, GLM_VALUE, TagStyle};
use crate::tools::is_name_character;

/// After a key, it says that the value is a string.
const STRING_MARK: &str = "string=\"true\"";

/// Reads what follows [`Elements::function`].
pub(super) struct XmlCall {
    tags: &'static Elements,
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
    /// The held text has a tag that ends a value which lacks its own end, unless that still comes.
    is_in_doubt: bool,
    /// Where in the held text a line begins with a parameter's tag that is not yet closed.
    next_tag: Option<usize>,
}

impl XmlCall {
    pub fn new(tags: &'static Elements, is_announced: bool) -> Self {
        let (name, keys, held) = Default::default();
        Self { tags, is_announced, state: State::Name, name, keys, held }
    }

    pub fn push(&mut self, character: char, draft: &mut Draft, tools: &Tools) -> Step {
        let style = self.tags.style;
        match (&mut self.state, character) {
            (State::Name, _) if is_name_character(character) => self.name.push(character),
            (State::Name, _) if style == TagStyle::Paired => {
                self.end_name(draft);
                return self.push(character, draft, tools);
            }
            (State::Name, '>') => self.end_name(draft),
            (State::Name, '"' | '\'') if style == TagStyle::Quoted => {}
            (State::Name, _) => return Step::Stray(character.into()),
            (State::Between, '{') if self.keys.is_empty() && self.held.trim().is_empty() => {
                draft.name.get_or_insert_with(|| self.name.clone());
                // The object was opened with the function's tag.
                let transcoder = Transcoder::for_keywords('}', Vec::new(), &mut String::new());
                self.state = State::Json(transcoder);
            }
            (State::Json(transcoder), _) => return draft.transcode(transcoder, character),
            (State::Between, _) => return self.between(character, draft),
            (State::Key, _) => {
                self.held.push(character);
                if self.held.ends_with(if style == TagStyle::Paired { GLM_VALUE } else { ">" }) {
                    self.begin_value(tools, &mut draft.arguments);
                }
            }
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

    fn end_name(&mut self, draft: &mut Draft) {
        draft.name = self.is_announced.then(|| self.name.clone());
        draft.arguments.push('{');
        self.state = State::Between;
    }

    fn between(&mut self, character: char, draft: &mut Draft) -> Step {
        let &Elements { parameter, function_end, .. } = self.tags;
        self.held.push(character);
        let tag = self.held.trim_start();
        if tag == parameter || tag == function_end {
            draft.name.get_or_insert_with(|| self.name.clone());
        }
        if tag == parameter {
            self.held.clear();
            self.state = State::Key;
        } else if tag == function_end {
            draft.arguments.push('}');
            return Step::Complete;
        } else if self.held.len() - tag.len() > SPACE_BYTES_MAX
            || !(parameter.starts_with(tag) || function_end.starts_with(tag))
        {
            draft.arguments.push('}');
            return Step::Stray(mem::take(&mut self.held));
        }
        Step::More
    }

    fn schema<'a>(&self, tools: &'a Tools) -> &'a Value {
        tools.parameters(&self.name).unwrap_or(&Value::Null)
    }

    /// Splits what follows [`Elements::parameter`] into the key and the rest.
    fn key_of<'a>(&self, tag_end: &'a str) -> (&'a str, &'a str) {
        let plain = tag_end.strip_suffix('>').unwrap_or(tag_end);
        let split = match self.tags.style {
            TagStyle::Plain => None,
            TagStyle::Quoted => {
                ['"', '\''].iter().find_map(|&it| plain.strip_prefix(it)?.split_once(it))
            }
            TagStyle::Paired => tag_end.split_once(GLM_KEY_END).or(tag_end.split_once(GLM_VALUE)),
        };
        split.unwrap_or((plain, ""))
    }

    fn begin_value(&mut self, tools: &Tools, json: &mut String) {
        let tag_end = mem::take(&mut self.held);
        let (key, attributes) = self.key_of(&tag_end);
        let mut types = Types::of_parameter(self.schema(tools), key);
        if attributes.contains(STRING_MARK) {
            types = types.preferring_string();
        }
        let comma = if self.keys.is_empty() { "" } else { ", " };
        let quote = if types.are_only_string() { "\"" } else { "" };
        json.push_str(&format!("{comma}\"{}\": {quote}", escaped(key)));
        self.keys.push(key.to_owned());
        let value =
            OpenValue { types, is_new: true, has_begun: false, is_in_doubt: false, next_tag: None };
        self.state = State::Value(value);
    }

    /// A string is passed on as it comes, since it may be a whole file.
    fn value(&mut self, character: char, draft: &mut Draft, tools: &Tools) -> Step {
        let State::Value(value) = &mut self.state else { return Step::More };
        let &Elements { style, function, function_end, parameter, parameter_end, call_end } =
            self.tags;
        // If a value stands on lines of its own, one line break at each end is not part of it.
        if mem::take(&mut value.is_new) && character == '\n' && style == TagStyle::Plain {
            return Step::More;
        }
        self.held.push(character);
        if let Some(text) = self.held.strip_suffix(parameter_end) {
            let len = text.len();
            self.held.truncate(len);
            return self.end_value_at(len, draft, tools);
        }
        value.is_in_doubt |=
            [function_end, call_end, parameter].iter().any(|end| self.held.ends_with(end));
        if let Some(text) = self.held.strip_suffix(parameter) {
            let begins_line = text.ends_with('\n') || (text.is_empty() && !value.has_begun);
            value.next_tag = begins_line.then_some(text.len());
        }
        if !value.is_in_doubt && value.types.are_only_string() {
            let certain =
                certain_len(&self.held, &[parameter_end, function_end, call_end, parameter]);
            value.has_begun |= certain > 0;
            draft.arguments.push_str(&escaped(self.held.drain(..certain).as_str()));
        }
        let end = match value.next_tag.take_if(|_| character == '>') {
            Some(at) => self.is_new_key(&self.held[at + parameter.len()..], tools).then_some(at),
            None if value.is_in_doubt && self.held.ends_with(function) => self.function_end(),
            None => None,
        };
        end.map_or(Step::More, |end| self.end_value_at(end, draft, tools))
    }

    fn is_new_key(&self, tag_end: &str, tools: &Tools) -> bool {
        let (key, _) = self.key_of(tag_end);
        parameter_names(self.schema(tools)).any(|it| it == key)
            && !self.keys.iter().any(|it| it == key)
    }

    /// Where the held text closes the function, for a value that was not closed itself.
    fn function_end(&self) -> Option<usize> {
        self.held.rfind(self.tags.function_end).or_else(|| self.held.rfind(self.tags.call_end))
    }

    /// Ends the value after `len` bytes of the held text, and reads the rest again as markup.
    fn end_value_at(&mut self, len: usize, draft: &mut Draft, tools: &Tools) -> Step {
        let held = mem::take(&mut self.held);
        let (text, rest) = held.split_at(len);
        if let State::Value(OpenValue { types, .. }) = mem::replace(&mut self.state, State::Between)
        {
            let trimmed = text.strip_suffix('\n').filter(|_| self.tags.style == TagStyle::Plain);
            let text = trimmed.unwrap_or(text);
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
