//! Reads JSON as Python does, whose integers have any number of digits.

use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Object, ObjectRepr, Serde};
use serde::de::IgnoredAny;
use serde_json::Value as Json;

/// A number that can only be printed, such as one that is too large to compute with.
#[derive(Debug)]
pub(super) struct Digits(pub String);

impl Object for Digits {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// `serde_json` would round a long integer, so it is given each number's index in its place.
pub(super) fn parse(json: &str) -> Option<Value> {
    serde_json::from_str::<IgnoredAny>(json).ok()?;
    let (mut indexed, mut numbers, mut rest) = (String::new(), Vec::new(), json);
    while let Some(start) = rest.find(|it| matches!(it, '"' | '-' | '0'..='9')) {
        let (before, token) = rest.split_at(start);
        let (token, after) = token.split_at(token_len(token));
        indexed += before;
        if token.starts_with('"') {
            indexed += token;
        } else {
            indexed += &numbers.len().to_string();
            numbers.push(token);
        }
        rest = after;
    }
    Some(convert(&serde_json::from_str(&(indexed + rest)).ok()?, &numbers))
}

/// The length of the string or number that `json` begins with.
fn token_len(json: &str) -> usize {
    let mut is_escaped = false;
    let end = match json.strip_prefix('"') {
        None => json.find(|it| !matches!(it, '0'..='9' | '-' | '+' | '.' | 'e' | 'E')),
        Some(inside) => {
            let is_closing = |it| {
                let is_closing = it == '"' && !is_escaped;
                is_escaped = it == '\\' && !is_escaped;
                is_closing
            };
            inside.find(is_closing).map(|at| at + 2)
        }
    };
    end.unwrap_or(json.len())
}

fn convert(json: &Json, numbers: &[&str]) -> Value {
    match (json, json.as_u64()) {
        (_, Some(index)) => number(numbers[index as usize]),
        (Json::Array(items), _) => items.iter().map(|item| convert(item, numbers)).collect(),
        (Json::Object(map), _) => {
            Value::from_pairs(map.iter().map(|(key, it)| (key.as_str(), convert(it, numbers))))
        }
        _ => Serde(json).into(),
    }
}

fn number(text: &str) -> Value {
    let value = if text.contains(['.', 'e', 'E']) {
        text.parse::<f64>().ok().filter(|it| it.is_finite()).map(Value::from)
    } else {
        text.parse::<i64>().map(Value::from).or(text.parse::<i128>().map(Value::from)).ok()
    };
    value.unwrap_or_else(|| Value::from_object(Digits(text.into())))
}
