//! The kinds of RoPE scaling.

use std::f64::consts::TAU;

use serde_json::json;

use crate::{Result, Rope, config::Fields};

/// The frequencies before any scaling.
pub(super) struct Base {
    theta: f64,
    /// How many dimensions of a head turn.
    dims: usize,
}

impl Base {
    pub fn new(theta: f64, dims: usize) -> Self {
        Self { theta, dims }
    }

    /// Builds the frequencies from each pair's index and its positions a radian.
    fn map(&self, magnitude: f64, frequency: impl Fn(f32, f32) -> f32) -> Rope {
        let inv_freq = (0..self.dims / 2).map(|pair| {
            let exponent = (2 * pair) as f32 / self.dims as f32;
            frequency(pair as f32, f64::from(self.theta as f32).powf(exponent.into()) as f32)
        });
        Rope { inv_freq: inv_freq.collect(), magnitude: magnitude as f32 }
    }

    pub fn plain(&self) -> Rope {
        self.map(1.0, |_, period| 1.0 / period)
    }

    pub fn linear(&self, params: &Fields) -> Result<Rope> {
        let factor = params.required_positive("factor")? as f32;
        Ok(self.map(1.0, |_, period| 1.0 / period / factor))
    }

    /// Slows long waves by the factor, keeps short ones, and blends those between.
    pub fn llama3(&self, params: &Fields, original: f64) -> Result<Rope> {
        let factor = params.required_positive("factor")? as f32;
        let low = params.required_positive("low_freq_factor")?;
        let high = params.required_positive("high_freq_factor")?;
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
    pub fn yarn(&self, params: &Fields, factor: f64, original: f64) -> Result<Rope> {
        let dim = self.dims as f64;
        let pair_making =
            |turns: f64| dim * (original / (turns * TAU)).ln() / (2.0 * self.theta.ln());
        let mut low = pair_making(nonzero(params, "beta_fast")?.unwrap_or(32.0));
        let mut high = pair_making(nonzero(params, "beta_slow")?.unwrap_or(1.0));
        if params.clone().with_defaults(json!({"truncate": true})).flag("truncate")? {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(dim - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        Ok(self.map(yarn_magnitude(params, factor)?, |pair, period| {
            let kept = 1.0 - ((pair - low as f32) / span as f32).clamp(0.0, 1.0);
            1.0 / (factor as f32 * period) * (1.0 - kept) + 1.0 / period * kept
        }))
    }

    /// Turns only the fastest `share` of the pairs, as fast as they would turn among all.
    pub fn proportional(&self, params: &Fields, share: f64) -> Result<Rope> {
        let factor = params.positive("factor")?.unwrap_or(1.0) as f32;
        let turning = (share * self.dims as f64 / 2.0).floor() as f32;
        Ok(self.map(1.0, |pair, period| if pair < turning { 1.0 / period / factor } else { 0.0 }))
    }

    /// Slows each pair by its own entry of the list `key`, and sharpens attention.
    pub fn longrope(&self, params: &Fields, key: &str, factor: f64, original: f64) -> Result<Rope> {
        let (divisors, pairs) = (params.require::<Vec<f32>>(key)?, self.dims / 2);
        if divisors.len() != pairs || !divisors.iter().all(|&x| x > 0.0 && x.is_normal()) {
            return Err(params.invalid(format!("`{key}` must list {pairs} numbers above 0")));
        }
        let derived = (1.0 + factor.max(1.0).ln() / original.max(2.0).ln()).sqrt();
        let magnitude = params.positive("attention_factor")?.unwrap_or(derived);
        Ok(self.map(magnitude, |pair, period| 1.0 / (divisors[pair as usize] * period)))
    }
}

pub(super) fn yarn_scale(factor: f64, mscale: f64) -> f64 {
    0.1 * mscale * factor.max(1.0).ln() + 1.0
}

fn yarn_magnitude(params: &Fields, factor: f64) -> Result<f64> {
    let scale = |mscale| yarn_scale(factor, mscale);
    let derived = match (nonzero(params, "mscale")?, nonzero(params, "mscale_all_dim")?) {
        (Some(mscale), Some(all_dim)) => scale(mscale) / scale(all_dim),
        _ => scale(1.0),
    };
    Ok(params.positive("attention_factor")?.unwrap_or(derived))
}

/// `transformers` reads a zero in these options as unset.
fn nonzero(params: &Fields, key: &str) -> Result<Option<f64>> {
    Ok(params.number(key, "at least 0", |x| x >= 0.0)?.filter(|&x| x != 0.0))
}
