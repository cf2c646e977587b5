//! MiniMax-M2: queries and keys normed over all heads, and experts that are chosen by a sigmoid.

use serde_json::json;

use super::{
    Architecture, Family,
    kit::{AttentionSpec, ExpertLayout, Experts, Module, activation},
};
use crate::{
    Activation, Block, Branch, Decoder, HeadNorm, Op, Result, Scoring, config::Config,
    rope::RopeConfig,
};

pub(super) const MINIMAX_M2: Family = Family {
    model_type: "minimax_m2",
    architectures: &["MiniMaxM2ForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 196_608, "rms_norm_eps": 1e-6, "rope_theta": 5e6,
            "num_key_value_heads": 8, "head_dim": 128, "num_experts_per_tok": 8,
            "eos_token_id": 200_020,
        })
    },
    read,
};

/// As it is published, and as `transformers` holds it.
const SCORE_BIASES: [&str; 2] =
    ["block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"];

struct MiniMaxM2 {
    attention: AttentionSpec,
    rope: RopeConfig,
    experts: Experts,
    activation: Activation,
}

fn read(config: &Config) -> Result<Box<dyn Architecture>> {
    config.refuse_unless("scoring_func", &[json!("sigmoid")])?;
    config.refuse_unless("qk_norm_type", &[json!("per_layer")])?;
    config.refuse_unless("sliding_window", &[])?;
    let attention = AttentionSpec::read(config)?;
    let rope = RopeConfig::read_rotary_dim(config, attention.head_dim)?;
    let layouts = [ExpertLayout::AS_MIXTRAL, ExpertLayout::FUSED_IN_MLP];
    Ok(Box::new(MiniMaxM2 {
        attention: attention.for_layer(None, &rope.rope),
        rope,
        experts: Experts::read(config, "intermediate_size", "num_experts_per_tok", layouts)?,
        activation: activation(config, "hidden_act", Activation::Silu)?,
    }))
}

impl Architecture for MiniMaxM2 {
    fn rope(&self) -> Option<&RopeConfig> {
        Some(&self.rope)
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>> {
        let (spec, module) = (&self.attention, layer.child("self_attn"));
        let norm = |name, width| module.norm_of(name, width).map(HeadNorm::AllHeads);
        let qk_norms = (norm("q_norm", spec.query_width())?, norm("k_norm", spec.kv_width())?);
        let attention = spec.take(&module, index, Some(qk_norms))?;

        let mut moe = self.experts.take(layer, self.activation)?;
        let name = SCORE_BIASES.into_iter().find(|name| layer.has(name)).unwrap_or(SCORE_BIASES[0]);
        moe.router.scoring = Scoring::Sigmoid { bias: layer.tensor(name, &[moe.experts.len()])? };

        let branches = [
            Branch::after(layer.norm("input_layernorm")?, Op::Attention(attention)),
            Branch::after(layer.norm("post_attention_layernorm")?, Op::Moe(moe)),
        ];
        Ok(branches.map(|branch| Block::new(index, branch)).into())
    }

    /// A checkpoint may have prediction layers after the last one. Their wiring is not published.
    fn adjust(&self, _decoder: &mut Decoder, model: &Module) -> Result<()> {
        let layers = (model.config.num_layers..).take(model.config.count("num_mtp_modules")?);
        layers
            .map(|index| format!("layers.{index}."))
            .take_while(|layer| model.checkpoint.has_prefix(&model.full_name(layer)))
            .for_each(|layer| model.discard(&layer));
        Ok(())
    }
}
