//! A JSON schema as a part of a Lark grammar.

mod arguments;
mod normalize;
mod numbers;

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use self::normalize::normalize;
use crate::constraint::check_size;
use crate::pattern::{self, PATTERN_COST_MAX};
use crate::{GrammarError, Outcome};

/// Objects and arrays within each other, in the schema's own JSON.
pub const SCHEMA_DEPTH_MAX: usize = 64;
/// Whitespace characters in a row between two JSON tokens: room to indent, but not for a model that
/// likes whitespace to go on for ever.
pub const WHITESPACE_RUN_MAX: usize = 24;

type Schema = Map<String, Value>;

/// The schemas of one grammar, which count together against the limits. Keywords that cannot be
/// enforced are refused in a strict one, and otherwise ignored.
#[derive(Default)]
pub struct Schemas {
    bytes: usize,
    patterns: HashSet<String>,
    pattern_cost: u64,
    is_compact: bool,
}

impl Schemas {
    /// For JSON that has no whitespace between its tokens.
    pub fn compact() -> Self {
        Self { is_compact: true, ..Self::default() }
    }

    /// The Lark expression for the JSON texts that fit `schema`.
    pub fn expression(&mut self, schema: &Value, is_strict: bool) -> Outcome<String> {
        Ok(render(self.read(schema, is_strict)?, is_strict, self.is_compact))
    }

    /// The Lark expression for the arguments of a tool. `parameters` is null if it has none.
    pub fn arguments(&mut self, parameters: &Value, is_strict: bool) -> Outcome<String> {
        let schema =
            if parameters.is_null() { Schema::new() } else { self.read(parameters, is_strict)? };
        Ok(render(arguments::closed(schema), is_strict, self.is_compact))
    }

    fn read(&mut self, schema: &Value, is_strict: bool) -> Outcome<Schema> {
        self.bytes += schema.to_string().len();
        check_size(self.bytes)?;
        self.check_limits(schema, 1)?;
        let mut schema = schema.as_object().ok_or(GrammarError::NotAnObject)?.clone();
        normalize(&mut schema, is_strict)?;
        Ok(schema)
    }

    /// Looks at all of the JSON and not only at subschemas, since a `$ref` may point anywhere.
    fn check_limits(&mut self, value: &Value, depth: usize) -> Outcome<()> {
        let children: Vec<_> = match value {
            Value::Object(object) => object.values().collect(),
            Value::Array(array) => array.iter().collect(),
            _ => return Ok(()),
        };
        if depth > SCHEMA_DEPTH_MAX {
            return Err(GrammarError::TooDeep);
        }
        let of_names = value["patternProperties"].as_object().into_iter().flat_map(Map::keys);
        for pattern in of_names.map(String::as_str).chain(value["pattern"].as_str()) {
            if self.patterns.insert(pattern.to_owned()) {
                let cost = pattern::cost(&as_compiled(pattern));
                self.pattern_cost = self.pattern_cost.saturating_add(cost);
            }
        }
        if self.pattern_cost > PATTERN_COST_MAX {
            return Err(GrammarError::TooCostlyToMatch);
        }
        children.into_iter().try_for_each(|child| self.check_limits(child, depth + 1))
    }
}

/// A schema's pattern as llguidance rewrites it before parsing.
fn as_compiled(pattern: &str) -> String {
    llguidance::regex_to_lark(pattern, "dw")
}

fn render(mut schema: Schema, is_strict: bool, is_compact: bool) -> String {
    // It replaces any options of the client's, which could lift the cap or have keywords ignored.
    let whitespace = format!(r"[\x20\x0A\x0D\x09]{{1,{WHITESPACE_RUN_MAX}}}");
    let options = match is_compact {
        true => json!({ "whitespace_flexible": false, "lenient": !is_strict }),
        false => json!({ "whitespace_pattern": whitespace, "lenient": !is_strict }),
    };
    schema.insert("x-guidance".into(), options);
    format!("%json {}", Value::Object(schema))
}
