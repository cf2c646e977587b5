//! Gemma 4. Its full layers have wider heads than its sliding ones. A model may add experts beside
//! each MLP, give each layer an embedding of its own, and let its last layers reuse earlier KV.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Architecture, Family,
    kit::{AttentionSpec, ExpertLayout, Experts, MLP_PROJECTIONS, Module, Windows, activation},
};
use crate::{
    Activation, Attention, Block, Branch, Decoder, HeadNorm, KeysValues, Norm, Op,
    PerLayerEmbedding, PerLayerGate, Result,
    config::Config,
    rope::{LayerType, RopeConfig},
};

pub(super) const GEMMA4: Family =
    Family { model_type: "gemma4_text", architectures: &["Gemma4ForCausalLM"], defaults, read };

/// The text model of the Gemma 4 that has no vision or audio tower.
pub(super) const GEMMA4_UNIFIED: Family = Family {
    model_type: "gemma4_unified_text",
    architectures: &["Gemma4UnifiedForCausalLM"],
    defaults: || {
        let mut defaults = defaults();
        defaults["max_position_embeddings"] = 262_144.into();
        defaults["sliding_window"] = 1024.into();
        defaults["hidden_size_per_layer_input"] = 0.into();
        defaults
    },
    read,
};

/// Every sixth layer has no window.
const FULL_LAYER_PERIOD: usize = 6;

const EXPERT_LAYOUTS: [ExpertLayout; 2] = [
    ExpertLayout::Fused {
        router: "router.proj",
        gate_up: "experts.gate_up_proj",
        down: "experts.down_proj",
    },
    ExpertLayout::Separate {
        router: "router.proj",
        experts: "experts",
        projections: MLP_PROJECTIONS,
    },
];

fn defaults() -> Value {
    json!({
        "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131_072,
        "sliding_window": 512, "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "eos_token_id": 1,
        "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6,
            },
        },
    })
}

struct Gemma4 {
    full_rope: RopeConfig,
    layers: Vec<Layer>,
    activation: Activation,
    experts: Option<Experts>,
    per_layer: Option<PerLayerSizes>,
    softcap: Option<f32>,
}

struct Layer {
    attention: AttentionSpec,
    kv: KvSource,
    inner: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum KvSource {
    Projections,
    /// One projection gives both keys and values.
    KeyProjection,
    EarlierLayer(usize),
}

#[derive(Clone, Copy)]
struct PerLayerSizes {
    rows: usize,
    width: usize,
}

/// What `per_layer_config` may change in a layer.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<u16>,
    num_key_value_heads: Option<u16>,
}

fn read(config: &Config) -> Result<Box<dyn Architecture>> {
    // With "vision", only an image's tokens attend both ways.
    config.refuse_unless("use_bidirectional_attention", &[json!("vision"), json!(false)])?;
    let windows = Windows::periodic(config, FULL_LAYER_PERIOD)?.with_last_layer_full();
    let (full, full_rope) = read_attention(config, &windows, LayerType::Full)?;
    let (sliding, sliding_rope) = read_attention(config, &windows, LayerType::Sliding)?;
    let inner = config.required_size("intermediate_size")?;
    let doubles = config.flag("use_double_wide_mlp")?;
    let layer = |index| {
        let (spec, rope) =
            if windows.slides(index) { (&sliding, &sliding_rope) } else { (&full, &full_rope) };
        let kv = read_kv_source(config, &windows, index)?;
        Ok(Layer {
            attention: spec.for_layer(windows.of(index, &full_rope), &rope.rope),
            kv,
            inner: if doubles && matches!(kv, KvSource::EarlierLayer(_)) {
                2 * inner
            } else {
                inner
            },
        })
    };
    let experts =
        || Experts::read(config, "moe_intermediate_size", "top_k_experts", EXPERT_LAYOUTS);
    Ok(Box::new(Gemma4 {
        layers: (0..config.num_layers).map(layer).collect::<Result<_>>()?,
        full_rope,
        activation: activation(config, "hidden_activation", Activation::GeluTanh)?,
        experts: config.flag("enable_moe_block")?.then(experts).transpose()?,
        per_layer: read_per_layer_sizes(config)?,
        softcap: config.positive("final_logit_softcapping")?.map(|cap| cap as f32),
    }))
}

