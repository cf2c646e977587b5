//! Prints values as Python does. MiniJinja differs only in floats.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::json::Digits;

/// Beyond what a request's JSON can have. A template can put a value inside itself.
pub(super) const DEPTH_MAX: usize = 256;

/// Python's `str`.
pub(super) fn string(value: &Value) -> String {
    printable(value).to_string()
}

/// `value`, with each float replaced by what Python prints for it.
pub(super) fn printable(value: &Value) -> Value {
    replace_floats(value, DEPTH_MAX).unwrap_or_else(|| value.clone())
}

fn replace_floats(value: &Value, depth_left: usize) -> Option<Value> {
    let inner = |item: Value| replace_floats(&item, depth_left.checked_sub(1)?);
    match value.kind() {
        ValueKind::Number if !value.is_integer() => {
            Some(Value::from_object(Digits(float(value.clone().try_into().ok()?))))
        }
        ValueKind::Seq if !value.is_tuple() => value.try_iter().ok()?.map(inner).collect(),
        ValueKind::Map => {
            let pairs = value.as_object()?.try_iter_pairs()?;
            let pairs: Option<Vec<_>> = pairs.map(|(key, it)| Some((key, inner(it)?))).collect();
            pairs.map(Value::from_pairs)
        }
        _ => Some(value.clone()),
    }
}

/// Rust and Python turn to an exponent at the same sizes, but Python signs it and pads it to two
/// digits.
fn float(float: f64) -> String {
    let text = format!("{float:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
