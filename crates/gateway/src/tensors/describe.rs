//! What a gateway says about the models of its workers' repositories.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use baton_proto::v1;

use crate::fleet::{Replica, RepositoryStatus, RouterState};
use crate::{Error, ErrorKind, Gateway};

/// The version of a model that a request would get.
pub struct TensorModelStatus {
    pub model: Arc<v1::TensorModel>,
    /// All that some worker has.
    pub versions: BTreeSet<u64>,
    /// Whether a worker would run a new request.
    pub is_ready: bool,
}

/// A line of the index of all repositories.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorModelVersion {
    pub name: String,
    /// Unknown while the model has no worker.
    pub version: Option<u64>,
    pub is_ready: bool,
}

impl Gateway {
    /// Whether `name` is a model of some repository. `None` for a name that is expected, and that
    /// no worker has shown yet.
    pub fn takes_tensors(&self, name: &str) -> Option<bool> {
        let state = self.fleet.state();
        let takes_tensors = state.takes_tensors(name);
        (takes_tensors || !state.catalog.is_only_expected(name)).then_some(takes_tensors)
    }

    /// Without a `version`, the highest.
    pub fn tensor_model(
        &self,
        name: &str,
        version: Option<u64>,
    ) -> Result<TensorModelStatus, Error> {
        let state = self.fleet.state();
        Ok(TensorModelStatus {
            model: state.tensor_model(name, version)?,
            versions: state.versions(name),
            is_ready: state.repositories.replicas_of(name, version).iter().any(Replica::is_ready),
        })
    }

    /// Ordered by name, and then by version.
    pub fn tensor_models(&self) -> Vec<TensorModelVersion> {
        let state = self.fleet.state();
        let known = state.catalog.tensor_models.iter();
        let mut index: BTreeMap<_, _> = known.map(|name| ((name, None), false)).collect();
        for replica in state.repositories.replicas() {
            let v1::TensorModel { name, version, .. } = &**replica.model;
            index.remove(&(name, None));
            *index.entry((name, Some(*version))).or_default() |= replica.is_ready();
        }
        let line = |((name, version), is_ready): ((&String, _), _)| TensorModelVersion {
            name: name.clone(),
            version,
            is_ready,
        };
        index.into_iter().map(line).collect()
    }

    /// The repositories that have a link, ordered by their worker's name.
    pub fn repositories(&self) -> Vec<RepositoryStatus> {
        self.fleet.state().repositories.statuses()
    }
}

impl RouterState {
    pub(crate) fn takes_tensors(&self, name: &str) -> bool {
        self.catalog.tensor_models.contains(name)
            || self.repositories.replicas().any(|it| it.model.name == name)
    }

    pub(super) fn tensor_model(
        &self,
        name: &str,
        version: Option<u64>,
    ) -> Result<Arc<v1::TensorModel>, Error> {
        let replicas = self.repositories.replicas_of(name, version);
        if let Some(highest) = replicas.iter().max_by_key(|it| it.model.version) {
            return Ok(highest.model.clone());
        }
        match self.versions(name) {
            versions if !versions.is_empty() => {
                let versions = Vec::from_iter(versions);
                let message = format!("the model has no such version; use one of {versions:?}");
                Err(Error::Repository { kind: ErrorKind::NotFound, message })
            }
            _ if self.takes_tensors(name) || self.lacks_worker(Some(name)) => Err(Error::NoWorker),
            _ => {
                let name = self.model_name(Some(name))?;
                let message = format!("{name:?} is a language model; send it the input text_input");
                Err(Error::invalid("model", message))
            }
        }
    }

    fn versions(&self, name: &str) -> BTreeSet<u64> {
        let models = self.repositories.replicas().map(|it| it.model);
        models.filter(|model| model.name == name).map(|model| model.version).collect()
    }
}
