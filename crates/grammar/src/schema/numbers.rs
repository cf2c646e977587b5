//! The numbers in a schema. llguidance reads each as a double, and spells a bound's whole part as an
//! `i64`. A bound that does not survive that is moved inwards, so that every answer still fits.

use serde_json::{Number, Value};

use super::Schema;
use crate::{GrammarError, Outcome};

/// The largest double that is also an `i64`.
const MAGNITUDE_MAX: f64 = (i64::MAX as f64).next_down();
/// Each decimal place nests a bound's expression more deeply.
const MAGNITUDE_MIN: f64 = 1e-30;
/// From here on, not every integer is a double.
const EXACT_MAX: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
/// From here on, llguidance needs the other bound too.
const ONE_SIDED_MAX: f64 = 1e18;
/// No answer is this long. Generators write such a count for "no limit".
const COUNT_MAX: f64 = i32::MAX as f64;

/// The inclusive and the exclusive keyword of each side, and the sign of a step inwards.
const SIDES: [([&str; 2], f64); 2] =
    [(["minimum", "exclusiveMinimum"], 1.0), (["maximum", "exclusiveMaximum"], -1.0)];

pub(super) fn normalize(schema: &mut Schema) -> Outcome<()> {
    normalize_counts(schema);
    normalize_bounds(schema);
    let mut constants = ["const", "enum"].into_iter().filter_map(|keyword| schema.get(keyword));
    constants.try_for_each(check_constant)
}

fn normalize_counts(schema: &mut Schema) {
    schema.retain(|keyword, value| {
        let (is_count, is_max) = match keyword.split_at_checked(3) {
            Some((side @ ("min" | "max"), "Length" | "Items" | "Properties")) => {
                (true, side == "max")
            }
            _ => (false, false),
        };
        let Some(count) = value.as_f64().filter(|_| is_count) else { return true };
        if (0.0..COUNT_MAX).contains(&count) && count.fract() == 0.0 {
            *value = (count as u64).into();
        }
        !(is_max && count >= COUNT_MAX)
    });
}

fn normalize_bounds(schema: &mut Schema) {
    let is_integer = schema.get("type").is_some_and(|kind| kind == "integer");
    for (side, (keywords, inwards)) in SIDES.into_iter().enumerate() {
        for (keyword, is_exclusive) in keywords.into_iter().zip([false, true]) {
            let Some(Value::Number(written)) = schema.get(keyword) else { continue };
            // As a double it is one more, but the conversion back saturates.
            if is_integer && keyword == "maximum" && written.as_i64() == Some(i64::MAX) {
                continue;
            }
            let bound = moved_inwards(written, inwards, is_exclusive);
            schema.insert(keyword.into(), bound.into());
            let (opposites, _) = SIDES[1 - side];
            if bound * inwards >= ONE_SIDED_MAX
                && !opposites.iter().any(|it| schema.contains_key(*it))
            {
                schema.insert(opposites[0].into(), (MAGNITUDE_MAX * inwards).into());
            }
        }
    }
}

fn moved_inwards(written: &Number, inwards: f64, is_exclusive: bool) -> f64 {
    // Mirrored, so that it is a lower bound.
    let lower = written.as_f64().unwrap_or_default() * inwards;
    let is_rounded_down = written.as_i128().is_some_and(|it| it * inwards as i128 > lower as i128);
    let lower = match lower.abs() {
        EXACT_MAX.. if is_rounded_down || is_exclusive => lower.next_up(),
        ..MAGNITUDE_MIN if lower > 0.0 => MAGNITUDE_MIN,
        ..MAGNITUDE_MIN => return 0.0,
        _ => lower,
    };
    lower.max(-MAGNITUDE_MAX) * inwards
}

/// The model would be forced to write the nearest double instead.
fn check_constant(value: &Value) -> Outcome<()> {
    match value {
        Value::Number(number) => match number.as_i64() {
            Some(exact) if exact as f64 as i64 != exact => {
                Err(GrammarError::InexactConstant(exact))
            }
            _ => Ok(()),
        },
        Value::Array(list) => list.iter().try_for_each(check_constant),
        Value::Object(map) => map.values().try_for_each(check_constant),
        _ => Ok(()),
    }
}
