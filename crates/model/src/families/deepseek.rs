//! DeepSeek V3 and R1, Kimi K2, which has the same layers, and V3.2, whose attention is sparse.

use serde_json::{Value, json};

use super::{
    Architecture, Family,
    kit::{DeepSeekLike, LatentSpec, with_keys},
};
use crate::{Op, Result, config::Config};

pub(super) const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    architectures: &["DeepseekV3ForCausalLM"],
    defaults,
    read: |config| with_latents(config, LatentSpec::read(config)?),
};

pub(super) const KIMI_K2: Family = Family { model_type: "kimi_k2", ..DEEPSEEK_V3 };

pub(super) const DEEPSEEK_V32: Family = Family {
    model_type: "deepseek_v32",
    architectures: &["DeepseekV32ForCausalLM"],
    defaults: || {
        let own = json!({
            "max_position_embeddings": 163_840, "index_topk": 2048, "index_head_dim": 128,
            "index_n_heads": 64,
        });
        with_keys(defaults(), own)
    },
    read: |config| with_latents(config, LatentSpec::read_sparse(config)?),
};

pub(super) fn defaults() -> Value {
    json!({
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        "rope_interleave": true, "eos_token_id": 1, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
        "routed_scaling_factor": 2.5,
    })
}

pub(super) fn with_latents(config: &Config, spec: LatentSpec) -> Result<Box<dyn Architecture>> {
    let model = DeepSeekLike::read(config, spec.rope.clone(), move |module, cache_layer| {
        spec.take(module, cache_layer).map(Op::Latent)
    });
    Ok(Box::new(model?))
}
