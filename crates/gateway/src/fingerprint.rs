//! The fingerprint that an answer reports, and that its client sends back to resume or replay it.
//!
//! It is the model's. With an adapter, `+` and that adapter's digest follow. If the chat template printed the
//! date, `@` and a Unix time follow, so that any gateway can make the same prompt on any later day.
//!
//! The model's does not cover a vision tower. So if the prompt has images, `~` and the tower's version come
//! before any `@`.

use std::time::{Duration, SystemTime};

use baton_core::AdapterDigest;

pub fn with_adapter(base: &str, adapter: AdapterDigest) -> String {
    format!("{base}+{adapter}")
}

/// The base's part of what [`of_model`] gives, and the adapter's.
pub fn split_adapter(model: &str) -> (&str, Option<&str>) {
    model.split_once('+').map_or((model, None), |(base, adapter)| (base, Some(adapter)))
}

pub fn of_answer(model: &str, tower: Option<&str>, prompt_time: Option<SystemTime>) -> String {
    let model = tower.map_or_else(|| model.to_owned(), |tower| format!("{model}~{tower}"));
    match prompt_time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()) {
        Some(since) => format!("{model}@{}", since.as_secs()),
        None => model,
    }
}

/// The part that names a version of the model.
pub fn of_model(fingerprint: &str) -> &str {
    versions(fingerprint).0
}

/// The part that names a version of the vision tower.
pub fn of_tower(fingerprint: &str) -> Option<&str> {
    versions(fingerprint).1
}

fn versions(fingerprint: &str) -> (&str, Option<&str>) {
    let both = split(fingerprint).map_or(fingerprint, |(both, _)| both);
    both.split_once('~').map_or((both, None), |(model, tower)| (model, Some(tower)))
}

pub fn prompt_time(fingerprint: &str) -> Option<SystemTime> {
    split(fingerprint).map(|(_, time)| time)
}

fn split(fingerprint: &str) -> Option<(&str, SystemTime)> {
    let (model, seconds) = fingerprint.split_once('@')?;
    Some((model, SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.parse().ok()?))?))
}
