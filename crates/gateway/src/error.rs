//! Why a request was refused or broke off.

use baton_core::InvalidRequest;
use baton_router::{CRASHES_MAX, QUARANTINE_TIME};
use baton_sessions::Error as SessionError;
use tonic::{Code, Status};

/// Its message is for the client, and names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    Invalid { field: Option<&'static str>, message: String },
    /// Clients and proxies look for these words, which are OpenAI's, to shorten a conversation.
    #[error("This model's maximum context length is {limit} tokens. However, {problem}")]
    ContextLength { field: &'static str, limit: u32, problem: String },
    #[error("the model {name:?} is not served here; use one of {served:?}")]
    UnknownModel { name: String, served: Vec<String> },
    #[error(
        "no such language model is served here; the repository's models take tensors, over KServe's \
         protocol"
    )]
    NoLanguageModel,
    #[error("no worker is called {name:?}; use one of {known:?}")]
    UnknownWorker { name: String, known: Vec<String> },
    #[error("{0}")]
    Overloaded(String),
    #[error(
        "this API key's limit on answers under way is {0}; wait for one to end, or ask for fewer"
    )]
    TenantLimit(u32),
    #[error("the request was cancelled because its client stopped reading the answer")]
    SlowConsumer,
    #[error("no worker is ready to serve the model; try again shortly")]
    NoWorker,
    #[error(
        "the model has no worker yet, and the requests that wait for one are at their limit of \
         {requests} or {mebibytes} MiB; try again shortly"
    )]
    WaitingRoomFull { requests: usize, mebibytes: usize },
    #[error("the worker was lost ({0}); send the request again")]
    WorkerLost(String),
    #[error(
        "no worker has the version of the model that the request is tied to; try again shortly, \
         or start afresh if the model has been updated"
    )]
    VersionGone,
    #[error(
        "this prompt was on {CRASHES_MAX} workers in a row when they crashed, and is refused for \
         {QUARANTINE_TIME:?}; the workers' logs may say why"
    )]
    Poisonous,
    #[error("the request's deadline has passed; allow more time or ask for fewer tokens")]
    DeadlineExceeded,
    #[error("an operator cancelled the request")]
    Cancelled,
    #[error(
        "an admin has aborted the answer, to pause the model or update it; send the request again"
    )]
    Aborted,
    #[error(
        "an admin has paused the model or put it to sleep, and it has not resumed within \
         --max-pause-wait; try again later"
    )]
    Paused,
    #[error(
        "no worker has the weights of the model's latest update; an admin has to call \
         /update_weights_from_disk again"
    )]
    Outdated,
    #[error(transparent)]
    Session(#[from] SessionError),
    /// About a request for one of a repository's models.
    #[error("{message}")]
    Repository { kind: ErrorKind, message: String },
    #[error("internal error: {0}")]
    Internal(String),
}

/// The classes of error that a protocol has a status for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request is wrong, and will be wrong next time.
    InvalidArgument,
    NotFound,
    AlreadyExists,
    /// Another call on the same session got in the way; the same request may succeed later.
    Aborted,
    /// This release cannot use what is stored.
    FailedPrecondition,
    /// A queue or buffer is full; the same request may succeed later.
    ResourceExhausted,
    /// No worker can serve it now; the same request may succeed later.
    Unavailable,
    DeadlineExceeded,
    Cancelled,
    Internal,
}

impl Error {
    /// Blames one field of the request. `message` has to make sense without the field's name.
    pub fn invalid(field: &'static str, message: impl ToString) -> Self {
        Self::Invalid { field: Some(field), message: message.to_string() }
    }

    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Invalid { .. } | Self::ContextLength { .. } => ErrorKind::InvalidArgument,
            Self::UnknownModel { .. } | Self::NoLanguageModel | Self::UnknownWorker { .. } => {
                ErrorKind::NotFound
            }
            Self::Overloaded(_) | Self::TenantLimit(_) | Self::SlowConsumer => {
                ErrorKind::ResourceExhausted
            }
            Self::NoWorker
            | Self::WaitingRoomFull { .. }
            | Self::WorkerLost(_)
            | Self::Aborted
            | Self::Paused
            | Self::Outdated
            | Self::VersionGone => ErrorKind::Unavailable,
            Self::DeadlineExceeded => ErrorKind::DeadlineExceeded,
            Self::Cancelled => ErrorKind::Cancelled,
            Self::Session(error) => session_kind(error),
            Self::Repository { kind, .. } => *kind,
            Self::Poisonous | Self::Internal(_) => ErrorKind::Internal,
        }
    }

    /// Whether the request was turned away for want of room or of a worker. More workers would
    /// not help a tenant at its limit.
    pub(crate) fn is_rejection(&self) -> bool {
        matches!(self.kind(), ErrorKind::ResourceExhausted | ErrorKind::Unavailable)
            && !matches!(self, Self::TenantLimit(_))
    }

    /// The field of the request that is at fault, if one is.
    pub fn field(&self) -> Option<&'static str> {
        match self {
            Self::Invalid { field, .. } => *field,
            Self::ContextLength { field, .. } => Some(field),
            Self::UnknownModel { .. } | Self::NoLanguageModel => Some("model"),
            _ => None,
        }
    }
}

fn session_kind(error: &SessionError) -> ErrorKind {
    use SessionError::*;
    match error {
        TooFewTurns { .. } => ErrorKind::InvalidArgument,
        NotFound(_) => ErrorKind::NotFound,
        Exists(_) => ErrorKind::AlreadyExists,
        Busy | LockLost | Contended => ErrorKind::Aborted,
        NewerFormat { .. } => ErrorKind::FailedPrecondition,
        BudgetSpent { .. } | ShareSpent { .. } | TooLarge | TooMuchLoaded | NoSpace => {
            ErrorKind::ResourceExhausted
        }
        Unavailable(_) | OutcomeUnknown(_) | File { .. } | FileInUse(_) => ErrorKind::Unavailable,
        Cancelled => ErrorKind::Cancelled,
        Damaged { .. } | Refused(_) => ErrorKind::Internal,
    }
}

impl From<InvalidRequest> for Error {
    fn from(invalid: InvalidRequest) -> Self {
        Self::invalid(invalid.field, invalid)
    }
}

/// What a worker's refusal or failure means to the client.
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let message = status.message().to_owned();
        match status.code() {
            Code::InvalidArgument => Self::Invalid { field: None, message },
            Code::ResourceExhausted => Self::Overloaded(message),
            Code::Unavailable => Self::WorkerLost(message),
            Code::Aborted => Self::Aborted,
            Code::DeadlineExceeded => Self::DeadlineExceeded,
            _ => Self::Internal(message),
        }
    }
}
