//! Granite: Llama with multipliers for embeddings, attention, residuals and logits.

use super::{
    Family,
    kit::{ExpertLayout, Experts, LlamaLike},
    llama,
};
use crate::{Result, config::Config};

pub(super) const GRANITE: Family = Family {
    model_type: "granite",
    architectures: &["GraniteForCausalLM"],
    defaults: llama::defaults,
    read: |config| Ok(Box::new(read(config)?)),
};

pub(super) const GRANITE_MOE: Family = Family {
    model_type: "granitemoe",
    architectures: &["GraniteMoeForCausalLM"],
    defaults: || {
        let mut defaults = llama::defaults();
        defaults["num_experts_per_tok"] = 2.into();
        defaults
    },
    read: |config| {
        // Its softmax is over the chosen experts alone, which is the same as normalizing.
        let experts = Experts::read(config, "intermediate_size", "num_experts_per_tok", LAYOUTS)?;
        Ok(Box::new(read(config)?.with_experts(&experts, |_| true)))
    },
};

const LAYOUTS: [ExpertLayout; 2] = [
    ExpertLayout::Fused {
        router: "block_sparse_moe.router.layer",
        gate_up: "block_sparse_moe.input_linear.weight",
        down: "block_sparse_moe.output_linear.weight",
    },
    ExpertLayout::Fused {
        router: "block_sparse_moe.router",
        gate_up: "block_sparse_moe.experts.gate_up_proj",
        down: "block_sparse_moe.experts.down_proj",
    },
];

fn read(config: &Config) -> Result<LlamaLike> {
    let multiplier = |key| {
        let invertible = |x: f64| x > 0.0 && (x as f32).is_normal();
        config.number(key, "above 0", invertible).map(|x| x.unwrap_or(1.0))
    };
    let mut model = llama::read(config)?;
    model.embedding_scale = multiplier("embedding_multiplier")? as f32;
    model.branch_scale = multiplier("residual_multiplier")? as f32;
    model.logit_scale = multiplier("logits_scaling")?.recip() as f32;
    let attention_scale = multiplier("attention_multiplier")? as f32;
    model.layers.iter_mut().for_each(|layer| layer.attention.scale = attention_scale);
    Ok(model)
}
