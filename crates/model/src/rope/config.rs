//! Finds the RoPE parameters in a config, in its old and new spellings.

use std::sync::Arc;

use serde_json::Value;

use super::scaling::{Base, yarn_scale};
use crate::{
    QueryScaling, Result, Rope,
    config::{Config, Fields},
};

const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";
const PARTIAL: &str = "partial_rotary_factor";
const QUERY_BETA: &str = "llama_4_scaling_beta";

/// The keys that are read, or that say nothing of the arithmetic.
const KNOWN_KEYS: [&str; 19] = [
    "rope_type",
    "type",
    "rope_theta",
    PARTIAL,
    "factor",
    ORIGINAL_POSITIONS,
    "max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "finetuned",
    "short_factor",
    "long_factor",
    QUERY_BETA,
];

#[derive(Clone)]
pub(crate) struct RopeConfig {
    pub rope: Arc<Rope>,
    /// The declared context, or what the kind of scaling makes of it.
    pub max_positions: usize,
    /// Names a choice of frequencies that depends on the context limit.
    pub numerics: Option<&'static str>,
}

/// Some families have other parameters for layers with a window than for those without.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LayerType {
    Full,
    Sliding,
}

impl RopeConfig {
    /// For a family that has one RoPE, which turns whole heads.
    pub fn read(config: &Config, head_dim: usize) -> Result<Self> {
        let params = params(config)?;
        refuse_partial(config, &params)?;
        Self::scale(config, &params, Base::new(theta(config, &params, "rope_theta")?, head_dim))
    }

    /// For a family in which `partial_rotary_factor` is the share of a head that turns.
    pub fn read_partial(config: &Config, head_dim: usize) -> Result<Self> {
        Self::partial(config, &params(config)?, head_dim)
    }

    /// The same for a family whose positions have a time, a row and a column. In text these three
    /// are equal, so it does not matter which dimensions follow which.
    pub fn read_multimodal(config: &Config, head_dim: usize) -> Result<Self> {
        let params = params(config)?.without("mrope_section").without("mrope_interleaved");
        Self::partial(config, &params, head_dim)
    }

    /// How many pairs of such a family follow each axis, if its config says.
    pub fn mrope_sections(config: &Config) -> Result<Option<[usize; 3]>> {
        params(config)?.get("mrope_section")
    }

    /// For a family in which `rotary_dim`, if it is set, counts the dimensions that turn.
    pub fn read_rotary_dim(config: &Config, head_dim: usize) -> Result<Self> {
        let Some(dims) = config.size("rotary_dim")? else {
            return Self::read_partial(config, head_dim);
        };
        if dims > head_dim || !dims.is_multiple_of(2) {
            let problem = format!("`rotary_dim` is {dims} but must be even and at most {head_dim}");
            return Err(config.invalid(problem));
        }
        let params = params(config)?;
        Self::scale(config, &params, Base::new(theta(config, &params, "rope_theta")?, dims))
    }

    fn partial(config: &Config, params: &Fields, head_dim: usize) -> Result<Self> {
        let dims = (head_dim as f64 * partial_factor(config, params)?) as usize;
        if dims == 0 || !dims.is_multiple_of(2) {
            let problem = format!("`{PARTIAL}` must turn an even number of dimensions, not {dims}");
            return Err(config.invalid(problem));
        }
        Self::scale(config, params, Base::new(theta(config, params, "rope_theta")?, dims))
    }

    /// For a family that has parameters for each type of layer. Older configs give a base under
    /// `theta_key`, and scaling that applies to full layers alone.
    pub fn read_for(
        layer_type: LayerType,
        config: &Config,
        theta_key: &str,
        head_dim: usize,
    ) -> Result<Self> {
        let by_type = |x: &Fields| x.has("full_attention") || x.has("sliding_attention");
        let (all, scaling) = match config.object("rope_scaling")? {
            Some(all) if by_type(&all) => (Some(all), None),
            scaling => (config.object("rope_parameters")?, scaling),
        };
        let or_empty = |fields: Option<Fields>| fields.unwrap_or_else(|| config.empty());
        let (all, scaling) = (or_empty(all), or_empty(scaling));
        let params = match layer_type {
            LayerType::Sliding => or_empty(all.object("sliding_attention")?),
            LayerType::Full if by_type(&all) => {
                overlay(or_empty(all.object("full_attention")?), scaling)
            }
            LayerType::Full => overlay(all.clone(), scaling),
        };
        // A base that is given for no type in particular is the new spelling of `rope_theta`.
        let shared = theta_key == "rope_theta" && !params.has(theta_key);
        let theta = theta(config, if shared { &all } else { &params }, theta_key)?;
        if kind(&params)? != "proportional" {
            refuse_partial(config, &params)?;
        }
        Self::scale(config, &params, Base::new(theta, head_dim))
    }

