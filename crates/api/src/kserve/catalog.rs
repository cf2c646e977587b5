//! The answers about models, whether a name means a language model or a repository's.

use baton_gateway::{Error, TensorModelStatus};
use baton_proto::inference as wire;
use baton_proto::inference::repository_index_response::ModelIndex;
use tonic::{Code, Status};

use super::model::{Model, VERSION};
use super::repository::version;
use super::{Service, describe};
use crate::rpc::status;

enum AnyModel {
    Language(Model),
    Tensors(TensorModelStatus),
}

impl Service {
    /// The error for an unknown name lists the repositories' models too.
    pub(super) fn language_model(&self, name: &str, version: &str) -> Result<Model, Status> {
        Model::find(self.gateway(), name, version).map_err(|error| {
            let is_unknown =
                error.code() == Code::NotFound && self.gateway().model_name(Some(name)).is_err();
            if !is_unknown || self.gateway().tensor_models().is_empty() {
                return error;
            }
            let mut served = Vec::from_iter(self.index(false).into_iter().map(|model| model.name));
            served.dedup();
            status(Error::UnknownModel { name: name.into(), served })
        })
    }

    fn find(&self, name: &str, asked: &str) -> Result<AnyModel, Status> {
        if self.gateway().takes_tensors(name) == Some(true) {
            let model = self.gateway().tensor_model(name, version(asked)?);
            return model.map(AnyModel::Tensors).map_err(status);
        }
        self.language_model(name, asked).map(AnyModel::Language)
    }

    pub fn is_model_ready(&self, name: &str, version: &str) -> bool {
        self.find(name, version).is_ok_and(|model| match model {
            AnyModel::Tensors(model) => model.is_ready,
            AnyModel::Language(model) => self.gateway().has_ready_worker(&model.served),
        })
    }

    pub fn metadata(
        &self,
        name: &str,
        version: &str,
    ) -> Result<wire::ModelMetadataResponse, Status> {
        Ok(match self.find(name, version)? {
            AnyModel::Language(model) => describe::metadata(model),
            AnyModel::Tensors(TensorModelStatus { model, versions, .. }) => {
                wire::ModelMetadataResponse {
                    name: model.name.clone(),
                    versions: versions.iter().map(u64::to_string).collect(),
                    platform: model.config.iter().map(|config| config.platform.as_str()).collect(),
                    inputs: model.inputs.clone(),
                    outputs: model.outputs.clone(),
                }
            }
        })
    }

    pub fn config(&self, name: &str, version: &str) -> Result<wire::ModelConfig, Status> {
        Ok(match self.find(name, version)? {
            AnyModel::Language(model) => describe::config(model, self.sequences.idle_limit),
            AnyModel::Tensors(found) => found.model.config.clone().unwrap_or_default(),
        })
    }

    /// With no `name`, of all the repositories' models. A language model's entry has no counts, and
    /// is there because Triton's tools stop without one.
    pub async fn statistics(
        &self,
        name: &str,
        asked: &str,
    ) -> Result<wire::ModelStatisticsResponse, Status> {
        let name = Some(name).filter(|name| !name.is_empty());
        let model_stats = match name.map(|name| self.find(name, asked)).transpose()? {
            Some(AnyModel::Language(Model { name, .. })) => {
                vec![wire::ModelStatistics { name, version: VERSION.into(), ..Default::default() }]
            }
            _ => self.gateway().tensor_statistics(name, version(asked)?).await.map_err(status)?,
        };
        Ok(wire::ModelStatisticsResponse { model_stats })
    }

    /// Every version of every model.
    pub fn index(&self, only_ready: bool) -> Vec<ModelIndex> {
        let line = |name, version, is_ready| {
            let (state, reason) = match is_ready {
                true => ("READY", ""),
                false => ("UNAVAILABLE", "no worker would run a request for it now"),
            };
            ModelIndex { name, version, state: state.into(), reason: reason.into() }
        };
        let language = self.gateway().models().into_iter().map(|card| {
            let is_ready = self.is_model_ready(&card.name, "");
            line(card.name, VERSION.into(), is_ready)
        });
        let tensors = self.gateway().tensor_models().into_iter().map(|model| {
            line(model.name, model.version.iter().map(u64::to_string).collect(), model.is_ready)
        });
        language.chain(tensors).filter(|model| !only_ready || model.reason.is_empty()).collect()
    }
}
