//! Reads a model's `config.pbtxt`.

mod batching;
mod instances;
mod sequences;
mod support;
mod tensors;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use baton_proto::inference::ModelConfig;
use baton_proto::inference::model_sequence_batching::StrategyChoice;
use baton_proto::inference::model_version_policy::{Latest, PolicyChoice};
use fancy_regex::{Captures, Regex};
use prost_reflect::{DescriptorPool, DynamicMessage};

pub use self::batching::{Batching, QueuePolicy};
pub use self::instances::place;
pub use self::sequences::{Control, State};
pub use self::tensors::{TensorMetadata, TensorSpec};

pub const PLATFORM: &str = "torch_aoti";
pub const PACKAGE: &str = "model.pt2";
const THREADS: &str = "INTRA_OP_THREAD_COUNT";
const IDLE_MICROSECONDS: u64 = 1_000_000;

/// What Baton acts on in a configuration, checked.
#[derive(Clone, Debug)]
pub struct Settings {
    /// `None` if tensors have no batch dimension.
    pub max_batch_size: Option<usize>,
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
    pub controls: Vec<Control>,
    pub states: Vec<State>,
    pub batching: Batching,
    pub queue: QueuePolicy,
    pub threads: Option<usize>,
}

pub fn parse(text: &str) -> Result<ModelConfig> {
    let text = with_colons_before_lists(text.trim_start_matches('\u{feff}'));
    let schema = DescriptorPool::decode(baton_proto::DESCRIPTORS)?;
    let schema = schema.get_message_by_name("inference.ModelConfig").expect("it is compiled in");
    let parse = |text: &str| {
        DynamicMessage::parse_text_format(schema.clone(), text).map_err(|it| it.to_string())
    };
    let message = parse(&text).map_err(|error| {
        // The error has no position. Its line is the first one up to which the text gives it.
        let ends = Vec::from_iter(text.match_indices('\n').map(|(end, _)| end));
        let line = ends.partition_point(|&end| parse(&text[..end]).err().as_ref() != Some(&error));
        anyhow!("line {}: {error}", line + 1)
    })?;
    Ok(message.transcode_to()?)
}

/// The text format allows `input [ … ]`, which is how Triton's users write it. The parser only takes
/// `input: [ … ]`.
fn with_colons_before_lists(text: &str) -> String {
    // Strings and comments are matched too, so that what they hold stays as it is.
    const TOKEN: &str = r#""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*|(\w)((?:\s|#.*\n)*\[)"#;
    let with_colon = |found: &Captures| match (found.get(1), found.get(2)) {
        (Some(name), Some(list)) => format!("{}:{}", name.as_str(), list.as_str()),
        _ => found[0].to_owned(),
    };
    Regex::new(TOKEN).expect("the pattern is valid").replace_all(text, with_colon).into_owned()
}

/// Fills in Triton's defaults, as clients expect to read them back.
pub fn complete(config: &mut ModelConfig, folder_name: &str) -> Result<()> {
    for (value, default) in [
        (&mut config.name, folder_name),
        (&mut config.backend, "pytorch"),
        (&mut config.default_model_filename, PACKAGE),
    ] {
        if value.is_empty() {
            *value = default.into();
        }
    }
    ensure!(
        config.name == folder_name,
        "name is {:?}, but must be that of its folder",
        config.name
    );
    let versions = &mut config.version_policy.get_or_insert_default().policy_choice;
    versions.get_or_insert(PolicyChoice::Latest(Latest { num_versions: 1 }));
    if let Some(sequences) = &mut config.sequence_batching {
        sequences.strategy_choice.get_or_insert(StrategyChoice::Direct(Default::default()));
        if sequences.max_sequence_idle_microseconds == 0 {
            sequences.max_sequence_idle_microseconds = IDLE_MICROSECONDS;
        }
    }
    Ok(())
}

impl Settings {
    /// `folder` is the model's.
    pub fn new(config: &ModelConfig, folder: &Path) -> Result<Self> {
        support::check(config)?;
        let rows = usize::try_from(config.max_batch_size).context("max_batch_size is negative")?;
        let max_batch_size = Some(rows).filter(|&rows| rows > 0);
        let is_batched = max_batch_size.is_some();
        let inputs = config.input.iter().map(|it| {
            TensorSpec::new(&it.name, it.data_type(), &it.dims, is_batched)?.reshaped(&it.reshape)
        });
        let outputs = config.output.iter().map(|it| {
            TensorSpec::new(&it.name, it.data_type(), &it.dims, is_batched)?.reshaped(&it.reshape)
        });
        let sequences = config.sequence_batching.clone().unwrap_or_default();
        let controls = sequences.control_input.iter().map(|it| Control::new(it, is_batched));
        let states = sequences.state.iter().map(|it| State::new(it, is_batched, folder));
        let threads = config.parameters.get(THREADS).map(|it| it.string_value.parse());
        let settings = Self {
            max_batch_size,
            inputs: inputs.collect::<Result<_>>()?,
            outputs: outputs.collect::<Result<_>>()?,
            controls: controls.collect::<Result<_>>()?,
            states: states.collect::<Result<_>>()?,
            batching: Batching::new(config, rows)?,
            queue: QueuePolicy::new(config),
            threads: threads.transpose().context("INTRA_OP_THREAD_COUNT is not a count")?,
        };
        for (kind, tensors) in [("input", &settings.inputs), ("output", &settings.outputs)] {
            ensure!(!tensors.is_empty(), "it lists no {kind}");
            for (index, tensor) in tensors.iter().enumerate() {
                let is_new = tensors[..index].iter().all(|it| it.name() != tensor.name());
                ensure!(is_new, "it lists the {kind} {} twice", tensor.name());
            }
        }
        Ok(settings)
    }
}
