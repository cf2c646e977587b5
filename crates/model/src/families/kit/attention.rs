//! Reads the shape of attention from a config, and takes its tensors.

use std::sync::Arc;

use serde_json::json;

use super::Module;
use crate::{
    Attention, HeadNorm, KeysValues, KvScales, Linear, QueryScaling, Result, Rope,
    config::{Config, Fields},
};

/// Far above any real model; it keeps a damaged config from exhausting memory.
const HEAD_DIM_MAX: usize = 4096;

/// The names that quantizers give the scales of keys and of values.
const KV_SCALES: [[&str; 2]; 5] = [
    ["k_scale", "v_scale"],
    ["attn.k_scale", "attn.v_scale"],
    ["k_proj.k_scale", "v_proj.v_scale"],
    ["qkv_proj.k_scale", "qkv_proj.v_scale"],
    ["k_proj.output_scale", "v_proj.output_scale"],
];
/// One scale for both, in older checkpoints.
const JOINT_KV_SCALE: &str = "kv_scale";

/// An [`Attention`] without its tensors.
#[derive(Clone)]
pub(crate) struct AttentionSpec {
    /// The width of what q, k and v read.
    pub inputs: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    pub window: Option<u32>,
    pub rope: Option<Arc<Rope>>,
    pub query_scaling: Option<QueryScaling>,
    pub qkv_bias: bool,
    pub output_bias: bool,
}

impl AttentionSpec {
    /// For a family whose layers all have the same heads. It has no window, RoPE or biases yet.
    pub fn read(config: &Config) -> Result<Self> {
        config.refuse_unless("per_layer_config", &[json!({})])?;
        Self::with_heads(config, config.size("num_key_value_heads")?, config.size("head_dim")?)
    }

    /// `None` is a KV head for each query head, and heads that together are as wide as the model.
    pub fn with_heads(
        config: &Config,
        kv_heads: Option<usize>,
        head_dim: Option<usize>,
    ) -> Result<Self> {
        let heads = config.required_size("num_attention_heads")?;
        let kv_heads = kv_heads.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(config.invalid(format!(
                "`num_key_value_heads` is {kv_heads} but must divide the {heads} query heads"
            )));
        }
        let head_dim = head_dim.unwrap_or(config.hidden_size / heads);
        if !head_dim.is_multiple_of(2) || !(2..=HEAD_DIM_MAX).contains(&head_dim) {
            return Err(config.invalid(format!(
                "`head_dim` is {head_dim} but must be even and from 2 to {HEAD_DIM_MAX}"
            )));
        }
        Ok(Self {
            inputs: config.hidden_size,
            heads,
            kv_heads,
            head_dim,
            scale: (head_dim as f64).powf(-0.5) as f32,
            window: None,
            rope: None,
            query_scaling: None,
            qkv_bias: false,
            output_bias: false,
        })
    }

    /// With biases on all four projections if the config has `attention_bias`.
    pub fn with_declared_bias(self, config: &Fields) -> Result<Self> {
        let bias = config.flag("attention_bias")?;
        Ok(Self { qkv_bias: bias, output_bias: bias, ..self })
    }

    /// The spec of one layer.
    pub fn for_layer(&self, window: Option<u32>, rope: &Arc<Rope>) -> Self {
        Self { window, rope: Some(rope.clone()), ..self.clone() }
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Takes `q_proj`, `k_proj`, `v_proj` and `o_proj`. `qk_norms` are those of queries and keys.
    pub fn take(
        &self,
        module: &Module,
        cache_layer: usize,
        qk_norms: Option<(HeadNorm, HeadNorm)>,
    ) -> Result<Attention> {
        let (q_norm, k_norm) = qk_norms.unzip();
        let q = self.take_q(module)?;
        let (k, v) = (self.take_kv(module, "k_proj")?, self.take_kv(module, "v_proj")?);
        let kv = KeysValues { k_norm, ..module.keys_values(k, Some(v)) };
        Ok(Attention { q_norm, ..self.assemble(module, cache_layer, q, Some(kv))? })
    }

    pub fn take_q(&self, module: &Module) -> Result<Linear> {
        module.linear("q_proj", [self.query_width(), self.inputs], self.qkv_bias)
    }

    /// Takes the projection of keys or of values.
    pub fn take_kv(&self, module: &Module, name: &str) -> Result<Linear> {
        module.linear(name, [self.kv_width(), self.inputs], self.qkv_bias)
    }

    /// Takes `o_proj`, and joins it with the other projections.
    pub fn assemble(
        &self,
        module: &Module,
        cache_layer: usize,
        q: Linear,
        kv: Option<KeysValues>,
    ) -> Result<Attention> {
        let output_shape = [module.config.hidden_size, self.query_width()];
        Ok(Attention {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_dim: self.head_dim,
            scale: self.scale,
            window: self.window,
            rope: self.rope.clone(),
            query_scaling: self.query_scaling,
            sinks: None,
            q,
            q_norm: None,
            kv,
            cache_layer,
            gate: None,
            o: module.linear("o_proj", output_shape, self.output_bias)?,
        })
    }
}

impl Module<'_> {
    /// Keys and values without norms, with the FP8 scales that this attention module may have.
    pub fn keys_values(&self, k: Linear, v: Option<Linear>) -> KeysValues {
        let scale = |name| self.checkpoint.calibration(&self.full_name(name));
        let joint = scale(JOINT_KV_SCALE);
        let [k_scale, v_scale] =
            [0, 1].map(|side| KV_SCALES.iter().find_map(|names| scale(names[side])).or(joint));
        let scales = (k_scale.is_some() || v_scale.is_some())
            .then(|| KvScales { k: k_scale.unwrap_or(1.0), v: v_scale.unwrap_or(1.0) });
        KeysValues { k, k_norm: None, v, v_norm: None, scales }
    }
}
