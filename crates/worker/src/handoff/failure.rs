//! How a hand-off fails, and the waits that turn a silence or a panic into that.

use baton_engine::DeviceError;
use tonic::Status;

use super::PROGRESS_TIMEOUT;

/// Why a hand-off ends in local prefill. It never has any of a request's content.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the prefill worker is not registered")]
    Unregistered,
    #[error("this worker's KV pool has no room for the pages")]
    NoRoom,
    #[error("the other worker has made no progress in time")]
    Silent,
    #[error("a frame does not match its checksum")]
    Corrupt,
    #[error("the other worker broke the protocol: {0}")]
    Protocol(&'static str),
    #[error("{0}")]
    Other(String),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Other(format!("the call failed with {:?}: {}", status.code(), status.message()))
    }
}

impl From<DeviceError> for Failure {
    fn from(DeviceError(cause): DeviceError) -> Self {
        Self::Other(cause)
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        Self::aborted(failure.to_string())
    }
}

pub(super) async fn in_time<T>(work: impl Future<Output = T>) -> Result<T, Failure> {
    tokio::time::timeout(PROGRESS_TIMEOUT, work).await.map_err(|_| Failure::Silent)
}

/// Runs a copy off the async threads. It goes on to its end even if the future is dropped.
pub(super) async fn blocking<T: Send + 'static>(
    copy: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let outcome = tokio::task::spawn_blocking(copy).await;
    outcome.unwrap_or_else(|_| Err(Failure::Other("a copy of pages panicked".into())))
}
