//! An error, and its body in each of the APIs.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use baton_gateway::{Error, ErrorKind};
use serde::Serialize;
use serde_json::{Value, json};

use crate::refusals::Reason;

/// A full queue or a missing worker is usually over within moments.
const RETRY_AFTER_SECONDS: HeaderValue = HeaderValue::from_static("1");
/// Only a message that quotes the client's own input is ever this long.
const MESSAGE_BYTES_MAX: usize = 2048;
const CONTEXT_LENGTH_EXCEEDED: &str = "context_length_exceeded";

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The field of the request that is at fault.
    pub param: Option<String>,
    /// A stable word for programs, where the status alone is too coarse.
    pub code: Option<&'static str>,
    /// Likewise, for the metric and the log.
    pub reason: Option<Reason>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES_MAX));
        Self { status, message, param: None, code: None, reason: None }
    }

    pub fn invalid(param: impl Into<String>, message: impl Display) -> Self {
        Self { param: Some(param.into()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    /// Refuses a request that another server might accept.
    pub fn unsupported(param: impl Into<String>, message: impl Display) -> Self {
        let error = Self::invalid(param, message).because(Reason::UNSUPPORTED);
        Self { code: Some("unsupported_parameter"), ..error }
    }

    pub fn because(self, reason: Reason) -> Self {
        Self { reason: Some(reason), ..self }
    }

    /// The gateway's refusal, where `param` gives a route's own name for the field at fault.
    pub fn of_route(error: Error, param: impl FnOnce(&'static str) -> &'static str) -> Self {
        let Some(field) = error.field() else { return error.into() };
        let (param, mut error) = (param(field), Self::from(error));
        // Other fields are also plain words, which their messages use as such.
        if ["max_tokens", "logprobs"].contains(&field) {
            error.message = error.message.replace(&format!("{field} "), &format!("{param} "));
        }
        Self { param: Some(param.to_owned()), ..error }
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

    /// The same in Anthropic's API.
    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            StatusCode::REQUEST_TIMEOUT | StatusCode::GATEWAY_TIMEOUT => "timeout_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        let message = match self.code {
            // Agents look for these words to shorten a conversation.
            Some(CONTEXT_LENGTH_EXCEEDED) => format!("prompt is too long: {}", self.message),
            _ => self.message.clone(),
        };
        let mut error = json!({"type": kind, "message": message});
        // The SDK's tool runner starts with a thread, and on this code goes on without one.
        if self.param.as_deref() == Some("thread") {
            error["details"] = json!({"error_code": "thread_unsupported_request"});
        }
        json!({"type": "error", "error": error})
    }
}

/// The `field` of the object at `param`, which has to have it.
pub fn required<T>(value: Option<T>, param: &str, field: &str) -> Result<T, ApiError> {
    value.ok_or_else(|| {
        let param = format!("{param}.{field}");
        ApiError::invalid(&param, format!("{param} is required"))
    })
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error.kind() {
            _ if matches!(error, Error::ContextLength { .. }) => {
                (StatusCode::BAD_REQUEST, Some(CONTEXT_LENGTH_EXCEEDED))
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
        let (param, reason) = (error.field().map(str::to_owned), Some((&error).into()));
        Self { param, code, reason, ..Self::new(status, error) }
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
        // For the port's layers.
        response.extensions_mut().insert(self);
        response
    }
}
