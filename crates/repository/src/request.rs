//! What a model is asked, and what it answers.

use std::fmt;
use std::time::{Duration, Instant};

use baton_pt2::Tensor;

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// By their names in the configuration, in any order.
    pub inputs: Vec<(String, Tensor)>,
    /// The outputs that are wanted. With none, all are.
    pub outputs: Vec<String>,
    /// Ignored by a model that keeps no sequences.
    pub sequence: Option<Sequence>,
    /// The request fails if it has not begun to run by then.
    pub deadline: Option<Instant>,
    /// Triton's request parameter `timeout`, which counts if the model's queue policy allows it.
    pub timeout: Option<Duration>,
}

/// A request's place in a sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sequence {
    /// The caller. The sequences of different owners are apart, even if their ids are equal.
    pub owner: String,
    pub id: SequenceId,
    pub start: bool,
    pub end: bool,
}

/// Zero and the empty string stand for no sequence.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SequenceId {
    Number(u64),
    Text(String),
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(id) => write!(f, "{id}"),
            Self::Text(id) => write!(f, "{id:?}"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Response {
    /// In the order of the request, or else of the configuration.
    pub outputs: Vec<(String, Tensor)>,
    /// The time before its batch began.
    pub queued: Duration,
    /// The time that its batch took.
    pub computed: Duration,
    /// The rows of that batch.
    pub batch_size: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request does not fit the model. It did not run, and its sequence is as it was.
    Invalid,
    /// No such model or version.
    NotFound,
    /// The queue is full. The request did not run, and its sequence is as it was.
    Overloaded,
    /// The request waited too long, and did not run.
    DeadlineExceeded,
    /// The model's process crashed or cannot start. A request outside a sequence may be sent again.
    Unavailable,
    /// The request's sequence was ended by a crash or by an earlier request's failure.
    SequenceLost,
    /// The package reported an error, or returned something other than what is configured.
    Failed,
}

impl ErrorKind {
    pub(crate) fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}
