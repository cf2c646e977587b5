//! OLMo 3: norms after each op and none before, and queries and keys normed over all heads.

use serde_json::json;

use super::{
    Architecture, Family,
    kit::{AttentionSpec, Module, Windows, activation},
};
use crate::{
    Activation, Block, Branch, HeadNorm, Op, Result,
    config::Config,
    rope::{LayerType, RopeConfig},
};

pub(super) const OLMO3: Family = Family {
    model_type: "olmo3",
    architectures: &["Olmo3ForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 2048, "sliding_window": 4096, "rms_norm_eps": 1e-5,
            "rope_theta": 5e5, "eos_token_id": 50_279,
        })
    },
    read,
};

/// Every fourth layer has no window.
const FULL_LAYER_PERIOD: usize = 4;

struct Olmo3 {
    attention: AttentionSpec,
    full_rope: RopeConfig,
    sliding_rope: RopeConfig,
    windows: Windows,
    inner: usize,
    activation: Activation,
}

fn read(config: &Config) -> Result<Box<dyn Architecture>> {
    let attention = AttentionSpec::read(config)?.with_declared_bias(config)?;
    let rope = |layers| RopeConfig::read_for(layers, config, "rope_theta", attention.head_dim);
    Ok(Box::new(Olmo3 {
        full_rope: rope(LayerType::Full)?,
        sliding_rope: rope(LayerType::Sliding)?,
        attention,
        windows: Windows::periodic(config, FULL_LAYER_PERIOD)?,
        inner: config.required_size("intermediate_size")?,
        activation: activation(config, "hidden_act", Activation::Silu)?,
    }))
}

impl Architecture for Olmo3 {
    fn rope(&self) -> Option<&RopeConfig> {
        Some(&self.full_rope)
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>> {
        let rope = if self.windows.slides(index) { &self.sliding_rope } else { &self.full_rope };
        let spec = self.attention.for_layer(self.windows.of(index, &self.full_rope), &rope.rope);
        let module = layer.child("self_attn");
        let norm = |name, width| module.norm_of(name, width).map(HeadNorm::AllHeads);
        let qk_norms = (norm("q_norm", spec.query_width())?, norm("k_norm", spec.kv_width())?);
        let attention = Op::Attention(spec.take(&module, index, Some(qk_norms))?);
        let mlp = Op::Mlp(layer.child("mlp").mlp(self.inner, self.activation, false)?);

        let branches = [
            Branch::before(attention, layer.norm("post_attention_layernorm")?),
            Branch::before(mlp, layer.norm("post_feedforward_layernorm")?),
        ];
        Ok(branches.map(|branch| Block::new(index, branch)).into())
    }
}
