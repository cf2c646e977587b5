//! Why a session call failed.

use std::path::PathBuf;

use crate::{FORMAT_VERSION, LOADED_BYTES_MAX, SESSION_BYTES_MAX};

/// Its message is for the client. Nothing was changed, unless it is [`Error::OutcomeUnknown`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("there is no session {0:?}; it was closed, has expired or was never opened")]
    NotFound(String),
    #[error("the session {0:?} exists already; close it or choose another new_session_id")]
    Exists(String),
    #[error("turn_count is {asked}, but the session has {turns} turns")]
    TooFewTurns { asked: u32, turns: u32 },
    #[error("the session is running another turn; wait for it to end")]
    Busy,
    #[error("the turn was cancelled because its session was reset or closed")]
    Cancelled,
    #[error("the turn lost its hold on the session and was not stored; send it again")]
    LockLost,
    #[error("too many other calls changed the session store at the same time; try again")]
    Contended,
    #[error(
        "the session store has no room for {needed} more bytes in its budget of {budget}; close \
         some sessions or raise --session-budget"
    )]
    BudgetSpent { needed: u64, budget: u64 },
    #[error(
        "this tenant's sessions hold {held} bytes, and {needed} more would exceed its share of the \
         budget of {budget}; close some sessions or raise --session-budget"
    )]
    ShareSpent { held: u64, needed: u64, budget: u64 },
    #[error("the session would outgrow the limit of {SESSION_BYTES_MAX} bytes; reset or fork it")]
    TooLarge,
    #[error(
        "the requests under way have read {} MiB of stored responses, which is the limit; try again \
         shortly",
        LOADED_BYTES_MAX >> 20
    )]
    TooMuchLoaded,
    #[error(
        "the session store's etcd has no space left for sessions; compact and defragment it, and \
         disarm its alarm if it has raised one"
    )]
    NoSpace,
    #[error("sessions cannot be kept in {path:?}: {problem}; choose another --session-store")]
    File { path: PathBuf, problem: String },
    #[error(
        "another process keeps its sessions in {0:?}; wait for it to stop, or choose another \
         --session-store"
    )]
    FileInUse(PathBuf),
    #[error("the session store cannot be reached ({0}); try again shortly")]
    Unavailable(String),
    #[error(
        "the session store was lost during a write ({0}), which may have taken effect; retry a \
         turn with the same turn_id, or read the session"
    )]
    OutcomeUnknown(String),
    #[error(
        "{key} is stored in format {version}, but this release reads formats up to \
         {FORMAT_VERSION}; use a newer gateway"
    )]
    NewerFormat { key: String, version: u32 },
    #[error("the session store is damaged at {key}: {problem}")]
    Damaged { key: String, problem: String },
    #[error("the session store refused a request: {0}")]
    Refused(String),
}

impl Error {
    pub(crate) fn damaged(key: &str, problem: impl ToString) -> Self {
        Self::Damaged { key: key.to_owned(), problem: problem.to_string() }
    }
}
