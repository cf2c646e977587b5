//! Mistral, Mixtral and the Ministrals: Llama with sliding windows and no biases.

use serde_json::{Value, json};

use super::{
    Architecture, Family,
    kit::{AttentionSpec, ExpertLayout, Experts, LlamaLike, Windows},
};
use crate::{Result, config::Config, rope::RopeConfig};

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    architectures: &["MistralForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096,
            "rms_norm_eps": 1e-6, "rope_theta": 1e4, "eos_token_id": 2,
        })
    },
    read: |config| {
        let windows = Windows::listed(config, config.size("sliding_window")?, |_| true)?;
        Ok(Box::new(read(config, &windows)?))
    },
};

/// Mistral with a window in only some layers.
pub(super) const MINISTRAL: Family = Family {
    model_type: "ministral",
    architectures: &["MinistralForCausalLM", "MistralForCausalLM"],
    ..MISTRAL
};

pub(super) const MINISTRAL3: Family = Family {
    model_type: "ministral3",
    architectures: &["Ministral3ForCausalLM"],
    defaults: ministral3_defaults,
    read: read_ministral3,
};

pub(super) const MIXTRAL: Family = Family {
    model_type: "mixtral",
    architectures: &["MixtralForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "num_key_value_heads": 8, "num_experts_per_tok": 2,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "eos_token_id": 2,
        })
    },
    read: read_mixtral,
};

fn read(config: &Config, windows: &Windows) -> Result<LlamaLike> {
    let attention = AttentionSpec::read(config)?;
    LlamaLike::new(config, &attention, RopeConfig::read(config, attention.head_dim)?, windows)
}

fn read_mixtral(config: &Config) -> Result<Box<dyn Architecture>> {
    let layouts = [ExpertLayout::AS_MIXTRAL, ExpertLayout::FUSED_IN_MLP];
    let experts = Experts::read(config, "intermediate_size", "num_experts_per_tok", layouts)?;
    let windows = Windows::everywhere(config, config.size("sliding_window")?)?;
    Ok(Box::new(read(config, &windows)?.with_experts(&experts, |_| true)))
}

fn ministral3_defaults() -> Value {
    json!({
        "max_position_embeddings": 262_144, "num_key_value_heads": 8, "head_dim": 128,
        "rms_norm_eps": 1e-5, "rope_theta": 1e4, "eos_token_id": 2,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
            "original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1,
        },
    })
}

/// Its queries grow with the position, beyond the context that it was first trained for.
fn read_ministral3(config: &Config) -> Result<Box<dyn Architecture>> {
    let query_scaling = RopeConfig::query_scaling(config)?;
    let mut model = read(config, &Windows::everywhere(config, config.size("sliding_window")?)?)?;
    model.layers.iter_mut().for_each(|layer| layer.attention.query_scaling = query_scaling);
    Ok(Box::new(model))
}
