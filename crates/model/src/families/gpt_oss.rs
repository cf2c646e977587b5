//! gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a
//! clamped activation.

use serde_json::json;

use super::{
    Architecture, Family,
    kit::{AttentionSpec, ExpertSizes, Module, Windows},
};
use crate::{
    Activation, Attention, Block, Branch, Linear, Mlp, Moe, Op, Result, TransposedWeight, Weight,
    config::Config, rope::RopeConfig,
};

pub(super) const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    architectures: &["GptOssForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "head_dim": 64, "num_key_value_heads": 8,
            "attention_bias": true, "sliding_window": 128, "num_experts_per_tok": 4,
            "swiglu_limit": 7.0, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096,
                "truncate": false,
            },
        })
    },
    read,
};

/// Every second layer has no window.
const FULL_LAYER_PERIOD: usize = 2;

struct GptOss {
    attention: AttentionSpec,
    rope: RopeConfig,
    windows: Windows,
    experts: ExpertSizes,
    activation: Activation,
}

fn read(config: &Config) -> Result<Box<dyn Architecture>> {
    config.refuse_unless("swiglu_alpha", &[json!(1.702)])?;
    let attention = AttentionSpec::read(config)?.with_declared_bias(config)?;
    let limit = config.required_positive("swiglu_limit")? as f32;
    Ok(Box::new(GptOss {
        rope: RopeConfig::read(config, attention.head_dim)?,
        attention,
        windows: Windows::periodic(config, FULL_LAYER_PERIOD)?,
        experts: ExpertSizes::read(config, "intermediate_size", "num_experts_per_tok")?,
        activation: Activation::ClampedSwiglu { limit },
    }))
}

impl Architecture for GptOss {
    fn rope(&self) -> Option<&RopeConfig> {
        Some(&self.rope)
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>> {
        let spec = self.attention.for_layer(self.windows.of(index, &self.rope), &self.rope.rope);
        let module = layer.child("self_attn");
        let sinks = Some(module.tensor("sinks", &[spec.heads])?);
        let attention = Attention { sinks, ..spec.take(&module, index, None)? };
        let router = self.experts.router(layer, "mlp.router", true)?;
        let experts = self.take_experts(&layer.child("mlp.experts"))?;
        let moe = Moe { router, experts, shared: None };

        let branches = [
            Branch::after(layer.norm("input_layernorm")?, Op::Attention(attention)),
            Branch::after(layer.norm("post_attention_layernorm")?, Op::Moe(moe)),
        ];
        Ok(branches.map(|branch| Block::new(index, branch)).into())
    }
}

impl GptOss {
    fn take_experts(&self, module: &Module) -> Result<Vec<Mlp>> {
        let (ExpertSizes { count, inner, .. }, hidden) = (self.experts, module.config.hidden_size);
        let gate_ups = take_stack(module, "gate_up_proj", [count, 2 * inner, hidden])?;
        let downs = take_stack(module, "down_proj", [count, hidden, inner])?;
        let expert = |(gate_up, down): (&Linear, Linear)| Mlp {
            gate: Some(gate_up.every_second_row(0)),
            up: gate_up.every_second_row(1),
            down,
            activation: self.activation,
        };
        Ok(gate_ups.iter().zip(downs).map(expert).collect())
    }
}

/// Takes one matrix for each expert; `shape` is `[experts, outputs, inputs]`. OpenAI publishes them
/// in MXFP4, and `transformers` saves them unquantized and transposed.
fn take_stack(module: &Module, name: &str, shape: [usize; 3]) -> Result<Vec<Linear>> {
    let [experts, outputs, inputs] = shape;
    let is_packed = ["blocks", "scales"].iter().any(|part| module.has(&format!("{name}_{part}")));
    let weights: Vec<_> = if is_packed {
        let stack = module.checkpoint.mxfp4_stack(&module.full_name(name), shape)?;
        stack.into_iter().map(Weight::Packed).collect()
    } else {
        let stack = module.tensor(name, &[experts, inputs, outputs])?;
        (0..experts).map(|x| Weight::Transposed(TransposedWeight::new(stack.entry(x)))).collect()
    };
    let biases = module.tensor(&format!("{name}_bias"), &[experts, outputs])?;
    let linear = |(index, weight): (usize, Weight)| {
        let linear = Linear { bias: Some(biases.entry(index)), ..Linear::from(weight) };
        linear.named(&module.full_name(&format!("{index}.{name}")))
    };
    Ok(weights.into_iter().enumerate().map(linear).collect())
}
