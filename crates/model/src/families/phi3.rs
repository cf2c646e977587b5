//! Phi-3 and Phi-4: Llama's layers with fused projections, and RoPE that may turn part of a head.

use serde_json::json;

use super::{
    Architecture, Family,
    kit::{AttentionSpec, Module, Windows, activation},
};
use crate::{Activation, Block, Branch, Mlp, Op, Result, config::Config, rope::RopeConfig};

pub(super) const PHI3: Family = Family {
    model_type: "phi3",
    architectures: &["Phi3ForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5, "rope_theta": 1e4, "eos_token_id": 32_000,
        })
    },
    read,
};

struct Phi3 {
    attention: AttentionSpec,
    rope: RopeConfig,
    windows: Windows,
    inner: usize,
    activation: Activation,
}

fn read(config: &Config) -> Result<Box<dyn Architecture>> {
    let attention = AttentionSpec::read(config)?;
    Ok(Box::new(Phi3 {
        rope: RopeConfig::read_partial(config, attention.head_dim)?,
        attention,
        windows: Windows::everywhere(config, config.size("sliding_window")?)?,
        inner: config.required_size("intermediate_size")?,
        activation: activation(config, "hidden_act", Activation::Silu)?,
    }))
}

impl Architecture for Phi3 {
    fn rope(&self) -> Option<&RopeConfig> {
        Some(&self.rope)
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>> {
        let (hidden, inner) = (layer.config.hidden_size, self.inner);

        let spec = self.attention.for_layer(self.windows.of(index, &self.rope), &self.rope.rope);
        let (module, q, kv) = (layer.child("self_attn"), spec.query_width(), spec.kv_width());
        let qkv = module.linear("qkv_proj", [q + 2 * kv, hidden], false)?;
        let keys_values =
            module.keys_values(qkv.rows(q..q + kv), Some(qkv.rows(q + kv..q + 2 * kv)));
        let attention = spec.assemble(&module, index, qkv.rows(0..q), Some(keys_values))?;

        let gate_up = layer.linear("mlp.gate_up_proj", [2 * inner, hidden], false)?;
        let mlp = Mlp {
            gate: Some(gate_up.rows(0..inner)),
            up: gate_up.rows(inner..2 * inner),
            down: layer.linear("mlp.down_proj", [hidden, inner], false)?,
            activation: self.activation,
        };

        let branches = [
            Branch::after(layer.norm("input_layernorm")?, Op::Attention(attention)),
            Branch::after(layer.norm("post_attention_layernorm")?, Op::Mlp(mlp)),
        ];
        Ok(branches.map(|branch| Block::new(index, branch)).into())
    }
}
