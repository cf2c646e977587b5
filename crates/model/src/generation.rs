//! What a model's authors chose for requests that do not choose for themselves.

use baton_core::{STOP_TOKENS_MAX, SamplingParams, TokenId};
use serde::Deserialize;

use crate::{
    Result,
    config::{Config, Fields},
};

#[derive(Clone, Debug, PartialEq)]
pub struct GenerationDefaults {
    /// The model's temperature, `top_k`, `top_p`, `min_p` and repetition penalty over
    /// [`SamplingParams::default`]. `"do_sample": false` makes the temperature zero.
    pub sampling: SamplingParams,
    /// The tokens that end an answer: ascending, distinct and inside the vocabulary.
    pub stop_tokens: Vec<TokenId>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Tokens {
    One(i64),
    Many(Vec<i64>),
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
        Ok(Self {
            sampling: sampling(fields)?,
            stop_tokens: stop_tokens(stops.unwrap_or(config), config.vocab_size)?,
        })
    }
}

fn sampling(fields: &Fields) -> Result<SamplingParams> {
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
        ..base
    })
}

fn stop_tokens(fields: &Fields, vocab_size: usize) -> Result<Vec<TokenId>> {
    let ids = match fields.get("eos_token_id")? {
        None => Vec::new(),
        Some(Tokens::One(id)) => vec![id],
        Some(Tokens::Many(ids)) => ids,
    };
    // An id outside the vocabulary is never sampled, so dropping it changes nothing.
    let vocabulary = 0..vocab_size as i64;
    let mut ids: Vec<_> =
        ids.into_iter().filter(|id| vocabulary.contains(id)).map(|id| id as TokenId).collect();
    ids.sort_unstable();
    ids.dedup();
    if ids.len() > STOP_TOKENS_MAX {
        return Err(fields.invalid(format!("`eos_token_id` may list {STOP_TOKENS_MAX} at most")));
    }
    Ok(ids)
}
