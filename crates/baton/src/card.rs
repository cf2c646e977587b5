//! What a worker tells gateways about its model.

use baton_model::{Model, PoolerConfig};
use baton_proto::v1::{LinkLogprobsMode, LinkSamplingDefaults};
use baton_worker::ModelCard;

use crate::cli::ModelArgs;
use crate::pooling::link_pooler;

pub fn card(source: &ModelArgs, model: &Model) -> ModelCard {
    let sampling = &model.generation.sampling;
    ModelCard {
        stop_tokens: model.generation.stop_tokens.clone(),
        sampling_defaults: LinkSamplingDefaults {
            temperature: Some(sampling.temperature),
            top_k: Some(sampling.top_k),
            top_p: Some(sampling.top_p),
            min_p: Some(sampling.min_p),
            repetition_penalty: Some(sampling.repetition_penalty),
            suppress_tokens: sampling.suppress_tokens.clone(),
            begin_suppress_tokens: sampling.begin_suppress_tokens.clone(),
            stop_strings: model.generation.stop_strings.clone(),
            min_tokens: model.generation.min_tokens,
            logprobs_mode: LinkLogprobsMode::from(source.overrides.reports.logprobs_mode()).into(),
        },
        ..basic_card(source, model.text_files(), model.pooler.as_ref().map(|(_, config)| config))
    }
}

/// With nothing that only generation needs.
pub fn basic_card<'a>(
    source: &ModelArgs,
    files: impl Iterator<Item = (&'static str, &'a str)>,
    pooler: Option<&PoolerConfig>,
) -> ModelCard {
    let (name, aliases) = source.names().split_first().expect("a model has a name");
    let files = files.map(|(name, text)| (name, text.to_owned()));
    let files = files.chain(source.overrides.setting_files());
    ModelCard {
        name: name.to_owned(),
        aliases: aliases.to_vec(),
        pooler: pooler.map(link_pooler),
        text_files: files.map(|(name, text)| (name.into(), text.into())).collect(),
        ..ModelCard::default()
    }
}
