//! Why a request was refused, in the words of the metric and the log.

use axum::http::StatusCode;
use baton_gateway::{Error, ErrorKind};
use tonic::Code;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reason(&'static str);

impl Reason {
    pub const NO_CERTIFICATE: Self = Self("no_certificate");
    pub const NO_KEY: Self = Self("no_key");
    pub const WRONG_KEY: Self = Self("wrong_key");
    pub const NOT_ADMIN: Self = Self("not_admin");
    pub const WRONG_TOKEN: Self = Self("wrong_token");
    pub const OTHER_CLUSTER: Self = Self("other_cluster");

    pub const MALFORMED: Self = Self("malformed");
    pub const TOO_LARGE: Self = Self("too_large");
    pub const TOO_SLOW: Self = Self("too_slow");
    pub const UNSUPPORTED: Self = Self("unsupported");
    pub const INVALID: Self = Self("invalid");
    pub const CONTEXT_LENGTH: Self = Self("context_length");
    pub const UNKNOWN_MODEL: Self = Self("unknown_model");
    pub const NOT_FOUND: Self = Self("not_found");
    pub const CONFLICT: Self = Self("conflict");
    pub const DEADLINE: Self = Self("deadline");
    pub const CANCELLED: Self = Self("cancelled");

    pub const TENANT_LIMIT: Self = Self("tenant_limit");
    pub const OVERLOADED: Self = Self("overloaded");
    pub const SESSIONS_FULL: Self = Self("sessions_full");
    pub const NO_WORKER: Self = Self("no_worker");
    pub const UNAVAILABLE: Self = Self("unavailable");
    pub const INTERNAL: Self = Self("internal");

    pub(super) const OF_CALLERS: [Self; 6] = [
        Self::NO_CERTIFICATE,
        Self::NO_KEY,
        Self::WRONG_KEY,
        Self::NOT_ADMIN,
        Self::WRONG_TOKEN,
        Self::OTHER_CLUSTER,
    ];
    /// Their messages may quote the request.
    pub(super) const OF_REQUESTS: [Self; 11] = [
        Self::MALFORMED,
        Self::TOO_LARGE,
        Self::TOO_SLOW,
        Self::UNSUPPORTED,
        Self::INVALID,
        Self::CONTEXT_LENGTH,
        Self::UNKNOWN_MODEL,
        Self::NOT_FOUND,
        Self::CONFLICT,
        Self::DEADLINE,
        Self::CANCELLED,
    ];
    pub(super) const OF_THE_SERVER: [Self; 6] = [
        Self::TENANT_LIMIT,
        Self::OVERLOADED,
        Self::SESSIONS_FULL,
        Self::NO_WORKER,
        Self::UNAVAILABLE,
        Self::INTERNAL,
    ];

    pub(super) fn name(self) -> &'static str {
        self.0
    }
}

impl From<&Error> for Reason {
    fn from(error: &Error) -> Self {
        match (error, error.kind()) {
            (Error::ContextLength { .. }, _) => Self::CONTEXT_LENGTH,
            (Error::UnknownModel { .. } | Error::NoLanguageModel, _) => Self::UNKNOWN_MODEL,
            (Error::TenantLimit(_), _) => Self::TENANT_LIMIT,
            (Error::Session(_), ErrorKind::ResourceExhausted) => Self::SESSIONS_FULL,
            (Error::Session(_) | Error::Repository { .. }, ErrorKind::Unavailable) => {
                Self::UNAVAILABLE
            }
            (_, ErrorKind::InvalidArgument) => Self::INVALID,
            (_, ErrorKind::NotFound) => Self::NOT_FOUND,
            (_, ErrorKind::AlreadyExists | ErrorKind::Aborted | ErrorKind::FailedPrecondition) => {
                Self::CONFLICT
            }
            (_, ErrorKind::ResourceExhausted) => Self::OVERLOADED,
            (_, ErrorKind::Unavailable) => Self::NO_WORKER,
            (_, ErrorKind::DeadlineExceeded) => Self::DEADLINE,
            (_, ErrorKind::Cancelled) => Self::CANCELLED,
            (_, ErrorKind::Internal) => Self::INTERNAL,
        }
    }
}

/// For an error that a front or its library has made, and not the gateway.
impl From<StatusCode> for Reason {
    fn from(status: StatusCode) -> Self {
        match status {
            StatusCode::NOT_FOUND => Self::NOT_FOUND,
            StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED => Self::UNSUPPORTED,
            StatusCode::CONFLICT => Self::CONFLICT,
            StatusCode::REQUEST_TIMEOUT => Self::TOO_SLOW,
            StatusCode::PAYLOAD_TOO_LARGE => Self::TOO_LARGE,
            StatusCode::TOO_MANY_REQUESTS => Self::OVERLOADED,
            StatusCode::SERVICE_UNAVAILABLE => Self::UNAVAILABLE,
            _ if status.is_server_error() => Self::INTERNAL,
            _ => Self::INVALID,
        }
    }
}

/// Likewise.
impl From<Code> for Reason {
    fn from(code: Code) -> Self {
        match code {
            // The library's answer to a message that it cannot decode.
            Code::Internal | Code::Unknown => Self::MALFORMED,
            Code::OutOfRange => Self::TOO_LARGE,
            Code::DeadlineExceeded => Self::TOO_SLOW,
            Code::Unimplemented => Self::UNSUPPORTED,
            Code::NotFound => Self::NOT_FOUND,
            Code::AlreadyExists | Code::Aborted | Code::FailedPrecondition => Self::CONFLICT,
            Code::Cancelled => Self::CANCELLED,
            Code::ResourceExhausted => Self::OVERLOADED,
            Code::Unavailable => Self::UNAVAILABLE,
            _ => Self::INVALID,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_admins_call_that_a_worker_cannot_take_is_no_internal_error() {
        assert_eq!(Reason::from(StatusCode::NOT_IMPLEMENTED), Reason::UNSUPPORTED);
        assert_eq!(Reason::from(StatusCode::CONFLICT), Reason::CONFLICT);
    }
}
