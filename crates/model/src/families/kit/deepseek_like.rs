//! Layers as DeepSeek V3's, whatever their attention: a few have an MLP, and the rest a shared
//! expert and experts that are chosen by a sigmoid. Prediction layers follow the last one.

use serde_json::json;

use super::{ExpertSizes, Experts, Module, PredictionLayer, PredictionStyle, activation};
use crate::{
    Activation, Block, Branch, Decoder, ExpertGroups, Moe, Op, Result, Scoring, SharedExpert,
    Tensor, config::Config, families::Architecture, rope::RopeConfig,
};

/// Takes the tensors of an attention module, given its cache layer.
type TakeAttention = dyn Fn(&Module, usize) -> Result<Op>;

pub(crate) struct DeepSeekLike {
    rope: RopeConfig,
    attention: Box<TakeAttention>,
    /// For each layer, whether it has experts.
    is_sparse: Vec<bool>,
    inner: usize,
    activation: Activation,
    sizes: ExpertSizes,
    groups: Option<ExpertGroups>,
    normalize: bool,
    routed_scale: f32,
    /// They are stored as one that is this many times as wide.
    shared_experts: usize,
}

impl DeepSeekLike {
    pub fn read(
        config: &Config,
        rope: RopeConfig,
        attention: impl Fn(&Module, usize) -> Result<Op> + 'static,
    ) -> Result<Self> {
        config.refuse_unless("scoring_func", &[json!("sigmoid")])?;
        config.refuse_unless("topk_method", &[json!("noaux_tc")])?;
        config.refuse_unless("moe_layer_freq", &[json!(1)])?;
        let count = config.required_size("n_routed_experts")?;
        let sizes =
            ExpertSizes::routed(config, count, "moe_intermediate_size", "num_experts_per_tok")?;
        let dense = config.count("first_k_dense_replace")?;
        let listed = config.layer_flags("mlp_layer_types", ["dense", "sparse"])?;
        Ok(Self {
            rope,
            attention: Box::new(attention),
            is_sparse: listed
                .unwrap_or_else(|| (0..config.num_layers).map(|layer| layer >= dense).collect()),
            inner: config.required_size("intermediate_size")?,
            activation: activation(config, "hidden_act", Activation::Silu)?,
            sizes,
            groups: sizes.groups(config)?,
            normalize: config.flag("norm_topk_prob")?,
            routed_scale: config.required_positive("routed_scaling_factor")? as f32,
            shared_experts: config.count("n_shared_experts")?,
        })
    }

    fn blocks(&self, index: usize, is_sparse: bool, layer: &Module) -> Result<Vec<Block>> {
        let attention_norm = layer.norm("input_layernorm")?;
        let mlp_norm = layer.norm("post_attention_layernorm")?;
        let attention = (self.attention)(&layer.child("self_attn"), index)?;
        let mlp = if is_sparse {
            Op::Moe(self.experts(layer)?)
        } else {
            Op::Mlp(layer.child("mlp").mlp(self.inner, self.activation, false)?)
        };
        let branches = [Branch::after(attention_norm, attention), Branch::after(mlp_norm, mlp)];
        Ok(branches.map(|branch| Block::new(index, branch)).into())
    }

    fn experts(&self, layer: &Module) -> Result<Moe> {
        let ExpertSizes { count, inner, .. } = self.sizes;
        let mut moe = Experts::as_qwen(self.sizes).take(layer, self.activation)?;
        let bias = layer.tensor("mlp.gate.e_score_correction_bias", &[count])?;
        moe.router.scoring = Scoring::Sigmoid { bias };
        moe.router.groups = self.groups;
        moe.router.normalize = self.normalize;
        moe.router.expert_scales = (self.routed_scale != 1.0)
            .then(|| Tensor::from_f32(&vec![self.routed_scale; count], &[count]));
        if self.shared_experts > 0 {
            let module = layer.child("mlp.shared_experts");
            let mlp = module.mlp(self.shared_experts * inner, self.activation, false)?;
            moe.shared = Some(SharedExpert { mlp, gate: None });
        }
        Ok(moe)
    }
}

impl Architecture for DeepSeekLike {
    fn rope(&self) -> Option<&RopeConfig> {
        Some(&self.rope)
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>> {
        self.blocks(index, self.is_sparse[index], layer)
    }

    fn adjust(&self, _decoder: &mut Decoder, model: &Module) -> Result<()> {
        prediction_layers(model).for_each(|layer| layer.discard(""));
        Ok(())
    }

    /// Its embedding and its head are copies of the model's, and go unread.
    fn prediction_layer(&self, root: &Module) -> Result<Option<PredictionLayer>> {
        let (model, hidden) = (root.child("model"), root.config.hidden_size);
        let Some(layer) = prediction_layers(&model).next() else { return Ok(None) };
        Ok(Some(PredictionLayer {
            style: PredictionStyle::DeepSeek,
            token_norm: layer.norm("enorm")?,
            state_norm: layer.norm("hnorm")?,
            projection: layer.linear("eh_proj", [hidden, 2 * hidden], false)?,
            blocks: self.blocks(0, true, &layer)?,
            final_norm: layer.norm("shared_head.norm")?,
        }))
    }
}

/// They are found by their tensors, since fine-tunes drop them and leave the config as it was.
fn prediction_layers<'a>(model: &Module<'a>) -> impl Iterator<Item = Module<'a>> {
    let layers = (model.config.num_layers..).map(|index| model.child(&format!("layers.{index}")));
    layers.take_while(|layer| layer.has("enorm.weight"))
}
