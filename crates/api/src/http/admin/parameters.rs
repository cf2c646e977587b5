//! The parameters of an admin's call, which most routes take in the URL.

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use baton_proto::v1;

use crate::openai::error::ApiError;
use crate::openai::fields::Fields;

/// Linux opens no longer path.
const TEXT_BYTES_MAX: usize = 4096;

/// A name or a path that a body must have.
pub(super) fn text(fields: &Fields, name: &str) -> Result<String, ApiError> {
    let text: String = fields.required(name)?;
    match text.len() {
        1..=TEXT_BYTES_MAX => Ok(text),
        _ => Err(ApiError::invalid(name, format!("{name} must have 1 to {TEXT_BYTES_MAX} bytes"))),
    }
}

/// A name may come several times.
pub(super) struct Parameters(Vec<(String, String)>);

impl<S: Send + Sync> FromRequestParts<S> for Parameters {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let query = Query::try_from_uri(&parts.uri);
        query.map(|Query(all)| Self(all)).map_err(|it| ApiError::new(it.status(), it.body_text()))
    }
}

/// Refuses a body with parameters, which would be ignored: `{"mode": "keep"}` would abort answers.
pub(super) struct NoBody;

impl<S: Send + Sync> FromRequest<S> for NoBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let body = Bytes::from_request(request, state).await;
        let body = body.map_err(|it| ApiError::new(it.status(), it.body_text()))?;
        if [&b""[..], b"{}", b"null"].contains(&body.trim_ascii()) {
            return Ok(Self);
        }
        let message =
            "this route takes no body; put its parameters in the URL, as in /sleep?level=2";
        Err(ApiError::new(StatusCode::BAD_REQUEST, message))
    }
}

impl Parameters {
    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).last()
    }

    pub fn mode(&self) -> Result<v1::PauseMode, ApiError> {
        match self.get("mode") {
            None | Some("abort") => Ok(v1::PauseMode::Abort),
            Some("wait") => Ok(v1::PauseMode::Wait),
            Some("keep") => Ok(v1::PauseMode::Keep),
            Some(_) => Err(ApiError::invalid("mode", "mode must be abort, wait or keep")),
        }
    }

    /// Python's clients write `True`.
    pub fn flag(&self, name: &str) -> Result<Option<bool>, ApiError> {
        let parse = |value: &str| match value.to_ascii_lowercase().as_str() {
            "true" | "1" | "yes" | "on" => Ok(true),
            "false" | "0" | "no" | "off" => Ok(false),
            _ => Err(ApiError::invalid(name, format!("{name} must be true or false"))),
        };
        self.get(name).map(parse).transpose()
    }
}
