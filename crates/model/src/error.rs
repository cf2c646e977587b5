//! Why a model could not be loaded.

use std::{
    io,
    path::{Path, PathBuf},
};

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("{} is missing; {remedy}", path.display())]
    Missing { path: PathBuf, remedy: &'static str },
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// The file is damaged, or contradicts another.
    #[error("{}: {problem}", path.display())]
    Invalid { path: PathBuf, problem: String },
    /// The file asks for arithmetic that no executor does.
    #[error("{}: {what} is not supported; {remedy}", path.display())]
    Unsupported { path: PathBuf, what: String, remedy: String },
    /// A drafter cannot work with its target.
    #[error("the drafter in {} does not fit the model: {problem}", path.display())]
    Misfit { path: PathBuf, problem: String },
}

impl ModelError {
    /// For `map_err` on an operation that `action` names, such as "read".
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }

    pub(crate) fn invalid(path: &Path, problem: impl Into<String>) -> Self {
        Self::Invalid { path: path.into(), problem: problem.into() }
    }

    pub(crate) fn misfit(path: &Path, problem: impl Into<String>) -> Self {
        Self::Misfit { path: path.into(), problem: problem.into() }
    }

    pub(crate) fn unsupported(
        path: &Path,
        what: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::Unsupported { path: path.into(), what: what.into(), remedy: remedy.into() }
    }
}
