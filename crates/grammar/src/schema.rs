//! A JSON schema as a part of a Lark grammar.

use serde_json::{Value, json};

use crate::GrammarError;

/// Objects and arrays within each other, in the schema's own JSON.
pub const SCHEMA_DEPTH_MAX: usize = 64;
/// The sum over a schema's arrays of their bounds. Each counted item becomes a rule.
pub const SCHEMA_ITEMS_MAX: u64 = 10_000;
/// Whitespace characters in a row between two JSON tokens: room to indent, but not for a model that
/// likes whitespace to go on for ever.
pub const WHITESPACE_RUN_MAX: usize = 24;

/// The Lark expression for the JSON texts that fit `schema`.
pub fn json_expression(schema: &Value) -> Result<String, GrammarError> {
    if counted_items(schema, 1)? > SCHEMA_ITEMS_MAX {
        return Err(GrammarError::TooManyItems);
    }
    let mut schema = schema.as_object().ok_or(GrammarError::NotAnObject)?.clone();
    // It replaces any options of the client's, which could lift the cap or have keywords ignored.
    let whitespace = format!(r"[\x20\x0A\x0D\x09]{{1,{WHITESPACE_RUN_MAX}}}");
    schema.insert("x-guidance".into(), json!({ "whitespace_pattern": whitespace }));
    Ok(format!("%json {}", Value::Object(schema)))
}

fn counted_items(value: &Value, depth: usize) -> Result<u64, GrammarError> {
    let children: Vec<_> = match value {
        Value::Object(object) => object.values().collect(),
        Value::Array(array) => array.iter().collect(),
        _ => return Ok(0),
    };
    if depth > SCHEMA_DEPTH_MAX {
        return Err(GrammarError::TooDeep);
    }
    let bound = |keyword| value.get(keyword).and_then(Value::as_f64).unwrap_or(0.0) as u64;
    children.into_iter().try_fold(bound("minItems").max(bound("maxItems")), |sum, child| {
        Ok(sum.saturating_add(counted_items(child, depth + 1)?))
    })
}