    /// Ministral 3 keeps the scaling of its queries among the RoPE parameters.
    pub fn query_scaling(config: &Config) -> Result<Option<QueryScaling>> {
        let params = params(config)?;
        let beta = params.number(QUERY_BETA, "at least 0", |x| x >= 0.0)?.filter(|&x| x > 0.0);
        let period = original_positions(config, &params)?.ceil() as u32;
        Ok(beta.map(|beta| QueryScaling { beta: beta as f32, period }))
    }

    /// What latent attention multiplies its scale by. Only part of its heads turns, so YaRN's
    /// `mscale_all_dim` cannot be left to the RoPE's magnitude.
    pub fn sharpening(config: &Config) -> Result<f64> {
        let params = params(config)?;
        match params.number("mscale_all_dim", "at least 0", |x| x >= 0.0)? {
            Some(mscale) if kind(&params)? != "default" => {
                Ok(yarn_scale(params.required_positive("factor")?, mscale).powi(2))
            }
            _ => Ok(1.0),
        }
    }

    fn scale(config: &Config, params: &Fields, base: Base) -> Result<Self> {
        let (declared, original) = (config.declared_positions, original_positions(config, params)?);
        let factor = || Ok(params.positive("factor")?.unwrap_or(declared as f64 / original));
        let (mut max_positions, mut numerics) = (declared, None);
        let rope = match kind(params)?.as_str() {
            "default" => base.plain(),
            "linear" => base.linear(params)?,
            "llama3" => base.llama3(params, original)?,
            "proportional" => base.proportional(params, partial_factor(config, params)?)?,
            // Early Phi-3 configs call LongRoPE `su` or `yarn`.
            "yarn" if !params.has("long_factor") => {
                max_positions = declared.max((factor()? * original) as u32 as usize);
                base.yarn(params, factor()?, original)?
            }
            // `transformers` switches factors when a batch outgrows the original context, which
            // would make a token depend on its neighbours. Here the context limit decides once.
            "longrope" | "su" | "yarn" => {
                let long = config.context_limit.unwrap_or(declared) as f64 > original;
                max_positions = if long { declared } else { declared.min(original as usize) };
                numerics = Some(if long { "rope-long" } else { "rope-short" });
                let key = if long { "long_factor" } else { "short_factor" };
                base.longrope(params, key, factor()?, original)?
            }
            other => {
                let remedy = "only default, linear, llama3, yarn, longrope and proportional are";
                return Err(params.unsupported(format!("`rope_type` {other:?}"), remedy));
            }
        };
        check_other_keys(params)?;
        Ok(Self { rope: Arc::new(rope), max_positions, numerics })
    }
}

fn params(config: &Config) -> Result<Fields> {
    let params = config.object("rope_scaling")?.or(config.object("rope_parameters")?);
    Ok(params.unwrap_or_else(|| config.empty()))
}

/// `scaling` may spell its kind `type`, which a `rope_type` of `params` must not hide.
fn overlay(params: Fields, scaling: Fields) -> Fields {
    if scaling.has("type") { params.without("rope_type") } else { params }.updated(scaling)
}

fn kind(params: &Fields) -> Result<String> {
    Ok(params.get("rope_type")?.or(params.get("type")?).unwrap_or_else(|| "default".into()))
}

/// The base that `params` give, or else the config's `key`.
fn theta(config: &Config, params: &Fields, key: &str) -> Result<f64> {
    let read = |fields: &Fields, key| fields.number(key, "above 1", |x| x > 1.0);
    match read(params, "rope_theta")?.or(read(config, key)?) {
        Some(theta) => Ok(theta),
        None => config.required_positive(key),
    }
}

/// The context that the model had before its RoPE was scaled.
fn original_positions(config: &Config, params: &Fields) -> Result<f64> {
    let original = config.positive(ORIGINAL_POSITIONS)?.or(params.positive(ORIGINAL_POSITIONS)?);
    Ok(original.unwrap_or(config.declared_positions as f64))
}

fn partial_factor(config: &Config, params: &Fields) -> Result<f64> {
    let read =
        |fields: &Fields| fields.number(PARTIAL, "from 0 to 1", |x| (0.0..=1.0).contains(&x));
    Ok(read(params)?.or(read(config)?).unwrap_or(1.0))
}

fn refuse_partial(config: &Config, params: &Fields) -> Result<()> {
    match partial_factor(config, params)? {
        1.0 => Ok(()),
        share => {
            let what = format!("`{PARTIAL}` {share} in a {} model", config.model_type);
            Err(config.unsupported(what, "only 1 is"))
        }
    }
}

/// A list or an object describes a kind of RoPE that is not applied here. A plain value is a hint
/// for some other server, which `transformers` ignores too.
fn check_other_keys(params: &Fields) -> Result<()> {
    for key in params.keys().filter(|key| !KNOWN_KEYS.contains(key)) {
        if let Some(Value::Array(_) | Value::Object(_)) = params.get(key)? {
            let what = format!("the RoPE option `{key}`");
            return Err(params.unsupported(what, "use a checkpoint without it"));
        }
        tracing::warn!("ignoring the RoPE option `{key}`, as `transformers` does");
    }
    Ok(())
}
