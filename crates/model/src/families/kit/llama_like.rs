//! Layers as Llama's, which most families have: attention and an MLP, each after a norm.

use super::{
    AttentionSpec, Experts, Module, PredictionLayer, PredictionStyle, Windows, activation,
};
use crate::{
    Activation, Block, Branch, Decoder, HeadNorm, Op, Result, config::Config,
    families::Architecture, rope::RopeConfig,
};

#[derive(Clone)]
pub(crate) struct LlamaLike {
    pub rope: RopeConfig,
    pub layers: Vec<LayerSpec>,
    /// Whether each query head and key head is normed.
    pub qk_norm: bool,
    inner: usize,
    activation: Activation,
    pub mlp_bias: bool,
    pub embedding_scale: f32,
    pub branch_scale: f32,
    pub logit_scale: f32,
    /// The module that lists the checkpoint's multi-token prediction layers, which are as MiMo's.
    pub prediction_layers: Option<&'static str>,
}

#[derive(Clone)]
pub(crate) struct LayerSpec {
    pub attention: AttentionSpec,
    /// `None` in a dense layer.
    pub experts: Option<Experts>,
}

impl LlamaLike {
    /// Dense layers with nothing optional.
    pub fn new(
        config: &Config,
        attention: &AttentionSpec,
        rope: RopeConfig,
        windows: &Windows,
    ) -> Result<Self> {
        let layer = |index| LayerSpec {
            attention: attention.for_layer(windows.of(index, &rope), &rope.rope),
            experts: None,
        };
        Ok(Self {
            layers: (0..config.num_layers).map(layer).collect(),
            rope,
            qk_norm: false,
            inner: config.required_size("intermediate_size")?,
            activation: activation(config, "hidden_act", Activation::Silu)?,
            mlp_bias: false,
            embedding_scale: 1.0,
            branch_scale: 1.0,
            logit_scale: 1.0,
            prediction_layers: None,
        })
    }

    /// With `experts` in the layers for which `is_sparse` is true.
    pub fn with_experts(mut self, experts: &Experts, is_sparse: impl Fn(usize) -> bool) -> Self {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            layer.experts = is_sparse(index).then(|| experts.clone());
        }
        self
    }
}

impl Architecture for LlamaLike {
    fn rope(&self) -> Option<&RopeConfig> {
        Some(&self.rope)
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>> {
        let LayerSpec { attention: spec, experts } = &self.layers[index];
        let attention_norm = layer.norm("input_layernorm")?;
        let mlp_norm = layer.norm("post_attention_layernorm")?;

        let module = layer.child("self_attn");
        let norm = |name| module.norm_of(name, spec.head_dim).map(HeadNorm::EachHead);
        let qk_norms = if self.qk_norm { Some((norm("q_norm")?, norm("k_norm")?)) } else { None };
        let attention = Op::Attention(spec.take(&module, index, qk_norms)?);
        let mlp = match experts {
            Some(experts) => Op::Moe(experts.take(layer, self.activation)?),
            None => Op::Mlp(layer.child("mlp").mlp(self.inner, self.activation, self.mlp_bias)?),
        };

        let block = |norm, op| Block {
            branch_scale: self.branch_scale,
            ..Block::new(index, Branch::after(norm, op))
        };
        Ok(vec![block(attention_norm, attention), block(mlp_norm, mlp)])
    }

    fn adjust(&self, decoder: &mut Decoder, _model: &Module) -> Result<()> {
        decoder.embedding.scale = self.embedding_scale;
        decoder.head.scale = self.logit_scale;
        Ok(())
    }

    fn prediction_layer(&self, root: &Module) -> Result<Option<PredictionLayer>> {
        let Some(list) = self.prediction_layers else { return Ok(None) };
        if root.config.count("num_nextn_predict_layers")? == 0 {
            return Ok(None);
        }
        let (layer, hidden) = (root.child(&format!("{list}.0")), root.config.hidden_size);
        let mut unwindowed = self.clone();
        unwindowed.layers[0].attention.window = None;
        Ok(Some(PredictionLayer {
            style: PredictionStyle::Mimo,
            token_norm: layer.norm("token_layernorm")?,
            state_norm: layer.norm("hidden_layernorm")?,
            projection: layer.linear("input_proj", [hidden, 2 * hidden], false)?,
            blocks: unwindowed.layer(0, &layer)?,
            final_norm: layer.norm("final_layernorm")?,
        }))
    }

    fn as_llama_like(&self) -> Option<&LlamaLike> {
        Some(self)
    }
}
