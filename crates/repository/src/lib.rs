//! Serves the `torch_aoti` models of a Triton model repository.
//! Invariant: no request reaches a package unchecked, and a package's crash fails only its own model.

mod request;
mod statistics;

use std::ffi::OsString;
use std::path::PathBuf;

use baton_proto::inference::ModelConfig;
pub use baton_pt2::{DataType, Tensor, run_child};
pub use request::{Error, ErrorKind, Request, Response, Sequence, SequenceId};
pub use statistics::{Compute, Statistics, Tally};

pub struct Options {
    pub folder: PathBuf,
    /// The folder of `libtorch.so`. Without it, the Python on `PATH` is asked for its torch.
    pub libtorch: Option<PathBuf>,
    /// The arguments with which this program, started again, calls [`run_child`].
    pub child_arguments: Vec<OsString>,
}

/// A tensor as clients see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorMetadata {
    pub name: String,
    pub datatype: DataType,
    /// With the batch dimension. -1 stands for any size.
    pub shape: Vec<i64>,
}

/// Dropping it and every [`Model`] ends the child processes.
pub struct Repository {
    models: Vec<Model>,
}

impl Repository {
    /// Returns when every model is ready, or with the cause for which one cannot be served.
    pub async fn load(options: Options) -> anyhow::Result<Self> {
        anyhow::bail!("{} cannot be served yet", options.folder.display())
    }

    /// Every version that is served, by name and then by version.
    pub fn models(&self) -> &[Model] {
        &self.models
    }

    /// Without a version, the highest.
    pub fn model(&self, name: &str, version: Option<u64>) -> Result<&Model, Error> {
        let fits = |it: &&Model| it.name() == name && version.is_none_or(|v| v == it.version());
        self.models.iter().rfind(fits).ok_or_else(|| ErrorKind::NotFound.because("no such model"))
    }
}

/// One version of a model.
#[derive(Clone)]
pub struct Model(std::convert::Infallible);

impl Model {
    pub fn name(&self) -> &str {
        match self.0 {}
    }

    pub fn version(&self) -> u64 {
        match self.0 {}
    }

    /// With its defaults filled in.
    pub fn config(&self) -> &ModelConfig {
        match self.0 {}
    }

    pub fn inputs(&self) -> &[TensorMetadata] {
        match self.0 {}
    }

    pub fn outputs(&self) -> &[TensorMetadata] {
        match self.0 {}
    }

    /// Whether some instance is running.
    pub fn is_ready(&self) -> bool {
        match self.0 {}
    }

    pub fn statistics(&self) -> Statistics {
        match self.0 {}
    }

    /// Checks and queues the request before it returns, so requests of a sequence run in the order
    /// of the calls. Dropping the future cancels the request.
    pub fn infer(
        &self,
        _: Request,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<> {
        std::future::pending()
    }
}
