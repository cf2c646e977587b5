//! GLM's mixtures of experts, which are DeepSeek's. GLM-4.5 to 4.7 have plain attention, 4.7 Flash
//! has latent attention, and GLM-5 has sparse attention.

use serde_json::{Value, json};

use super::{
    Architecture, Family,
    deepseek::{self, with_latents},
    kit::{AttentionSpec, DeepSeekLike, LatentSpec, with_keys},
};
use crate::{HeadNorm, Op, Result, config::Config, rope::RopeConfig};

pub(super) const GLM4_MOE: Family = Family {
    model_type: "glm4_moe",
    architectures: &["Glm4MoeForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
            "partial_rotary_factor": 0.5, "num_key_value_heads": 8, "first_k_dense_replace": 1,
            "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8,
            "norm_topk_prob": true, "routed_scaling_factor": 1.0,
        })
    },
    read: read_glm4_moe,
};

pub(super) const GLM4_MOE_LITE: Family = Family {
    model_type: "glm4_moe_lite",
    architectures: &["Glm4MoeLiteForCausalLM"],
    defaults: || {
        let own = json!({
            "q_lora_rank": 768, "first_k_dense_replace": 1, "n_routed_experts": 64,
            "num_experts_per_tok": 4, "routed_scaling_factor": 1.8,
        });
        with_keys(latent_defaults(), own)
    },
    read: |config| with_latents(config, LatentSpec::read(config)?),
};

pub(super) const GLM_MOE_DSA: Family = Family {
    model_type: "glm_moe_dsa",
    architectures: &["GlmMoeDsaForCausalLM"],
    defaults: || {
        let own = json!({
            "q_lora_rank": 2048, "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32,
            "indexer_rope_interleave": true,
        });
        with_keys(latent_defaults(), own)
    },
    read: |config| with_latents(config, LatentSpec::read_sparse(config)?),
};

fn latent_defaults() -> Value {
    let own = json!({
        "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "qk_nope_head_dim": 192,
        "v_head_dim": 256, "n_group": 1, "topk_group": 1,
    });
    with_keys(deepseek::defaults(), own)
}

fn read_glm4_moe(config: &Config) -> Result<Box<dyn Architecture>> {
    let qkv_bias = config.flag("attention_bias")?;
    let spec = AttentionSpec { qkv_bias, ..AttentionSpec::read(config)? };
    let rope = RopeConfig::read_partial(config, spec.head_dim)?;
    let (spec, qk_norm) = (spec.for_layer(None, &rope.rope), config.flag("use_qk_norm")?);
    let model = DeepSeekLike::read(config, rope, move |module, cache_layer| {
        let norm = |name| module.norm_of(name, spec.head_dim).map(HeadNorm::EachHead);
        let qk_norms = if qk_norm { Some((norm("q_norm")?, norm("k_norm")?)) } else { None };
        spec.take(module, cache_layer, qk_norms).map(Op::Attention)
    });
    Ok(Box::new(model?))
}
