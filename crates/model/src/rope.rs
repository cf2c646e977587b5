//! Rotary embeddings. Frequencies and angles round to float32 where `transformers` does, since a
//! last-place error in a frequency grows with the position.

use std::{f64::consts::TAU, ops::Range};

use crate::{ModelError, Rope, json::Fields};

const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";

/// Any other key would be a kind of scaling that is not applied here.
const KNOWN_KEYS: [&str; 15] = [
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    ORIGINAL_POSITIONS,
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "finetuned",
];

impl Rope {
    /// `[positions, head_dim]`: for each position the cosine of every pair, then the sine of every
    /// pair, with the magnitude applied. A position's row does not depend on the range asked for.
    pub fn table(&self, positions: Range<usize>) -> Vec<f32> {
        let pairs = self.inv_freq.len();
        let mut table = vec![0.0; positions.len() * 2 * pairs];
        for (position, row) in positions.zip(table.chunks_exact_mut(2 * pairs)) {
            for (pair, frequency) in self.inv_freq.iter().enumerate() {
                let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                row[pair] = cos as f32 * self.magnitude;
                row[pairs + pair] = sin as f32 * self.magnitude;
            }
        }
        table
    }
}

pub(crate) struct RopeConfig {
    pub rope: Rope,
    /// The declared context, or the longer one that YaRN stretches it to.
    pub max_positions: usize,
}

impl RopeConfig {
    pub fn read(
        config: &Fields,
        default_theta: f64,
        head_dim: usize,
        max_positions: usize,
    ) -> Result<Self, ModelError> {
        refuse_partial_rotary(config)?;
        let read_theta = |fields: &Fields| fields.number("rope_theta", "above 1", |x| x > 1.0);
        let theta = read_theta(config)?.unwrap_or(default_theta);
        let Some(params) = config.object("rope_scaling")?.or(config.object("rope_parameters")?)
        else {
            return Ok(Self { rope: Base { theta, head_dim }.plain(), max_positions });
        };
        refuse_partial_rotary(&params)?;
        let base = Base { theta: read_theta(&params)?.unwrap_or(theta), head_dim };
        let original = config.positive(ORIGINAL_POSITIONS)?;
        let original =
            original.or(params.positive(ORIGINAL_POSITIONS)?).unwrap_or(max_positions as f64);
        let kind: Option<String> = params.get("rope_type")?.or(params.get("type")?);
        let (rope, stretched) = match kind.as_deref().unwrap_or("default") {
            "default" => (base.plain(), 0.0),
            "linear" => (base.linear(&params)?, 0.0),
            "llama3" => (base.llama3(&params, original)?, 0.0),
            "yarn" => {
                let factor = params.positive("factor")?.unwrap_or(max_positions as f64 / original);
                (base.yarn(&params, factor, original)?, factor * original)
            }
            other => {
                let remedy = "only default, linear, llama3 and yarn are";
                return Err(params.unsupported(format!("`rope_type` {other:?}"), remedy));
            }
        };
        if let Some(key) = params.keys().find(|key| !KNOWN_KEYS.contains(key)) {
            let what = format!("the RoPE option `{key}`");
            return Err(params.unsupported(what, "use a checkpoint without it"));
        }
        Ok(Self { rope, max_positions: max_positions.max(stretched as u32 as usize) })
    }
}

fn refuse_partial_rotary(fields: &Fields) -> Result<(), ModelError> {
    match fields.get::<f64>("partial_rotary_factor")? {
        None | Some(1.0) => Ok(()),
        Some(share) => {
            Err(fields.unsupported(format!("`partial_rotary_factor` {share}"), "only 1 is"))
        }
    }
}

fn required(params: &Fields, key: &str) -> Result<f64, ModelError> {
    params.positive(key)?.ok_or_else(|| params.absent(key))
}

/// The frequencies before any scaling.
struct Base {
    theta: f64,
    head_dim: usize,
}

impl Base {
    /// Builds the frequencies from each pair's index and its positions a radian.
    fn map(&self, magnitude: f64, frequency: impl Fn(f32, f32) -> f32) -> Rope {
        let inv_freq = (0..self.head_dim / 2).map(|pair| {
            let exponent = (2 * pair) as f32 / self.head_dim as f32;
            frequency(pair as f32, f64::from(self.theta as f32).powf(exponent.into()) as f32)
        });
        Rope { inv_freq: inv_freq.collect(), magnitude: magnitude as f32 }
    }

    fn plain(&self) -> Rope {
        self.map(1.0, |_, period| 1.0 / period)
    }

    fn linear(&self, params: &Fields) -> Result<Rope, ModelError> {
        let factor = required(params, "factor")? as f32;
        Ok(self.map(1.0, |_, period| 1.0 / period / factor))
    }

    /// Slows long waves by the factor, keeps short ones, and blends those between.
    fn llama3(&self, params: &Fields, original: f64) -> Result<Rope, ModelError> {
        let factor = required(params, "factor")? as f32;
        let low = required(params, "low_freq_factor")?;
        let high = required(params, "high_freq_factor")?;
        if high <= low {
            return Err(params.invalid("`high_freq_factor` must be above `low_freq_factor`"));
        }
        Ok(self.map(1.0, |_, period| {
            let frequency = 1.0 / period;
            let wavelength = frequency.recip() * TAU as f32;
            if wavelength > (original / low) as f32 {
                frequency / factor
            } else if wavelength < (original / high) as f32 {
                frequency
            } else {
                let turns = wavelength.recip() * original as f32;
                let kept = (turns - low as f32) / (high - low) as f32;
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }))
    }

    /// Blends by how many turns a pair makes in the original context, and sharpens attention.
    fn yarn(&self, params: &Fields, factor: f64, original: f64) -> Result<Rope, ModelError> {
        let dim = self.head_dim as f64;
        let pair_making =
            |turns: f64| dim * (original / (turns * TAU)).ln() / (2.0 * self.theta.ln());
        let mut low = pair_making(nonzero(params, "beta_fast")?.unwrap_or(32.0));
        let mut high = pair_making(nonzero(params, "beta_slow")?.unwrap_or(1.0));
        if params.get_or_default("truncate", Some(true))?.unwrap_or(false) {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(dim - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        Ok(self.map(yarn_magnitude(params, factor)?, |pair, period| {
            let kept = 1.0 - ((pair - low as f32) / span as f32).clamp(0.0, 1.0);
            1.0 / (factor as f32 * period) * (1.0 - kept) + 1.0 / period * kept
        }))
    }
}

fn yarn_magnitude(params: &Fields, factor: f64) -> Result<f64, ModelError> {
    let scale = |mscale: f64| 0.1 * mscale * factor.max(1.0).ln() + 1.0;
    let derived = match (nonzero(params, "mscale")?, nonzero(params, "mscale_all_dim")?) {
        (Some(mscale), Some(all_dim)) => scale(mscale) / scale(all_dim),
        _ => scale(1.0),
    };
    Ok(params.positive("attention_factor")?.unwrap_or(derived))
}

/// `transformers` reads a zero in these options as unset.
fn nonzero(params: &Fields, key: &str) -> Result<Option<f64>, ModelError> {
    Ok(params.number(key, "at least 0", |x| x >= 0.0)?.filter(|&x| x != 0.0))
}
