//! What a gRPC status carries for the log. It travels as the status's source, which is never sent.

use std::error::Error;
use std::sync::Arc;

use tonic::{Code, Status};

use super::{Reason, Refusals, Refused};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason:?}")]
struct Note {
    reason: Reason,
    field: Option<&'static str>,
    request_id: Option<String>,
}

impl Note {
    fn of(status: &Status) -> Self {
        let noted = status.source().and_then(|source| source.downcast_ref()).cloned();
        noted.unwrap_or(Self { reason: status.code().into(), field: None, request_id: None })
    }

    fn on(self, mut status: Status) -> Status {
        status.set_source(Arc::new(self));
        status
    }
}

pub(crate) fn with_reason(status: Status, reason: Reason, field: Option<&'static str>) -> Status {
    Note { reason, field, request_id: None }.on(status)
}

pub(crate) fn reason_of(status: &Status) -> Reason {
    Note::of(status).reason
}

/// For an id that is in a call's message, which the port does not read.
pub(crate) fn with_request_id(status: Status, id: &str) -> Status {
    Note { request_id: Some(id.to_owned()), ..Note::of(&status) }.on(status)
}

impl Refusals {
    pub(crate) fn record_status(&self, front: &'static str, status: &Status) {
        let Note { reason, field, request_id } = Note::of(status);
        let (request_id, message) = (request_id.as_deref(), status.message());
        self.record(Refused { front, reason, request_id, field, message });
    }

    /// For a request on a call that carries many, and goes on.
    pub(crate) fn record_on_stream(&self, front: &'static str, id: &str, status: &Status) {
        self.record_status(front, &with_request_id(status.clone(), id));
    }

    /// A call's next message could not be read. That is a refusal unless its client has left.
    pub(crate) fn record_unread(&self, front: &'static str, status: &Status) {
        if !matches!(status.code(), Code::Cancelled | Code::Unknown | Code::Unavailable) {
            self.record_status(front, status);
        }
    }
}
