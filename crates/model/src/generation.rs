//! What a model's authors chose for requests that do not choose for themselves.

use baton_core::{STOP_TOKENS_MAX, SamplingParams, TokenId};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    ModelError, Result,
    config::{Config, Fields},
};

/// Keys that change what `transformers` generates and that Baton lacks, each with its neutral value.
const UNSUPPORTED: &[(&str, f64)] = &[
    ("num_beams", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_length", 0.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("guidance_scale", 1.0),
    ("penalty_alpha", 0.0),
];
/// The same for keys that have no neutral value.
const UNSUPPORTED_IF_SET: &[&str] = &[
    "top_h",
    "sequence_bias",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
    "watermarking_config",
];

#[derive(Clone, Debug, PartialEq)]
pub struct GenerationDefaults {
    /// The model's temperature, `top_k`, `top_p`, `min_p`, repetition penalty and suppressed tokens over
    /// [`SamplingParams::default`]. `"do_sample": false` makes the temperature zero.
    pub sampling: SamplingParams,
    /// The tokens that end an answer: ascending, distinct and inside the vocabulary.
    pub stop_tokens: Vec<TokenId>,
    pub stop_strings: Vec<String>,
    /// `min_new_tokens`
    pub min_tokens: u32,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one value of the right type or a list of them")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl GenerationDefaults {
    /// Older checkpoints have no `generation_config.json` and keep these keys in `config.json`.
    pub(crate) fn read(
        generation: Option<&Fields>,
        config_file: &Fields,
        config: &Config,
    ) -> Result<Self> {
        let fields = generation.unwrap_or(config_file);
        let stops = [fields, config_file].into_iter().find(|fields| fields.has("eos_token_id"));
        refuse_unsupported(fields)?;
        Ok(Self {
            sampling: sampling(fields, config.vocab_size)?,
            stop_tokens: stop_tokens(stops.unwrap_or(config), config.vocab_size)?,
            stop_strings: list(fields, "stop_strings")?,
            min_tokens: fields.get("min_new_tokens")?.unwrap_or(0),
        })
    }
}

fn refuse_unsupported(fields: &Fields) -> Result<()> {
    for &(key, neutral) in UNSUPPORTED {
        if fields.get::<f64>(key)?.is_some_and(|value| value != neutral) {
            return Err(unsupported(fields, key, ""));
        }
    }
    match UNSUPPORTED_IF_SET.iter().find(|key| fields.has(key)) {
        Some(key) => Err(unsupported(fields, key, "")),
        None => Ok(()),
    }
}

fn unsupported(fields: &Fields, key: &str, when: &str) -> ModelError {
    let remedy =
        format!(r#"to serve without it, add --override-generation-config '{{"{key}": null}}'"#);
    fields.unsupported(format!("`{key}`{when}"), remedy)
}

fn sampling(fields: &Fields, vocab_size: usize) -> Result<SamplingParams> {
    let base = SamplingParams::default();
    let or = |number: Option<f64>, default| number.map_or(default, |x| x as f32);
    let share = |key| fields.number(key, "from 0 to 1", |x| (0.0..=1.0).contains(&x));
    let temperature = match fields.get("do_sample")? {
        Some(false) => Some(0.0),
        _ => fields.number("temperature", "at least 0", |x| x >= 0.0)?,
    };
    // Both 0 and -1 are in use for "keep every token".
    let top_k = fields.number("top_k", "a whole number", |x| x >= -1.0 && x.fract() == 0.0)?;
    Ok(SamplingParams {
        temperature: or(temperature, base.temperature),
        top_k: top_k.map_or(base.top_k, |k| k as u32),
        top_p: or(share("top_p")?, base.top_p).max(f32::MIN_POSITIVE),
        min_p: or(share("min_p")?, base.min_p),
        repetition_penalty: or(fields.positive("repetition_penalty")?, base.repetition_penalty),
        suppress_tokens: in_vocabulary(suppressed(fields)?, vocab_size),
        begin_suppress_tokens: in_vocabulary(list(fields, "begin_suppress_tokens")?, vocab_size),
        ..base
    })
}

/// A bad word of one token is a suppressed token, except that `transformers` lets an answer end.
fn suppressed(fields: &Fields) -> Result<Vec<i64>> {
    let (mut ids, ends) = (list(fields, "suppress_tokens")?, list::<i64>(fields, "eos_token_id")?);
    for word in fields.get::<Vec<Vec<i64>>>("bad_words_ids")?.unwrap_or_default() {
        if word.len() > 1 {
            return Err(unsupported(fields, "bad_words_ids", " with a word of several tokens"));
        }
        ids.extend(word.into_iter().filter(|id| !ends.contains(id)));
    }
    Ok(ids)
}

fn stop_tokens(fields: &Fields, vocab_size: usize) -> Result<Vec<TokenId>> {
    let ids = in_vocabulary(list(fields, "eos_token_id")?, vocab_size);
    if ids.len() > STOP_TOKENS_MAX {
        return Err(fields.invalid(format!("`eos_token_id` may list {STOP_TOKENS_MAX} at most")));
    }
    Ok(ids)
}

fn list<T: DeserializeOwned>(fields: &Fields, key: &str) -> Result<Vec<T>> {
    Ok(match fields.get(key)? {
        None => Vec::new(),
        Some(OneOrMany::One(item)) => vec![item],
        Some(OneOrMany::Many(items)) => items,
    })
}

/// Ascending and distinct. An id outside the vocabulary is never sampled, so dropping it changes
/// nothing.
fn in_vocabulary(ids: Vec<i64>, vocab_size: usize) -> Vec<TokenId> {
    let vocabulary = 0..vocab_size as i64;
    let mut ids: Vec<_> =
        ids.into_iter().filter(|id| vocabulary.contains(id)).map(|id| id as TokenId).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}
