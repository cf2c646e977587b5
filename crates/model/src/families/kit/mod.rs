//! The parts that families build their blocks from.

mod attention;
mod decoder;
mod deepseek_like;
mod experts;
mod latent;
mod llama_like;
mod module;
mod prediction;
mod recurrent;
mod windows;

use serde_json::Value;

pub(super) use self::{
    attention::AttentionSpec,
    deepseek_like::DeepSeekLike,
    experts::{ExpertLayout, ExpertSizes, Experts, expert_count},
    latent::LatentSpec,
    module::MLP_PROJECTIONS,
    recurrent::{RecurrentSizes, require_attention},
    windows::{Windows, layer_types},
};
pub(crate) use self::{
    decoder::build_decoder,
    llama_like::LlamaLike,
    module::Module,
    prediction::{PredictionLayer, PredictionStyle},
};
use crate::{Activation, Result, config::Config};

/// The activation that `key` names, or `default` if it is unset.
pub(super) fn activation(config: &Config, key: &str, default: Activation) -> Result<Activation> {
    match config.get::<String>(key)?.as_deref() {
        None => Ok(default),
        Some("silu" | "swish") => Ok(Activation::Silu),
        Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Ok(Activation::GeluTanh),
        Some(other) => {
            let remedy = "only silu and gelu_pytorch_tanh are";
            Err(config.unsupported(format!("`{key}` {other:?}"), remedy))
        }
    }
}

/// A related family's `defaults`, with the keys of `own` added or replaced.
pub(super) fn with_keys(mut defaults: Value, own: Value) -> Value {
    for (key, value) in own.as_object().into_iter().flatten() {
        defaults[key] = value.clone();
    }
    defaults
}
