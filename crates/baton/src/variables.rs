//! The environment variables that stand in for flags.

use std::ffi::OsString;

/// Looks up an environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<OsString>;

pub fn variable_of(flag: &str) -> String {
    format!("BATON_{}", flag.replace('-', "_").to_uppercase())
}

/// An empty variable counts as unset. So does one that Kubernetes injects: a Service named `baton`
/// gives every pod of its namespace `BATON_PORT=tcp://10.0.0.1:8000`.
pub fn is_setting(value: &str) -> bool {
    let is_service_link = ["tcp://", "udp://", "sctp://"].iter().any(|s| value.starts_with(s));
    !value.is_empty() && !is_service_link
}