/// Published configs give the heads of full layers under `global` keys. `transformers` saves them
/// under `per_layer_config` instead.
fn read_attention(
    config: &Config,
    windows: &Windows,
    layer_type: LayerType,
) -> Result<(AttentionSpec, RopeConfig)> {
    let sliding = layer_type == LayerType::Sliding;
    let (kv_heads, head_dim) = match config.get::<BTreeMap<String, Heads>>("per_layer_config")? {
        Some(listed) => {
            let of = |layer| listed.iter().find(|(key, _)| key.parse() == Ok(layer)).map(|x| *x.1);
            let layers = (0..config.num_layers).filter(|&layer| windows.slides(layer) == sliding);
            let mut heads = layers.map(|layer| of(layer).unwrap_or_default());
            let first = heads.next().unwrap_or_default();
            if heads.any(|other| other != first) {
                let problem = "`per_layer_config` gives different heads to layers of one type";
                return Err(config.invalid(problem));
            }
            (first.num_key_value_heads.map(usize::from), first.head_dim.map(usize::from))
        }
        None if sliding => (None, None),
        None => {
            let fewer_heads = config.flag("attention_k_eq_v")?;
            let kv_heads = config.size("num_global_key_value_heads")?.filter(|_| fewer_heads);
            (kv_heads, config.size("global_head_dim")?)
        }
    };
    let kv_heads = kv_heads.or(config.size("num_key_value_heads")?);
    let spec = AttentionSpec::with_heads(config, kv_heads, head_dim.or(config.size("head_dim")?))?;
    let rope = RopeConfig::read_for(layer_type, config, "rope_theta", spec.head_dim)?;
    // Queries and keys are normed, so their products are not scaled.
    Ok((AttentionSpec { scale: 1.0, ..spec.with_declared_bias(config)? }, rope))
}

/// The last `num_kv_shared_layers` read the KV of the last layer of their type before them all.
fn read_kv_source(config: &Config, windows: &Windows, layer: usize) -> Result<KvSource> {
    let storing = config.num_layers.saturating_sub(config.count("num_kv_shared_layers")?);
    if layer < storing {
        let joint = config.flag("attention_k_eq_v")? && !windows.slides(layer);
        return Ok(if joint { KvSource::KeyProjection } else { KvSource::Projections });
    }
    let source = (0..storing).rfind(|&other| windows.slides(other) == windows.slides(layer));
    source.map(KvSource::EarlierLayer).ok_or_else(|| {
        config.invalid(format!("`num_kv_shared_layers` leaves layer {layer} no KV of its type"))
    })
}

fn read_per_layer_sizes(config: &Config) -> Result<Option<PerLayerSizes>> {
    let width = config.count("hidden_size_per_layer_input")?;
    if width == 0 {
        return Ok(None);
    }
    let rows = config.required_size("vocab_size_per_layer_input")?;
    if rows < config.vocab_size {
        return Err(config.invalid("`vocab_size_per_layer_input` must be at least `vocab_size`"));
    }
    Ok(Some(PerLayerSizes { rows, width }))
}

