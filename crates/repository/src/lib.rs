//! Serves the `torch_aoti` models of a Triton model repository.
//! Invariant: no request reaches a package unchecked, and a package's crash fails only its own model.

mod batch;
mod batcher;
mod binding;
mod check;
mod config;
mod instance;
mod layout;
mod model;
mod queue;
mod request;
mod statistics;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Context;
pub use baton_pt2::{DataType, Tensor, run_child};
pub use config::TensorMetadata;
pub use model::Model;
pub use request::{Error, ErrorKind, Request, Response, Sequence, SequenceId};
pub use statistics::{Compute, Statistics, Tally};

use crate::model::Loading;

pub struct Options {
    pub folder: PathBuf,
    /// The folder of `libtorch.so`. Without it, the Python on `PATH` is asked for its torch.
    pub libtorch: Option<PathBuf>,
    /// The arguments with which this program, started again, calls [`run_child`]. One more follows
    /// them, which names the model.
    pub child_arguments: Vec<OsString>,
}

/// Dropping it and every [`Model`] ends the child processes.
pub struct Repository {
    models: Vec<Model>,
}

impl Repository {
    /// Returns when every model is ready, or with the cause for which one cannot be served.
    pub async fn load(options: Options) -> anyhow::Result<Self> {
        let mut models = Vec::new();
        for (path, loading) in tokio::task::spawn_blocking(move || start(&options)).await?? {
            models.push(loading.ready().await.with_context(|| cannot_serve(&path))?);
        }
        Ok(Self { models })
    }

    /// Every version that is served, by name and then by version.
    pub fn models(&self) -> &[Model] {
        &self.models
    }

    /// For a program that exits without dropping its models. It fails the requests that wait, and
    /// removes the unpacked packages. It does not wait for the batches that run.
    pub fn close(&self) {
        self.models.iter().for_each(Model::close);
    }

    /// Without a version, the highest.
    pub fn model(&self, name: &str, version: Option<u64>) -> Result<&Model, Error> {
        let fits = |it: &&Model| it.name() == name && version.is_none_or(|v| v == it.version());
        self.models.iter().rfind(fits).ok_or_else(|| {
            let version = version.map(|it| format!(" with a version {it}")).unwrap_or_default();
            ErrorKind::NotFound.because(format!("there is no model {name:.256}{version}"))
        })
    }
}

/// Starts the processes of every model, and returns each with the path of its package.
fn start(options: &Options) -> anyhow::Result<Vec<(PathBuf, Loading)>> {
    let versions = layout::read(&options.folder)?;
    let libtorch = baton_pt2::find_libtorch(options.libtorch.as_deref())?;
    tracing::info!(libtorch = %libtorch.display(), "loading the model repository");
    let start = |version: layout::Version| {
        let path = version.package.clone();
        let loading = Loading::start(version, &libtorch, &options.child_arguments);
        Ok((path.clone(), loading.with_context(|| cannot_serve(&path))?))
    };
    versions.into_iter().map(start).collect()
}

fn cannot_serve(path: &Path) -> String {
    format!("cannot serve {}", path.display())
}
