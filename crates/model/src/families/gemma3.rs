//! Gemma 3: norms on both sides of each op, and a window in five layers of six.

use serde_json::{Value, json};

use super::{
    Architecture, Family,
    kit::{AttentionSpec, Module, Windows, activation},
};
use crate::{
    Activation, Block, Branch, Decoder, HeadNorm, Norm, Op, Result,
    config::Config,
    rope::{LayerType, RopeConfig},
};

pub(super) const GEMMA3: Family =
    Family { model_type: "gemma3_text", architectures: &["Gemma3ForCausalLM"], defaults, read };

/// Its norms multiply by one more than their weight.
const NORM_OFFSET: f32 = 1.0;

/// Published configs leave out even sizes.
fn defaults() -> Value {
    json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "query_pre_attn_scalar": 256, "max_position_embeddings": 131_072,
        "sliding_window": 4096, "sliding_window_pattern": 6, "rms_norm_eps": 1e-6,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "tie_word_embeddings": true,
        "eos_token_id": 1,
    })
}

struct Gemma3 {
    attention: AttentionSpec,
    full_rope: RopeConfig,
    sliding_rope: RopeConfig,
    windows: Windows,
    inner: usize,
    activation: Activation,
    softcap: Option<f32>,
}

fn read(config: &Config) -> Result<Box<dyn Architecture>> {
    config.refuse_unless("use_bidirectional_attention", &[json!(false)])?;
    config.refuse_unless("attn_logit_softcapping", &[])?;
    let attention = AttentionSpec {
        scale: config.required_positive("query_pre_attn_scalar")?.powf(-0.5) as f32,
        ..AttentionSpec::read(config)?.with_declared_bias(config)?
    };
    let rope = |layers, theta| RopeConfig::read_for(layers, config, theta, attention.head_dim);
    Ok(Box::new(Gemma3 {
        full_rope: rope(LayerType::Full, "rope_theta")?,
        sliding_rope: rope(LayerType::Sliding, "rope_local_base_freq")?,
        attention,
        windows: Windows::periodic(config, config.required_size("sliding_window_pattern")?)?,
        inner: config.required_size("intermediate_size")?,
        activation: activation(config, "hidden_activation", Activation::GeluTanh)?,
        softcap: config.positive("final_logit_softcapping")?.map(|cap| cap as f32),
    }))
}

impl Architecture for Gemma3 {
    fn rope(&self) -> Option<&RopeConfig> {
        Some(&self.full_rope)
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>> {
        let shifted = |norm| Norm { offset: NORM_OFFSET, ..norm };
        let rope = if self.windows.slides(index) { &self.sliding_rope } else { &self.full_rope };
        let spec = self.attention.for_layer(self.windows.of(index, &self.full_rope), &rope.rope);
        let module = layer.child("self_attn");
        let norm = |name| module.norm_of(name, spec.head_dim).map(shifted).map(HeadNorm::EachHead);
        let qk_norms = (norm("q_norm")?, norm("k_norm")?);
        let attention = Op::Attention(spec.take(&module, index, Some(qk_norms))?);
        let mlp = Op::Mlp(layer.child("mlp").mlp(self.inner, self.activation, false)?);

        let norm = |name| layer.norm(name).map(shifted);
        let branches = [
            Branch::between(norm("input_layernorm")?, attention, norm("post_attention_layernorm")?),
            Branch::between(
                norm("pre_feedforward_layernorm")?,
                mlp,
                norm("post_feedforward_layernorm")?,
            ),
        ];
        Ok(branches.map(|branch| Block::new(index, branch)).into())
    }

    fn adjust(&self, decoder: &mut Decoder, _model: &Module) -> Result<()> {
        decoder.embedding.scale = (decoder.hidden_size as f64).sqrt() as f32;
        decoder.head.norm.offset = NORM_OFFSET;
        decoder.head.softcap = self.softcap;
        Ok(())
    }
}
