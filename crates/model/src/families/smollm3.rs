//! SmolLM3: Llama with no position embedding in some layers.

use serde_json::json;

use super::{
    Architecture, Family,
    kit::{AttentionSpec, LlamaLike, Windows},
};
use crate::{Result, config::Config, rope::RopeConfig};

pub(super) const SMOLLM3: Family = Family {
    model_type: "smollm3",
    architectures: &["SmolLM3ForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 32_768, "num_key_value_heads": 4, "rms_norm_eps": 1e-6,
            "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": true,
            "eos_token_id": 128_001,
        })
    },
    read,
};

fn read(config: &Config) -> Result<Box<dyn Architecture>> {
    let has_rope = layers_with_rope(config)?;
    let slides = config.flag("use_sliding_window")?;
    let windows = Windows::listed(config, config.size("sliding_window")?, |layer| {
        slides && !has_rope[layer]
    })?;
    let attention = AttentionSpec::read(config)?.with_declared_bias(config)?;
    let rope = RopeConfig::read(config, attention.head_dim)?;
    let mut model = LlamaLike::new(config, &attention, rope, &windows)?;
    model.mlp_bias = config.flag("mlp_bias")?;
    for (layer, _) in model.layers.iter_mut().zip(has_rope).filter(|(_, has_rope)| !has_rope) {
        layer.attention.rope = None;
    }
    Ok(Box::new(model))
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that does have RoPE.
fn layers_with_rope(config: &Config) -> Result<Vec<bool>> {
    let count = config.num_layers;
    let Some(listed) = config.get::<Vec<u8>>("no_rope_layers")? else {
        let interval = config.required_size("no_rope_layer_interval")?;
        return Ok((1..=count).map(|number| !number.is_multiple_of(interval)).collect());
    };
    if listed.len() < count {
        let problem = format!("`no_rope_layers` lists {} of {count} layers", listed.len());
        return Err(config.invalid(problem));
    }
    Ok(listed.into_iter().map(|flag| flag != 0).collect())
}
