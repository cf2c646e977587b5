//! Llama 2 and 3, and the many models that share their layout.

use serde_json::{Value, json};

use super::{
    Family,
    kit::{AttentionSpec, LlamaLike, Windows},
};
use crate::{Result, config::Config, rope::RopeConfig};

pub(super) const LLAMA: Family = Family {
    model_type: "llama",
    architectures: &["LlamaForCausalLM"],
    defaults,
    read: |config| Ok(Box::new(read(config)?)),
};

pub(super) fn defaults() -> Value {
    json!({
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "eos_token_id": 2,
    })
}

pub(super) fn read(config: &Config) -> Result<LlamaLike> {
    let attention = AttentionSpec::read(config)?.with_declared_bias(config)?;
    let rope = RopeConfig::read(config, attention.head_dim)?;
    let windows = Windows::none(config, &rope)?;
    let mut model = LlamaLike::new(config, &attention, rope, &windows)?;
    model.mlp_bias = config.flag("mlp_bias")?;
    Ok(model)
}
