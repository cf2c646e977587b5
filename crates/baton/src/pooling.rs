//! The flags that make a model give embeddings or scores, and what a gateway is told about one that does.

use baton_model::{PairFormat, PoolerConfig, Pooling, PoolingOverrides, Task};
use baton_proto::v1;
use clap::{Args, ValueEnum};
use serde::Deserialize;

#[derive(Clone, Debug, Args)]
pub struct PoolingArgs {
    /// Whether the model generates text, or gives embeddings or scores
    #[arg(long, default_value = "auto", value_name = "KIND")]
    runner: Runner,

    /// What a pooling model gives
    #[arg(long, default_value = "auto", value_name = "TASK")]
    convert: Convert,

    /// What earlier releases of vLLM had in place of --runner and --convert
    #[arg(long, default_value = "auto", hide = true)]
    task: OldTask,

    /// A JSON object with any of pooling_type (CLS, LAST, MEAN or MAX), use_activation and dimensions
    #[arg(long, value_name = "JSON", value_parser = pooler_settings, alias = "override-pooler-config")]
    pooler_config: Option<PoolerSettings>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Runner {
    /// As the model's files say
    Auto,
    /// Text
    Generate,
    /// Embeddings or scores
    Pooling,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Convert {
    /// As the model's files say
    #[value(alias = "none")]
    Auto,
    /// Embeddings
    Embed,
    /// A score for a query and a document
    Classify,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum OldTask {
    Auto,
    Generate,
    #[value(alias = "embedding")]
    Embed,
    Classify,
    /// A model for embeddings scores pairs too, so this only says that it pools.
    Score,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct PoolerSettings {
    #[serde(alias = "seq_pooling_type")]
    pooling_type: Option<Pooling>,
    #[serde(alias = "normalize", alias = "activation")]
    use_activation: Option<bool>,
    dimensions: Option<u32>,
}

fn pooler_settings(json: &str) -> Result<PoolerSettings, String> {
    serde_json::from_str(json).map_err(|error| error.to_string())
}

impl PoolingArgs {
    pub fn overrides(&self) -> PoolingOverrides {
        let PoolerSettings { pooling_type: pooling, use_activation, dimensions } =
            self.pooler_config.unwrap_or_default();
        let task = match (self.convert, self.task) {
            (Convert::Embed, _) | (Convert::Auto, OldTask::Embed) => Some(Task::Embed),
            (Convert::Classify, _) | (_, OldTask::Classify) => Some(Task::Score),
            _ => None,
        };
        let pools = match (self.runner, self.task) {
            (Runner::Generate, _) | (Runner::Auto, OldTask::Generate) => Some(false),
            (Runner::Pooling, _) | (_, OldTask::Score) => Some(true),
            _ => self.pooler_config.map(|_| true),
        };
        PoolingOverrides { pools, task, pooling, use_activation, dimensions }
    }
}

pub fn link_pooler(config: &PoolerConfig) -> v1::LinkPooler {
    let pair_format = match config.pair_format {
        PairFormat::Separated => v1::PairFormat::Separated,
        PairFormat::Template => v1::PairFormat::Template,
        PairFormat::Concatenated => v1::PairFormat::Concatenated,
    };
    v1::LinkPooler {
        scores_pairs: config.task == Task::Score,
        width: config.width,
        use_activation: config.use_activation,
        dimensions: config.dimensions,
        allowed_dimensions: config.allowed_dimensions.clone(),
        lower_case: config.lower_case,
        prompt: config.prompt.clone(),
        pair_format: pair_format.into(),
    }
}
