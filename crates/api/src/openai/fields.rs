//! Reads a JSON body field by field, so that every error names the field at fault.

use std::collections::BTreeMap;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use baton_proto::inbound::aside;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::error::ApiError;
use crate::json::Values;
use crate::refusals::Reason;

/// Their numbers are token ids, which take little more room parsed than written.
const ID_FIELDS: [&str; 3] = ["prompt", "tokens", "token_ids"];

pub struct Body(Bytes);

/// The fields of a request's body. A `null` counts as absent, and unknown fields are ignored.
pub struct Fields(BTreeMap<String, Box<RawValue>>);

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let body = Bytes::from_request(request, state).await;
        body.map(Self).map_err(|rejection| ApiError::new(rejection.status(), rejection.body_text()))
    }
}

impl Body {
    /// For a route whose body may be left out.
    pub fn or_empty_object(self) -> Self {
        if [&b""[..], b"null"].contains(&self.0.trim_ascii()) { Self("{}".into()) } else { self }
    }

    /// What `read` makes of the fields. The body does not outlive this, nor hold up other streams.
    pub fn read<T>(self, read: impl FnOnce(&Fields) -> Result<T, ApiError>) -> Result<T, ApiError> {
        aside(self.0.len(), move || {
            let fields = Fields::parse(&self.0)?;
            drop(self);
            read(&fields)
        })
    }
}

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut values = Values::default();
        values.add_all_but_scalars(body)?;
        let mut json = serde_json::Deserializer::from_slice(body);
        let fields: BTreeMap<String, Box<RawValue>> = serde_path_to_error::deserialize(&mut json)
            .map_err(|error| {
            match error.path().iter().next() {
                Some(serde_path_to_error::Segment::Map { key }) => {
                    let message = malformed_field(key, body, error.inner());
                    ApiError::invalid(key, message).because(Reason::MALFORMED)
                }
                _ => malformed_body(error.inner()),
            }
        })?;
        json.end().map_err(|error| malformed_body(&error))?;
        let mut others = fields.iter().filter(|(name, _)| !ID_FIELDS.contains(&name.as_str()));
        others.try_for_each(|(_, raw)| values.add_scalars(raw.get()))?;
        Ok(Self(fields))
    }

    /// The field as it was written, or nothing.
    pub fn json(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |raw| raw.get())
    }

    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let Some(raw) = self.0.get(name) else { return Ok(None) };
        serde_path_to_error::deserialize(&**raw).map_err(|error| {
            let param = match error.path().to_string() {
                path if path == "." => name.to_owned(),
                path if path.starts_with('[') => format!("{name}{path}"),
                path => format!("{name}.{path}"),
            };
            // The position counts from the start of the field, and would mislead.
            let reason = error.inner().to_string();
            let reason = reason.rsplit_once(" at line ").map_or(&*reason, |(reason, _)| reason);
            ApiError::invalid(&param, format!("{param}: {reason}"))
        })
    }

    pub fn or_default<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, ApiError> {
        Ok(self.optional(name)?.unwrap_or_default())
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T, ApiError> {
        self.optional(name)?.ok_or_else(|| ApiError::invalid(name, format!("{name} is required")))
    }

    /// The fields of the object `name`, which is required. Those in `outer` are taken from this one.
    pub fn nested(&self, name: &str, outer: &[&str]) -> Result<Self, ApiError> {
        let mut fields: BTreeMap<String, Box<RawValue>> = self.required(name)?;
        let shared = outer.iter().filter_map(|&name| self.0.get_key_value(name));
        fields.extend(shared.map(|(name, raw)| (name.clone(), raw.clone())));
        Ok(Self(fields))
    }

    /// Refuses each of `options` that is set to anything but one of its harmless values.
    pub fn refuse(&self, options: &[(&str, &[&str])]) -> Result<(), ApiError> {
        for &(name, harmless) in options {
            let Some(value) = self.optional::<Value>(name)? else { continue };
            if !harmless.contains(&value.to_string().as_str()) {
                let message = match harmless.first() {
                    Some(harmless) => format!("{name} is supported only as {harmless}; remove it"),
                    None => format!("{name} is not supported; remove it"),
                };
                return Err(ApiError::unsupported(name, message));
            }
        }
        Ok(())
    }
}

fn malformed_body(error: &serde_json::Error) -> ApiError {
    let message = format!("the body must be a JSON object: {error}");
    ApiError::new(StatusCode::BAD_REQUEST, message).because(Reason::MALFORMED)
}

/// Python writes `NaN` and `Infinity` into JSON, where a parser only sees a stray letter.
fn malformed_field(name: &str, body: &[u8], error: &serde_json::Error) -> String {
    let line = body.split(|&byte| byte == b'\n').nth(error.line().saturating_sub(1));
    let rest = line.and_then(|line| line.get(error.column().saturating_sub(1)..)).unwrap_or(&[]);
    match ["NaN", "Infinity"].into_iter().find(|word| rest.starts_with(word.as_bytes())) {
        Some(word) => format!("{name} must be a finite number, not {word}"),
        None => format!("{name} is not valid JSON: {error}"),
    }
}
