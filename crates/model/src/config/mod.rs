//! Reads `config.json` as `transformers` does, and refuses what would be run wrongly.

mod fields;

use std::ops::Deref;

use serde_json::Value;

pub(crate) use self::fields::Fields;
use crate::{Result, quant::Quantization};

/// Far above any real model; it keeps a damaged config from exhausting memory.
const LAYERS_MAX: usize = 4096;

/// A family uses the one that its defaults have.
const NORM_EPS_KEYS: [&str; 3] = ["rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"];

/// Options that change the arithmetic, each with the only value besides null that is supported.
const FIXED_OPTIONS: [(&str, Value); 6] = [
    ("quantization", Value::Null),
    ("attention_chunk_size", Value::Null),
    ("dual_chunk_attention_config", Value::Null),
    ("llama_4_scaling", Value::Null),
    ("rope_interleaved", Value::Bool(false)),
    ("is_causal", Value::Bool(true)),
];

/// The config of a text model, with what all families have in common already read. It derefs to
/// the text model's keys, with the family's defaults.
pub(crate) struct Config {
    fields: Fields,
    /// The family's name, for messages.
    pub model_type: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_layers: usize,
    /// Before any stretching by RoPE.
    pub declared_positions: usize,
    pub norm_eps: f32,
    pub tied_embeddings: bool,
    pub quantization: Option<Quantization>,
    /// The longest context that will be served, if that is less than the model's.
    pub context_limit: Option<usize>,
}

impl Config {
    /// Reads a text model's keys. `defaults` are its family's.
    pub fn new(fields: &Fields, model_type: &'static str, defaults: Value) -> Result<Self> {
        let eps_key = NORM_EPS_KEYS.into_iter().find(|key| defaults.get(key).is_some());
        let fields = fields.clone().with_defaults(defaults);
        for (key, supported) in FIXED_OPTIONS {
            fields.refuse_unless(key, &[supported])?;
        }
        let num_layers = match fields.listed_layers()? {
            Some(kinds) => kinds.len(),
            None => fields.required_size("num_hidden_layers")?,
        };
        if num_layers > LAYERS_MAX {
            return Err(fields.invalid(format!("`num_hidden_layers` must be at most {LAYERS_MAX}")));
        }
        Ok(Self {
            model_type,
            vocab_size: fields.required_size("vocab_size")?,
            hidden_size: fields.required_size("hidden_size")?,
            num_layers,
            declared_positions: fields.required_size("max_position_embeddings")?,
            norm_eps: fields.required_positive(eps_key.unwrap_or(NORM_EPS_KEYS[0]))? as f32,
            tied_embeddings: fields.flag("tie_word_embeddings")?,
            quantization: Quantization::read(&fields)?,
            context_limit: None,
            fields,
        })
    }

    /// For each layer, whether the list under `key` gives it the second of two `kinds`. A string
    /// stands for a list, with the first letter of each kind as a capital.
    pub fn layer_flags(&self, key: &str, kinds: [&str; 2]) -> Result<Option<Vec<bool>>> {
        let (listed, names) = match self.get::<Value>(key)? {
            None => return Ok(None),
            Some(Value::String(letters)) => (
                letters.chars().map(String::from).collect(),
                kinds.map(|kind| kind[..1].to_uppercase()),
            ),
            Some(_) => (self.require::<Vec<String>>(key)?, kinds.map(String::from)),
        };
        if listed.len() < self.num_layers || !listed.iter().all(|kind| names.contains(kind)) {
            let ([first, second], layers) = (names, self.num_layers);
            let problem = format!("`{key}` must give {first:?} or {second:?} for {layers} layers");
            return Err(self.invalid(problem));
        }
        Ok(Some(listed[..self.num_layers].iter().map(|kind| *kind == names[1]).collect()))
    }
}

impl Fields {
    /// The kind of each layer in a config like Nemotron-H's, where this list sets their number. As
    /// published it is a letter for each, and as `transformers` saves it a word.
    pub fn listed_layers(&self) -> Result<Option<Vec<String>>> {
        let pattern = self.get::<String>("hybrid_override_pattern")?;
        let letters = pattern.map(|pattern| pattern.chars().map(String::from).collect());
        Ok(self.get("layers_block_type")?.or(letters))
    }
}

impl Deref for Config {
    type Target = Fields;

    fn deref(&self) -> &Fields {
        &self.fields
    }
}