impl Architecture for Gemma4 {
    fn rope(&self) -> Option<&RopeConfig> {
        Some(&self.full_rope)
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>> {
        let attention = Branch::between(
            layer.norm("input_layernorm")?,
            Op::Attention(self.attention(index, &layer.child("self_attn"))?),
            layer.norm("post_attention_layernorm")?,
        );
        let mut branches = vec![attention, self.feed_forward(index, layer)?];
        branches.extend(self.per_layer_gate(layer)?);

        let mut blocks: Vec<_> = branches.into_iter().map(|x| Block::new(index, x)).collect();
        let last = blocks.len() - 1;
        blocks[last].scale = layer.tensor("layer_scalar", &[1])?.to_f32()[0];
        Ok(blocks)
    }

    fn adjust(&self, decoder: &mut Decoder, model: &Module) -> Result<()> {
        decoder.embedding.scale = (decoder.hidden_size as f64).sqrt() as f32;
        decoder.embedding.per_layer =
            self.per_layer.map(|sizes| per_layer_embedding(sizes, model)).transpose()?;
        decoder.head.softcap = self.softcap;
        Ok(())
    }
}

impl Gemma4 {
    fn attention(&self, index: usize, module: &Module) -> Result<Attention> {
        let Layer { attention: spec, kv: source, .. } = &self.layers[index];
        let norm = |name| module.norm_of(name, spec.head_dim).map(HeadNorm::EachHead);
        let (cache_layer, kv) = if let KvSource::EarlierLayer(earlier) = *source {
            // Published checkpoints have these in every layer.
            ["k_", "v_"].into_iter().for_each(|unused| module.discard(unused));
            (earlier, None)
        } else {
            let k = spec.take_kv(module, "k_proj")?;
            let v = (*source == KvSource::Projections).then(|| spec.take_kv(module, "v_proj"));
            let kv = KeysValues {
                k_norm: Some(norm("k_norm")?),
                v_norm: Some(HeadNorm::EachHead(module.unweighted_norm())),
                ..module.keys_values(k, v.transpose()?)
            };
            (index, Some(kv))
        };
        let attention = spec.assemble(module, cache_layer, spec.take_q(module)?, kv)?;
        Ok(Attention { q_norm: Some(norm("q_norm")?), ..attention })
    }

    fn feed_forward(&self, index: usize, layer: &Module) -> Result<Branch> {
        let pre = layer.norm("pre_feedforward_layernorm")?;
        let post = layer.norm("post_feedforward_layernorm")?;
        let mlp =
            Op::Mlp(layer.child("mlp").mlp(self.layers[index].inner, self.activation, false)?);
        let Some(experts) = &self.experts else { return Ok(Branch::between(pre, mlp, post)) };

        let (hidden, mut moe) = (layer.config.hidden_size, experts.take(layer, self.activation)?);
        moe.router.norm = Some(Norm {
            weight: Some(layer.tensor("router.scale", &[hidden])?),
            scale: (hidden as f64).powf(-0.5) as f32,
            ..layer.unweighted_norm()
        });
        moe.router.expert_scales =
            Some(layer.tensor("router.per_expert_scale", &[moe.experts.len()])?);
        let terms = vec![
            Branch::between(pre, mlp, layer.norm("post_feedforward_layernorm_1")?),
            Branch::between(
                layer.norm("pre_feedforward_layernorm_2")?,
                Op::Moe(moe),
                layer.norm("post_feedforward_layernorm_2")?,
            ),
        ];
        Ok(Branch::before(Op::Sum(terms), post))
    }

    fn per_layer_gate(&self, layer: &Module) -> Result<Option<Branch>> {
        let Some(PerLayerSizes { width, .. }) = self.per_layer else { return Ok(None) };
        let hidden = layer.config.hidden_size;
        let gate = PerLayerGate {
            gate: layer.linear("per_layer_input_gate", [width, hidden], false)?,
            projection: layer.linear("per_layer_projection", [hidden, width], false)?,
            activation: self.activation,
        };
        Ok(Some(Branch::before(Op::PerLayerGate(gate), layer.norm("post_per_layer_input_norm")?)))
    }
}

fn per_layer_embedding(sizes: PerLayerSizes, model: &Module) -> Result<PerLayerEmbedding> {
    let (config, PerLayerSizes { rows, width }) = (model.config, sizes);
    let (hidden, all_layers) = (config.hidden_size, config.num_layers * width);
    let table = model.tensor("embed_tokens_per_layer.weight", &[rows, all_layers])?;
    Ok(PerLayerEmbedding {
        width,
        table: table.rows(0..config.vocab_size),
        table_scale: (width as f64).sqrt() as f32,
        projection: model.linear("per_layer_model_projection", [all_layers, hidden], false)?,
        projection_scale: (hidden as f64).powf(-0.5) as f32,
        norm: model.norm_of("per_layer_projection_norm", width)?,
        scale: std::f32::consts::FRAC_1_SQRT_2,
    })
}
