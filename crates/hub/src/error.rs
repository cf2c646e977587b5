//! Why a name could not be turned into a folder.

use std::{
    error::Error,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use baton_model::ModelError;
use reqwest::StatusCode;

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("cannot get the model {model:?}: {problem}")]
    Unavailable { model: String, problem: String },
    #[error("{}: this is a file; give the model's folder", .0.display())]
    NotAFolder(PathBuf),
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// The config or the index of the weights was refused.
    #[error(transparent)]
    Model(#[from] ModelError),
}

impl HubError {
    /// For `map_err` on an operation that `action` names, such as "write".
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }
}

/// Why one request to the hub failed.
pub(crate) enum FetchError {
    /// Asking again would not help.
    Refused(String),
    /// The network or the hub failed.
    Interrupted(String),
    /// The hub asks to be left alone for a while.
    Busy {
        status: StatusCode,
        wait: Duration,
    },
    Local(HubError),
}

impl From<HubError> for FetchError {
    fn from(error: HubError) -> Self {
        Self::Local(error)
    }
}

impl FetchError {
    pub fn interrupted(context: &str, mut error: &dyn Error) -> Self {
        while let Some(cause) = error.source() {
            error = cause;
        }
        Self::Interrupted(format!("{context} ({error}); check the network and HF_ENDPOINT"))
    }
}
