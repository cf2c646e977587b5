//! Qwen 2 and 3, the text model of Qwen3-VL, and MiMo, which is Qwen 2 with a multi-token prediction
//! layer.

use serde_json::{Value, json};

use super::{
    Architecture, Family,
    kit::{AttentionSpec, ExpertSizes, Experts, LlamaLike, Windows, with_keys},
};
use crate::{Result, config::Config, rope::RopeConfig};

pub(super) const QWEN2: Family = Family {
    model_type: "qwen2",
    architectures: &["Qwen2ForCausalLM"],
    defaults,
    read: |config| Ok(Box::new(read_qwen2(config)?)),
};

pub(super) const MIMO: Family = Family {
    model_type: "mimo",
    architectures: &["MiMoForCausalLM"],
    defaults,
    read: |config| {
        let mut model = read_qwen2(config)?;
        model.prediction_layers = Some("model.mtp_layers");
        Ok(Box::new(model))
    },
};

pub(super) const QWEN3: Family = Family {
    model_type: "qwen3",
    architectures: &["Qwen3ForCausalLM"],
    defaults: || {
        let mut defaults = defaults();
        defaults["head_dim"] = 128.into();
        defaults
    },
    read: |config| Ok(Box::new(read_qwen3(config, &upper_windows(config)?)?)),
};

pub(super) const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    architectures: &["Qwen3MoeForCausalLM"],
    defaults: || {
        let mut defaults = defaults();
        defaults["num_key_value_heads"] = 4.into();
        defaults["num_experts_per_tok"] = 8.into();
        defaults
    },
    read: read_qwen3_moe,
};

pub(super) const QWEN3_VL: Family = Family {
    model_type: "qwen3_vl_text",
    architectures: &["Qwen3VLTextModel"],
    defaults: || {
        let own = json!({"head_dim": 128, "max_position_embeddings": 128_000, "rope_theta": 5e5});
        with_keys(defaults(), own)
    },
    read: |config| Ok(Box::new(read_qwen3_vl(config)?)),
};

pub(super) const QWEN3_VL_MOE: Family = Family {
    model_type: "qwen3_vl_moe_text",
    architectures: &["Qwen3VLMoeTextModel"],
    defaults: || {
        let own = json!({
            "max_position_embeddings": 128_000, "rope_theta": 5e5, "num_key_value_heads": 16,
            "num_experts_per_tok": 4,
        });
        with_keys(defaults(), own)
    },
    read: |config| {
        let sizes = ExpertSizes::read(config, "moe_intermediate_size", "num_experts_per_tok")?;
        let experts = Experts::as_qwen(sizes);
        Ok(Box::new(read_qwen3_vl(config)?.with_experts(&experts, sparse_layers(config)?)))
    },
};

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096,
        "max_window_layers": 28, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
    })
}

fn read_qwen2(config: &Config) -> Result<LlamaLike> {
    let attention = AttentionSpec { qkv_bias: true, ..AttentionSpec::read(config)? };
    let rope = RopeConfig::read(config, attention.head_dim)?;
    LlamaLike::new(config, &attention, rope, &upper_windows(config)?)
}

fn read_qwen3(config: &Config, windows: &Windows) -> Result<LlamaLike> {
    let attention = AttentionSpec::read(config)?.with_declared_bias(config)?;
    let rope = RopeConfig::read(config, attention.head_dim)?;
    let mut model = LlamaLike::new(config, &attention, rope, windows)?;
    model.qk_norm = true;
    Ok(model)
}

fn read_qwen3_vl(config: &Config) -> Result<LlamaLike> {
    let attention = AttentionSpec::read(config)?.with_declared_bias(config)?;
    let rope = RopeConfig::read_multimodal(config, attention.head_dim)?;
    let mut model = LlamaLike::new(config, &attention, rope, &Windows::everywhere(config, None)?)?;
    model.qk_norm = true;
    Ok(model)
}

fn read_qwen3_moe(config: &Config) -> Result<Box<dyn Architecture>> {
    let sizes = ExpertSizes::read(config, "moe_intermediate_size", "num_experts_per_tok")?;
    let mut experts = Experts::as_qwen(sizes);
    experts.normalize = config.flag("norm_topk_prob")?;
    let windows = Windows::everywhere(config, window_size(config)?)?;
    Ok(Box::new(read_qwen3(config, &windows)?.with_experts(&experts, sparse_layers(config)?)))
}

/// Says whether a layer has experts.
pub(super) fn sparse_layers(config: &Config) -> Result<impl Fn(usize) -> bool> {
    let step = config.size("decoder_sparse_step")?.unwrap_or(1);
    let dense: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    Ok(move |layer: usize| (layer + 1).is_multiple_of(step) && !dense.contains(&layer))
}

/// Unless `layer_types` says otherwise, the layers from `max_window_layers` on have the window.
fn upper_windows(config: &Config) -> Result<Windows> {
    let first: usize = config.require("max_window_layers")?;
    Windows::listed(config, window_size(config)?, |layer| layer >= first)
}

fn window_size(config: &Config) -> Result<Option<usize>> {
    if config.flag("use_sliding_window")? { config.size("sliding_window") } else { Ok(None) }
}
