//! Rewrites a schema as generators write it into one that llguidance takes.

use serde_json::Value;

use super::{Schema, as_compiled, numbers};
use crate::{Outcome, pattern};

/// Keywords whose values are data.
const DATA: [&str; 4] = ["const", "enum", "default", "examples"];
/// Keywords whose values are schemas by name.
const MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

/// Takes any other keyword for a place of subschemas, as OpenAPI's `components` is.
pub(super) fn normalize(schema: &mut Schema, is_strict: bool) -> Outcome<()> {
    schema.retain(|keyword, value| match (keyword.as_str(), value) {
        ("const", _) => true,
        // Serializers write an unset field as null, and PHP's an empty map as a list. A `required`
        // that is true or false is from draft 3.
        (_, Value::Null) | ("required", Value::Bool(_)) => false,
        ("properties", Value::Array(list)) => !list.is_empty(),
        ("pattern", Value::String(text)) => {
            is_strict || !pattern::is_unsupported(&as_compiled(text))
        }
        _ => true,
    });
    numbers::normalize(schema)?;
    for (keyword, value) in schema.iter_mut().filter(|(key, _)| !DATA.contains(&key.as_str())) {
        let children = match value {
            Value::Object(map) if MAPS.contains(&keyword.as_str()) => map.values_mut().collect(),
            Value::Array(list) => list.iter_mut().collect(),
            other => vec![other],
        };
        let mut children = children.into_iter().filter_map(Value::as_object_mut);
        children.try_for_each(|child| normalize(child, is_strict))?;
    }
    Ok(())
}
