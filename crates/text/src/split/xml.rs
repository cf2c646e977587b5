//! Qwen3-Coder's calls, whose parameters become a JSON object by the types in the tool's schema.

use std::mem;

use serde_json::Value;

use super::{Draft, SPACE_BYTES_MAX, Step};
use crate::Tools;
use crate::tools::is_name_character;

pub(super) const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
/// A value stands on lines of its own, so one line break at each end is not part of it.
const PARAMETER_ENDS: [&str; 2] = ["\n</parameter>", "</parameter>"];

/// Reads from the last character of [`FUNCTION`] on.
#[derive(Default)]
pub(super) struct XmlCall {
    state: State,
    held: String,
    has_parameters: bool,
}

#[derive(Default)]
enum State {
    #[default]
    Start,
    Name,
    Between,
    Key,
    /// With the JSON types that the schema allows.
    Value {
        types: Vec<String>,
        is_new: bool,
    },
}

impl XmlCall {
    pub fn push(&mut self, character: char, draft: &mut Draft, tools: &Tools) -> Step {
        match (&self.state, character) {
            (State::Start, _) => self.state = State::Name,
            (State::Name, '>') => {
                draft.name = Some(mem::take(&mut self.held));
                draft.arguments.push('{');
                self.state = State::Between;
            }
            (State::Name, _) if !is_name_character(character) => {
                return Step::Stray(character.into());
            }
            (State::Key, '>') => {
                let schema = draft.name.as_ref().and_then(|name| tools.parameters(name));
                self.begin_value(schema.unwrap_or(&Value::Null), &mut draft.arguments);
            }
            (State::Name | State::Key, _) => self.held.push(character),
            (State::Between, _) => return self.between(character, &mut draft.arguments),
            (State::Value { .. }, _) => self.value(character, &mut draft.arguments),
        }
        Step::More
    }

    fn between(&mut self, character: char, json: &mut String) -> Step {
        self.held.push(character);
        let tag = self.held.trim_start();
        if tag == PARAMETER {
            self.held.clear();
            self.state = State::Key;
        } else if tag == FUNCTION_END {
            json.push('}');
            return Step::Complete;
        } else if self.held.len() - tag.len() > SPACE_BYTES_MAX
            || !(PARAMETER.starts_with(tag) || FUNCTION_END.starts_with(tag))
        {
            json.push('}');
            return Step::Stray(mem::take(&mut self.held));
        }
        Step::More
    }

    fn begin_value(&mut self, schema: &Value, json: &mut String) {
        let key = mem::take(&mut self.held);
        let types = types_of(&schema["properties"][&key]);
        let comma = if mem::replace(&mut self.has_parameters, true) { ", " } else { "" };
        let quote = if types == ["string"] { "\"" } else { "" };
        json.push_str(&format!("{comma}{}: {quote}", Value::from(key)));
        self.state = State::Value { types, is_new: true };
    }

    /// A string is passed on as it comes, since it may be a whole file.
    fn value(&mut self, character: char, json: &mut String) {
        let State::Value { types, is_new } = &mut self.state else { return };
        if mem::take(is_new) && character == '\n' {
            return;
        }
        self.held.push(character);
        let is_string = *types == ["string"];
        if let Some(text) = PARAMETER_ENDS.iter().find_map(|end| self.held.strip_suffix(end)) {
            json.push_str(&if is_string { escaped(text) + "\"" } else { typed(text, types) });
            self.held.clear();
            self.state = State::Between;
        } else if is_string {
            let certain = super::certain_len(&self.held, &PARAMETER_ENDS);
            json.push_str(&escaped(self.held.drain(..certain).as_str()));
        }
    }
}

/// Empty if the schema does not say.
fn types_of(schema: &Value) -> Vec<String> {
    let options = ["anyOf", "oneOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
    let own =
        schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let own = own.iter().filter_map(Value::as_str).map(str::to_owned);
    own.chain(options.flat_map(types_of)).collect()
}

/// The inside of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// `text` as JSON of one of `types`, or else as a string.
fn typed(text: &str, types: &[String]) -> String {
    // The template prints earlier calls with Python's words, and the model follows it.
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let kinds: &[_] = match serde_json::from_str(json) {
        Ok(Value::Null) => &["null"],
        Ok(Value::Bool(_)) => &["boolean"],
        Ok(Value::Number(_)) => &["number", "integer"],
        Ok(Value::Array(_)) => &["array"],
        Ok(Value::Object(_)) => &["object"],
        Ok(Value::String(_)) | Err(_) => &[],
    };
    let allows = |kind: &str| types.iter().any(|allowed| allowed == kind);
    if kinds.iter().any(|kind| allows(kind) || !allows("string")) {
        json.to_owned()
    } else {
        Value::from(text).to_string()
    }
}
