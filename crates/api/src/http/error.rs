//! OpenAI's error body.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use baton_gateway::{Error, ErrorKind};
use serde::Serialize;

/// A full queue or a missing worker is usually over within moments.
const RETRY_AFTER_SECONDS: HeaderValue = HeaderValue::from_static("1");
/// Only a message that quotes the client's own input is ever this long.
const MESSAGE_BYTES_MAX: usize = 2048;

#[derive(Debug)]
pub(super) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The field of the request that is at fault.
    pub param: Option<String>,
    /// A stable word for programs, where the status alone is too coarse.
    pub code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES_MAX));
        Self { status, message, param: None, code: None }
    }

    pub fn invalid(param: impl Into<String>, message: impl Display) -> Self {
        Self { param: Some(param.into()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    /// Refuses a request that another server might accept.
    pub fn unsupported(param: impl Into<String>, message: impl Display) -> Self {
        Self { code: Some("unsupported_parameter"), ..Self::invalid(param, message) }
    }

    /// The body of an error response, and the last event of a stream that broke off.
    pub fn body(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Body<'a> {
            error: Details<'a>,
        }

        #[derive(Serialize)]
        struct Details<'a> {
            message: &'a str,
            r#type: &'static str,
            param: Option<&'a str>,
            code: Option<&'static str>,
        }

        let r#type = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let param = self.param.as_deref();
        Body { error: Details { message: &self.message, r#type, param, code: self.code } }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error.kind() {
            _ if matches!(error, Error::ContextLength { .. }) => {
                (StatusCode::BAD_REQUEST, Some("context_length_exceeded"))
            }
            ErrorKind::InvalidArgument => (StatusCode::BAD_REQUEST, None),
            ErrorKind::NotFound => (StatusCode::NOT_FOUND, Some("model_not_found")),
            ErrorKind::AlreadyExists | ErrorKind::Aborted | ErrorKind::FailedPrecondition => {
                (StatusCode::CONFLICT, None)
            }
            ErrorKind::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, None),
            ErrorKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, None),
            ErrorKind::DeadlineExceeded => (StatusCode::GATEWAY_TIMEOUT, None),
            // Not a status on which clients send the request again.
            ErrorKind::Cancelled => (StatusCode::GONE, Some("cancelled")),
            ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, None),
        };
        Self { param: error.field().map(str::to_owned), code, ..Self::new(status, error) }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        if matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response.headers_mut().insert(header::RETRY_AFTER, RETRY_AFTER_SECONDS);
        }
        if self.status == StatusCode::UNAUTHORIZED {
            let scheme = HeaderValue::from_static("Bearer");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, scheme);
        }
        response
    }
}

pub(super) async fn unknown_route(uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {:?}; text comes from /v1/completions and /v1/chat/completions",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, message)
}

pub(super) async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; see the Allow header", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}
