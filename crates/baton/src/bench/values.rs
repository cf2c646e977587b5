//! Reads the values of the flags of `baton bench`.

use std::path::Path;
use std::time::Duration;

use baton_bench::{Length, Named, Prompts};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::{Map, Value};

use crate::quantities::{duration, tokens};

const TIME_MAX: Duration = Duration::from_secs(24 * 3600);
const RATE_MAX: f64 = 100_000.0;

pub fn named() -> impl TypedValueParser<Value = Named> {
    let find = |name: String| Named::all().into_iter().find(|named| named.name == name);
    PossibleValuesParser::new(Named::all().iter().map(|named| named.name))
        .map(move |name| find(name).expect("it is a possible value"))
}

pub fn prompts(path: &str) -> Result<Prompts, String> {
    Prompts::read(Path::new(path)).map_err(|error| format!("{error:#}"))
}

pub fn object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object: {error}"))
}

pub fn length(text: &str) -> Result<Length, String> {
    if let Some(median) = text.strip_prefix("lognormal:") {
        let length = Length::log_normal(tokens(median)?);
        return length.ok_or_else(|| format!("expected a median of at most {}", Length::MAX / 8));
    }
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let length = Length::between(tokens(least)?, tokens(most)?);
    length.ok_or_else(|| format!("expected at most {}, and the lower end first", Length::MAX))
}

pub fn time(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|&time| time <= TIME_MAX).ok_or("expected at most 24h")
}

pub fn positive_time(text: &str) -> Result<Duration, &'static str> {
    Some(time(text)?).filter(|time| !time.is_zero()).ok_or("expected a time above 0")
}

pub fn rate(text: &str) -> Result<f64, String> {
    let rate = text.parse().ok().filter(|&rate| rate > 0.0 && rate <= RATE_MAX);
    rate.ok_or_else(|| format!("expected a number above 0 and at most {RATE_MAX}"))
}

pub fn temperature(text: &str) -> Result<f32, &'static str> {
    let temperature = text.parse().ok().filter(|value| (0.0..f32::INFINITY).contains(value));
    temperature.ok_or("expected a number from 0 up")
}
