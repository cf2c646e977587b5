//! The settings that Baton does not obey. One that could change an answer is refused, and the
//! others get a warning.

use anyhow::{Result, ensure};
use baton_proto::inference::ModelConfig;
use baton_proto::inference::model_instance_group::Kind;
use baton_proto::inference::model_sequence_batching::StrategyChoice;

/// Parameters of Triton's PyTorch backend that do nothing to a compiled package.
const HARMLESS_PARAMETERS: [&str; 5] = [
    "DISABLE_OPTIMIZED_EXECUTION",
    "ENABLE_CACHE_CLEANING",
    "ENABLE_WEIGHT_SHARING",
    "INFERENCE_MODE",
    "INTER_OP_THREAD_COUNT",
];

pub fn check(config: &ModelConfig) -> Result<()> {
    let refused = refused(config);
    ensure!(refused.is_empty(), "Baton does not support {}", refused.join(", "));
    let ignored = ignored(config);
    if !ignored.is_empty() {
        let settings = ignored.join(", ");
        tracing::warn!(model = config.name, settings, "these settings change nothing here");
    }
    Ok(())
}

fn refused(config: &ModelConfig) -> Vec<&str> {
    let (inputs, outputs, groups) = (&config.input, &config.output, &config.instance_group);
    let sequences = config.sequence_batching.as_ref();
    let keeps_order = match sequences.and_then(|it| it.strategy_choice.as_ref()) {
        Some(StrategyChoice::Oldest(oldest)) => oldest.preserve_ordering,
        _ => config.dynamic_batching.as_ref().is_some_and(|it| it.preserve_ordering),
    };
    let accelerators = config.optimization.as_ref().map(|it| &it.execution_accelerators);
    let settings = [
        ("a backend other than pytorch", config.backend != "pytorch"),
        ("allow_ragged_batch", inputs.iter().any(|it| it.allow_ragged_batch)),
        ("batch_input", !config.batch_input.is_empty()),
        ("batch_output", !config.batch_output.is_empty()),
        ("cc_model_filenames", !config.cc_model_filenames.is_empty()),
        ("decoupled", config.model_transaction_policy.is_some_and(|it| it.decoupled)),
        ("ensemble_scheduling", config.ensemble_scheduling.is_some()),
        ("execution_accelerators", accelerators.is_some_and(Option::is_some)),
        (
            "is_non_linear_format_io",
            inputs.iter().any(|it| it.is_non_linear_format_io)
                || outputs.iter().any(|it| it.is_non_linear_format_io),
        ),
        (
            "is_shape_tensor",
            inputs.iter().any(|it| it.is_shape_tensor)
                || outputs.iter().any(|it| it.is_shape_tensor),
        ),
        ("iterative_sequence", sequences.is_some_and(|it| it.iterative_sequence)),
        ("KIND_MODEL", groups.iter().any(|it| it.kind() == Kind::Model)),
        ("model_operations", config.model_operations.is_some()),
        ("model_repository_agents", config.model_repository_agents.is_some()),
        ("optional", inputs.iter().any(|it| it.optional)),
        ("passive", groups.iter().any(|it| it.passive)),
        ("preserve_ordering", keeps_order),
        ("runtime", !["", "libtriton_pytorch.so"].contains(&config.runtime.as_str())),
        ("secondary_devices", groups.iter().any(|it| !it.secondary_devices.is_empty())),
    ];
    let parameters = config.parameters.iter().map(|(name, value)| {
        let is_default = name == "DISABLE_CUDNN" && value.string_value == "false";
        let is_known = name == super::THREADS || HARMLESS_PARAMETERS.contains(&name.as_str());
        (name.as_str(), !is_default && !is_known)
    });
    those_set(settings.into_iter().chain(parameters))
}

fn ignored(config: &ModelConfig) -> Vec<&str> {
    let (groups, dynamic) = (&config.instance_group, config.dynamic_batching.as_ref());
    let settings = [
        ("host_policy", groups.iter().any(|it| !it.host_policy.is_empty())),
        ("label_filename", config.output.iter().any(|it| !it.label_filename.is_empty())),
        ("metric_tags", !config.metric_tags.is_empty()),
        ("model_metrics", config.model_metrics.is_some()),
        ("model_warmup", !config.model_warmup.is_empty()),
        ("optimization", config.optimization.is_some()),
        ("priority_levels", dynamic.is_some_and(|it| it.priority_levels > 0)),
        ("priority_queue_policy", dynamic.is_some_and(|it| !it.priority_queue_policy.is_empty())),
        ("rate_limiter", groups.iter().any(|it| it.rate_limiter.is_some())),
        ("response_cache", config.response_cache.is_some_and(|it| it.enable)),
    ];
    let parameters = HARMLESS_PARAMETERS.map(|name| (name, config.parameters.contains_key(name)));
    those_set(settings.into_iter().chain(parameters))
}

fn those_set<'a>(settings: impl Iterator<Item = (&'a str, bool)>) -> Vec<&'a str> {
    settings.filter_map(|(name, is_set)| is_set.then_some(name)).collect()
}
