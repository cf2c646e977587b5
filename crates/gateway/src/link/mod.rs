//! The gateway's links to a worker: the one stream that carries all of its requests for text, and calls
//! to a model repository.

mod attempt;
mod multiplexer;
mod repository;

use std::time::Duration;

use baton_proto::link::PROTOCOL_VERSION;
use tonic::Status;

pub use self::attempt::{Attempt, Command, Link, REQUESTS_IN_FLIGHT_MAX, SubmitError};
#[cfg(test)]
pub use self::multiplexer::UNREAD_OUTPUTS_MAX;
pub use self::multiplexer::{Event, Multiplexer, Submission};
pub use self::repository::{Reports, RepositoryLink, RepositoryService};

/// Why a link could not be opened, or ended.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("cannot connect: {0}")]
    Unreachable(String),
    #[error("the link failed: {}", .0.message())]
    Failed(#[from] Status),
    #[error("the worker closed the link")]
    Closed,
    #[error("the worker has been silent for {0:?}")]
    Silent(Duration),
    #[error(
        "the worker speaks link protocol {0} and the gateway {PROTOCOL_VERSION}; run the same \
         release on both"
    )]
    Version(u32),
    #[error("the worker broke the link's protocol: {0}")]
    Protocol(&'static str),
    #[error("the worker was replaced while the link was being opened")]
    Replaced,
    #[error("cannot use the model's tokenizer: {0}")]
    Tokenizer(String),
}
