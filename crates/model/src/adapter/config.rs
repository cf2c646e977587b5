//! `adapter_config.json`: each module's rank and scale, and the features that are refused.

use std::path::Path;

use fancy_regex::Regex;
use serde_json::{Map, Value, json};

use crate::{Result, config::Fields, files};

const NOT_AN_ADAPTER: &str = "give the folder of a LoRA adapter that PEFT saved";
const MERGE: &str = "merge the adapter into its base and serve that";
/// Keys that are read, or that only say how the adapter was trained and which tensors it has. Any
/// other must be unset, so that a feature of a later PEFT is refused too.
const KNOWN_KEYS: [&str; 30] = [
    "alpha_pattern",
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_alpha",
    "lora_dropout",
    "lora_ga_config",
    "megatron_config",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "target_parameters",
    "task_type",
    "use_rslora",
];
/// The initializations that leave the base's weights as they are.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// Before this version, PEFT took the outputs of a stack of experts for its inputs.
const EXPERTS_TURNED_SINCE: [u32; 3] = [0, 19, 1];

pub(super) struct AdapterConfig {
    /// As the trainer named it.
    pub base: Option<String>,
    pub predates_turned_experts: bool,
    rank: ByModule,
    alpha: ByModule,
    is_rank_stabilized: bool,
    target_parameters: Vec<String>,
}

/// The first pattern that matches a module's name gives its value.
struct ByModule {
    patterns: Vec<(Regex, f64)>,
    default: f64,
}

impl AdapterConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(files::ADAPTER_CONFIG);
        let fields = Fields::parse(&path, &files::read_required(&path, NOT_AN_ADAPTER)?)?;
        refuse_features(&fields)?;
        let version = fields.get::<String>("peft_version")?.unwrap_or_default();
        let version = version.split('.').map_while(|part| part.parse::<u32>().ok());
        Ok(Self {
            base: fields.get("base_model_name_or_path")?,
            predates_turned_experts: version.lt(EXPERTS_TURNED_SINCE),
            rank: ByModule::read(&fields, "r", "rank_pattern")?,
            alpha: ByModule::read(&fields, "lora_alpha", "alpha_pattern")?,
            is_rank_stabilized: fields.flag("use_rslora")?,
            target_parameters: fields.get("target_parameters")?.unwrap_or_default(),
        })
    }

    /// `key` is a module or a parameter, as the trained model names it.
    pub fn rank_and_scale(&self, key: &str) -> (usize, f32) {
        let rank = self.rank.of(key);
        let divisor = if self.is_rank_stabilized { rank.sqrt() } else { rank };
        (rank as usize, (self.alpha.of(key) / divisor) as f32)
    }

    pub fn targets_parameter(&self, key: &str) -> bool {
        let is_whole = |before: &str| before.is_empty() || before.ends_with('.');
        self.target_parameters.iter().any(|it| key.strip_suffix(it.as_str()).is_some_and(is_whole))
    }
}

fn refuse_features(fields: &Fields) -> Result<()> {
    let refuse = |key: &str, value: &Value, remedy: &str| {
        Err(fields.unsupported(format!("`{key}` = {value}"), remedy))
    };
    let kind: Value = fields.require("peft_type")?;
    if kind != "LORA" {
        return refuse("peft_type", &kind, "only LORA is");
    }
    let unset = [json!(null), json!(false), json!([]), json!({})];
    for key in fields.keys() {
        let value: Value = fields.get(key)?.unwrap_or_default();
        match (key, value.as_str()) {
            ("bias", Some(bias)) if bias != "none" => return refuse(key, &value, MERGE),
            ("task_type", Some(task)) if task != "CAUSAL_LM" => {
                return refuse(key, &value, "only CAUSAL_LM is");
            }
            ("init_lora_weights", Some(init)) if !PLAIN_INITS.contains(&init) => {
                let remedy = "it changes the base's weights, so save the adapter with \
                              `path_initial_model_for_weight_conversion`, or merge it";
                return refuse(key, &value, remedy);
            }
            _ if KNOWN_KEYS.contains(&key) || unset.contains(&value) => {}
            _ => return refuse(key, &value, MERGE),
        }
    }
    Ok(())
}

impl ByModule {
    fn read(fields: &Fields, key: &str, patterns_key: &str) -> Result<Self> {
        let pattern = |(pattern, value): (String, Value)| {
            let invalid = |problem| fields.invalid(format!("`{patterns_key}` {problem}"));
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|error| {
                invalid(format!("has {pattern:?}, which is no pattern: {error}"))
            })?;
            Ok((regex, value.as_f64().ok_or_else(|| invalid(format!("has {value} for a number")))?))
        };
        let patterns: Map<String, Value> = fields.get(patterns_key)?.unwrap_or_default();
        let patterns = patterns.into_iter().map(pattern).collect::<Result<_>>()?;
        Ok(Self { patterns, default: fields.require(key)? })
    }

    fn of(&self, name: &str) -> f64 {
        let found = self.patterns.iter().find(|(regex, _)| regex.is_match(name).unwrap_or(false));
        found.map_or(self.default, |&(_, value)| value)
    }
}
