//! What the families' towers and processors have in common.

use baton_core::TokenId;
use baton_vision::Filter;
use serde_json::Value;

use super::Sources;
use crate::{
    Activation, Affine, Attention, AxialRope, EncoderBlock, KeysValues, LayerNorm, Linear, Mlp, Op,
    Result, Rope, config::Fields, families::Module,
};

impl<'a> Sources<'a> {
    pub fn with_defaults(self, config: Value, processor: Value) -> Self {
        let processor = self.processor.with_defaults(processor);
        Self { config: self.config.with_defaults(config), processor, ..self }
    }

    /// The first of `names` that the checkpoint has, with or without `model.` before it.
    pub fn module(&self, names: &[&str]) -> Module<'a> {
        let mut names = names.iter().flat_map(|name| [format!("model.{name}"), name.to_string()]);
        let first = names.clone().next().unwrap_or_default();
        let found = names.find(|name| self.root.checkpoint.has_prefix(&format!("{name}.")));
        self.root.child(&found.unwrap_or(first))
    }

    /// The id and the text of the special token that `config.json` has under `{name}_token_id`.
    pub fn token(&self, name: &str, default: TokenId) -> Result<(TokenId, String)> {
        let [id, index] = ["id", "index"].map(|end| self.file.get(&format!("{name}_token_{end}")));
        let id = id?.or(index?).unwrap_or(default);
        let token = self.added_tokens.iter().find(|token| token.id == id).ok_or_else(|| {
            self.file.invalid(format!("the {name} token {id} is no added token of the tokenizer"))
        })?;
        Ok((id, token.content.clone()))
    }

    pub fn filter(&self) -> Result<Filter> {
        match self.processor.require::<u32>("resample")? {
            1 => Ok(Filter::Lanczos),
            2 => Ok(Filter::Bilinear),
            3 => Ok(Filter::Bicubic),
            other => {
                Err(self.processor.unsupported(format!("`resample` {other}"), "only 1 to 3 are"))
            }
        }
    }

    /// The processor's rescaling and normalizing, as one step.
    pub fn pixels(&self) -> Result<[Affine; 3]> {
        let processor = &self.processor;
        let factor = match processor.get("do_rescale")? {
            Some(false) => 1.0,
            _ => processor.positive("rescale_factor")?.unwrap_or(1.0 / 255.0),
        };
        let [mean, deviation]: [[f64; 3]; 2] = match processor.require("do_normalize")? {
            true => [processor.require("image_mean")?, processor.require("image_std")?],
            false => [[0.0; 3], [1.0; 3]],
        };
        if deviation.iter().any(|&x| x <= 0.0) {
            return Err(processor.invalid("`image_std` must be above 0"));
        }
        Ok([0, 1, 2].map(|channel| Affine {
            scale: (factor / deviation[channel]) as f32,
            offset: (-mean[channel] / deviation[channel]) as f32,
        }))
    }

    /// A size that the processor has under `key`, and then under `inner`.
    pub fn processor_size(&self, key: &str, inner: &str) -> Result<u32> {
        let sizes = self.processor.object(key)?.unwrap_or_else(|| self.processor.empty());
        Ok(sizes.required_size(inner)? as u32)
    }

    /// Refuses a processor that would cut an image otherwise than the tower reads it.
    pub fn check_size(&self, key: &str, found: usize, needed: usize) -> Result<()> {
        if found == needed {
            return Ok(());
        }
        Err(self.processor.invalid(format!("`{key}` is {found}, but the tower needs {needed}")))
    }

    pub fn axial_rope(&self, theta: f64, head_dim: usize, halves: bool) -> Result<AxialRope> {
        if !head_dim.is_multiple_of(4) {
            return Err(self.config.invalid("the tower's head size must be a multiple of 4"));
        }
        let params = self.config.object("rope_parameters")?.unwrap_or_else(|| self.config.clone());
        let (theta, pairs) = (params.positive("rope_theta")?.unwrap_or(theta), head_dim / 4);
        let frequency = |pair| 1.0 / theta.powf(pair as f64 / pairs as f64) as f32;
        let rope = Rope { inv_freq: (0..pairs).map(frequency).collect(), magnitude: 1.0 };
        Ok(AxialRope { rope, halves })
    }
}

pub(super) fn activation(config: &Fields, key: &str) -> Result<Activation> {
    match config.require::<String>(key)?.as_str() {
        "gelu" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
        other => {
            let remedy = "only gelu and gelu_pytorch_tanh are";
            Err(config.unsupported(format!("the tower's `{key}` {other:?}"), remedy))
        }
    }
}

pub(super) fn layer_norm(parent: &Module, name: &str, width: usize, eps: f32) -> Result<LayerNorm> {
    let take = |tensor| parent.child(name).tensor(tensor, &[width]);
    Ok(LayerNorm { weight: take("weight")?, bias: take("bias")?, eps })
}

/// A convolution whose stride is its size, as the matmul that it is.
pub(super) fn convolution(module: &Module, shape: &[usize]) -> Result<Linear> {
    let weight = module.tensor("weight", shape)?.reshaped(&[shape[0], shape[1..].iter().product()]);
    Ok(Linear { bias: Some(module.tensor("bias", &shape[..1])?), ..weight.into() })
}

/// From q, k, v and o, with no norms.
pub(super) fn attention(heads: usize, [q, k, v, o]: [Linear; 4]) -> Attention {
    let head_dim = q.outputs() / heads;
    Attention {
        heads,
        kv_heads: heads,
        head_dim,
        scale: (head_dim as f32).sqrt().recip(),
        window: None,
        rope: None,
        query_scaling: None,
        sinks: None,
        q,
        q_norm: None,
        kv: Some(KeysValues { k, k_norm: None, v: Some(v), v_norm: None, scales: None }),
        cache_layer: 0,
        gate: None,
        o,
    }
}

/// The sizes of a vision transformer with layer norms and biases.
pub(super) struct Vit {
    pub hidden: usize,
    pub heads: usize,
    pub patch: usize,
    pub eps: f32,
    inner: usize,
    activation: Activation,
}

impl Vit {
    pub fn read(config: &Fields, heads_key: &str) -> Result<Self> {
        let (hidden, heads) =
            (config.required_size("hidden_size")?, config.required_size(heads_key)?);
        if !hidden.is_multiple_of(heads) {
            return Err(config.invalid(format!("the tower's `{heads_key}` must divide its width")));
        }
        Ok(Self {
            hidden,
            heads,
            patch: config.required_size("patch_size")?,
            eps: config.positive("layer_norm_eps")?.unwrap_or(1e-6) as f32,
            inner: config.required_size("intermediate_size")?,
            activation: activation(config, "hidden_act")?,
        })
    }

    /// `projections` are q, k, v and o. The names are those of the two norms and the MLP's matrices.
    pub fn layer(
        &self,
        layer: &Module,
        projections: [Linear; 4],
        [first_norm, second_norm, up, down]: [&str; 4],
    ) -> Result<[EncoderBlock; 2]> {
        let mlp = Mlp {
            gate: None,
            up: layer.linear(up, [self.inner, self.hidden], true)?,
            down: layer.linear(down, [self.hidden, self.inner], true)?,
            activation: self.activation,
        };
        let block = |op, norm| -> Result<_> {
            let norm = layer_norm(layer, norm, self.hidden, self.eps)?;
            Ok(EncoderBlock { op, norm, norm_first: true })
        };
        let attention = Op::Attention(attention(self.heads, projections));
        Ok([block(attention, first_norm)?, block(Op::Mlp(mlp), second_norm)?])
    }
}
