//! Why a call to etcd failed.

use std::error::Error;
use std::iter::successors;

use tonic::{Code, Status};

use super::CALL_TIMEOUT;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EtcdError {
    /// The only error after which a write may have happened.
    #[error("etcd is unavailable: {0}")]
    Unavailable(String),
    #[error("etcd denies access: {0}; check --etcd-user, --etcd-password and the user's role")]
    Denied(String),
    #[error("etcd is out of space; compact and defragment it, then disarm its alarm")]
    Full,
    #[error("the lease has expired")]
    LeaseLost,
    #[error("etcd no longer has that revision")]
    Compacted,
    /// The request is at fault, as by its size.
    #[error("etcd refused the request: {0}")]
    Refused(String),
}

impl EtcdError {
    pub(crate) fn silence() -> Self {
        Self::Unavailable(format!("no answer in {CALL_TIMEOUT:?}"))
    }

    pub(super) fn at(self, endpoint: &str) -> Self {
        match self {
            Self::Unavailable(cause) => Self::Unavailable(format!("{endpoint}: {cause}")),
            other => other,
        }
    }
}

impl From<etcd_client::Error> for EtcdError {
    fn from(error: etcd_client::Error) -> Self {
        match error {
            etcd_client::Error::GRpcStatus(status) => status.into(),
            etcd_client::Error::TransportError(error) => Self::Unavailable(causes(&error)),
            etcd_client::Error::LeaseKeepAliveError(text) if text == "lease not found" => {
                Self::LeaseLost
            }
            other => Self::Unavailable(other.to_string()),
        }
    }
}

/// etcd gives one code to unrelated errors, and its own clients tell them apart by their text.
impl From<Status> for EtcdError {
    fn from(status: Status) -> Self {
        let text = status.message().trim_start_matches("etcdserver: ");
        match (status.code(), text) {
            (_, "mvcc: database space exceeded") => Self::Full,
            (_, "mvcc: required revision has been compacted") => Self::Compacted,
            (_, "requested lease not found") => Self::LeaseLost,
            // Cured by a new connection, which authenticates again.
            (_, "revision of auth store is old" | "too many requests") => {
                Self::Unavailable(text.to_owned())
            }
            (Code::Unauthenticated | Code::PermissionDenied, _) | (_, "user name is empty") => {
                Self::Denied(text.to_owned())
            }
            _ if text.starts_with("authentication ") => Self::Denied(text.to_owned()),
            (Code::InvalidArgument | Code::OutOfRange | Code::ResourceExhausted, _) => {
                Self::Refused(text.to_owned())
            }
            _ => Self::Unavailable(status.source().map_or_else(|| text.to_owned(), causes)),
        }
    }
}

/// An error with its sources: by itself a transport error says only "transport error".
pub(super) fn causes(error: &(dyn Error + 'static)) -> String {
    let mut texts: Vec<_> =
        successors(Some(error), |&error| error.source()).map(ToString::to_string).collect();
    texts.dedup();
    texts.join(": ")
}
