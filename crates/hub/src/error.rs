//! Why a name could not be turned into a folder.

use std::{
    io,
    path::{Path, PathBuf},
};

use baton_model::ModelError;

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
