//! What the two fronts on the gRPC port, `baton.v1` and KServe, have in common.

pub mod deadline;

use baton_gateway::{Error, ErrorKind};
use tonic::{Code, Response, Status};

use crate::refusals::with_reason;

/// A status travels in a header, percent-encoded, and clients drop headers beyond 8 KiB. Only a
/// message that quotes the client's own input is ever this long.
const STATUS_BYTES_MAX: usize = 2048;

pub type Reply<T> = Result<Response<T>, Status>;

pub fn status(error: Error) -> Status {
    let code = match error.kind() {
        ErrorKind::InvalidArgument => Code::InvalidArgument,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::AlreadyExists => Code::AlreadyExists,
        ErrorKind::Aborted => Code::Aborted,
        ErrorKind::FailedPrecondition => Code::FailedPrecondition,
        ErrorKind::ResourceExhausted => Code::ResourceExhausted,
        ErrorKind::Unavailable => Code::Unavailable,
        ErrorKind::DeadlineExceeded => Code::DeadlineExceeded,
        ErrorKind::Cancelled => Code::Cancelled,
        ErrorKind::Internal => Code::Internal,
    };
    let mut message = error.to_string();
    message.truncate(message.floor_char_boundary(STATUS_BYTES_MAX));
    with_reason(Status::new(code, message), (&error).into(), error.field())
}

/// On the wire, an unset string is an empty one.
pub fn given(value: String) -> Option<String> {
    (!value.is_empty()).then_some(value)
}

pub fn trace(metadata: &tonic::metadata::MetadataMap) -> baton_gateway::TraceContext {
    baton_gateway::TraceContext::from_headers(|name| metadata.get(name)?.to_str().ok())
}
