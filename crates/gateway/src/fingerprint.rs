//! The fingerprint that an answer reports, and that its client sends back to resume or replay it.
//!
//! It is the model's. If the chat template printed the date, `@` and a Unix time follow, so that any
//! gateway can make the same prompt on any later day.

use std::time::{Duration, SystemTime};

pub fn of_answer(model: &str, prompt_time: Option<SystemTime>) -> String {
    match prompt_time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()) {
        Some(since) => format!("{model}@{}", since.as_secs()),
        None => model.to_owned(),
    }
}

/// The part that names a version of the model.
pub fn of_model(fingerprint: &str) -> &str {
    split(fingerprint).map_or(fingerprint, |(model, _)| model)
}

pub fn prompt_time(fingerprint: &str) -> Option<SystemTime> {
    split(fingerprint).map(|(_, time)| time)
}

fn split(fingerprint: &str) -> Option<(&str, SystemTime)> {
    let (model, seconds) = fingerprint.split_once('@')?;
    Some((model, SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.parse().ok()?))?))
}
