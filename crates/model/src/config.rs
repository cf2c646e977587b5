//! Reads `config.json` as `transformers` does, and refuses what would be run wrongly.

use serde_json::Value;

use crate::{
    LayerSpec, ModelError, ModelSpec,
    family::{Bias, FAMILIES, Family, Windows},
    json::Fields,
    rope::RopeConfig,
};

const DEFAULT_RMS_NORM_EPS: f64 = 1e-6;
const DEFAULT_SLIDING_WINDOW: u32 = 4096;
const DEFAULT_MAX_WINDOW_LAYERS: usize = 28;

/// Far above any real model; they keep a damaged config from exhausting memory.
const LAYERS_MAX: usize = 4096;
const HEAD_DIM_MAX: usize = 4096;

/// Options that change the arithmetic, each with the only value besides null that is supported.
const FIXED_OPTIONS: [(&str, Value); 9] = [
    ("quantization_config", Value::Null),
    ("quantization", Value::Null),
    ("compression_config", Value::Null),
    ("attention_chunk_size", Value::Null),
    ("dual_chunk_attention_config", Value::Null),
    ("llama_4_scaling", Value::Null),
    ("per_layer_config", Value::Null),
    ("rope_interleaved", Value::Bool(false)),
    ("is_causal", Value::Bool(true)),
];

pub(crate) struct Config {
    pub family: &'static Family,
    pub spec: ModelSpec,
    pub tied_embeddings: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
}

impl Config {
    pub fn read(fields: &Fields) -> Result<Self, ModelError> {
        let family = family(fields)?;
        refuse_unsupported_options(fields)?;
        let has = |bias| match bias {
            Bias::Never => Ok(false),
            Bias::Always => Ok(true),
            Bias::If(key) => flag(fields, key),
        };
        Ok(Self {
            family,
            spec: spec(fields, family)?,
            tied_embeddings: flag(fields, "tie_word_embeddings")?,
            qkv_bias: has(family.qkv_bias)?,
            output_bias: has(family.output_bias)?,
            mlp_bias: has(family.mlp_bias)?,
        })
    }
}

fn family(fields: &Fields) -> Result<&'static Family, ModelError> {
    let model_type: String = fields.require("model_type")?;
    let family = FAMILIES.iter().find(|family| family.model_type == model_type);
    let family = family.ok_or_else(|| {
        let known = FAMILIES.map(|family| family.model_type).join(", ");
        fields.unsupported(format!("`model_type` {model_type:?}"), format!("use one of {known}"))
    })?;
    let architectures: Vec<String> = fields.get("architectures")?.unwrap_or_default();
    // Early Llama conversions spell theirs `LLaMAForCausalLM`.
    match architectures.iter().find(|name| !name.eq_ignore_ascii_case(family.architecture)) {
        Some(other) => Err(fields.unsupported(
            format!("the architecture {other:?}"),
            format!("use a {} checkpoint", family.architecture),
        )),
        None => Ok(family),
    }
}

fn refuse_unsupported_options(fields: &Fields) -> Result<(), ModelError> {
    for (key, supported) in FIXED_OPTIONS {
        if fields.get::<Value>(key)?.is_some_and(|value| value != supported) {
            return Err(fields.unsupported(format!("`{key}`"), "use a checkpoint without it"));
        }
    }
    match fields.get::<String>("hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(fields.unsupported(format!("`hidden_act` {other:?}"), "only silu is")),
    }
}

fn spec(fields: &Fields, family: &Family) -> Result<ModelSpec, ModelError> {
    let required = |key| size(fields, key, None)?.ok_or_else(|| fields.absent(key));
    let hidden_size = required("hidden_size")?;
    let num_heads = required("num_attention_heads")?;
    let num_kv_heads =
        size(fields, "num_key_value_heads", family.default_kv_heads)?.unwrap_or(num_heads);
    if !num_heads.is_multiple_of(num_kv_heads) {
        return Err(fields.invalid(format!(
            "`num_key_value_heads` is {num_kv_heads} but must divide the {num_heads} query heads"
        )));
    }
    let head_dim =
        size(fields, "head_dim", family.default_head_dim)?.unwrap_or(hidden_size / num_heads);
    if !head_dim.is_multiple_of(2) || !(2..=HEAD_DIM_MAX).contains(&head_dim) {
        return Err(fields.invalid(format!(
            "`head_dim` is {head_dim} but must be even and from 2 to {HEAD_DIM_MAX}"
        )));
    }
    let num_layers = required("num_hidden_layers")?;
    if num_layers > LAYERS_MAX {
        return Err(fields.invalid(format!("`num_hidden_layers` must be at most {LAYERS_MAX}")));
    }
    let declared_positions = size(fields, "max_position_embeddings", None)?
        .unwrap_or(family.default_max_positions as usize);
    let RopeConfig { rope, max_positions } =
        RopeConfig::read(fields, head_dim, declared_positions)?;
    Ok(ModelSpec {
        vocab_size: required("vocab_size")?,
        hidden_size,
        intermediate_size: required("intermediate_size")?,
        num_heads,
        num_kv_heads,
        head_dim,
        max_positions,
        rms_norm_eps: fields.positive("rms_norm_eps")?.unwrap_or(DEFAULT_RMS_NORM_EPS) as f32,
        attention_scale: (head_dim as f64).powf(-0.5) as f32,
        embedding_scale: 1.0,
        residual_scale: 1.0,
        logit_scale: 1.0,
        experts: None,
        rope,
        layers: layers(fields, family, num_layers, max_positions)?,
    })
}

fn layers(
    fields: &Fields,
    family: &Family,
    count: usize,
    max_positions: usize,
) -> Result<Vec<LayerSpec>, ModelError> {
    let window = window(fields, family, max_positions)?;
    let Some(types) = fields.get::<Vec<String>>("layer_types")? else {
        let first = match family.windows {
            Windows::UpperLayers => {
                fields.get("max_window_layers")?.unwrap_or(DEFAULT_MAX_WINDOW_LAYERS)
            }
            Windows::Never | Windows::EveryLayer => 0,
        };
        return Ok((0..count)
            .map(|i| LayerSpec { window: window.filter(|_| i >= first) })
            .collect());
    };
    if types.len() != count {
        let listed = types.len();
        return Err(fields.invalid(format!("`layer_types` lists {listed} of {count} layers")));
    }
    let layer =
        |kind: &String| match kind.as_str() {
            "full_attention" => Ok(LayerSpec { window: None }),
            "sliding_attention" if window.is_some() => Ok(LayerSpec { window }),
            "sliding_attention" => Err(fields
                .invalid("`layer_types` has sliding_attention but no `sliding_window` is in use")),
            other => Err(fields.unsupported(
                format!("{other:?} in `layer_types`"),
                "only full_attention and sliding_attention are",
            )),
        };
    types.iter().map(layer).collect()
}

/// The size of the window, for the layers that have one.
fn window(
    fields: &Fields,
    family: &Family,
    max_positions: usize,
) -> Result<Option<u32>, ModelError> {
    let window = match family.windows {
        Windows::Never => match size(fields, "sliding_window", None)? {
            Some(window) if window < max_positions => {
                let what = format!("`sliding_window` in a {} model", family.model_type);
                return Err(fields.unsupported(what, "remove it, or correct `model_type`"));
            }
            _ => None,
        },
        Windows::UpperLayers if !flag(fields, "use_sliding_window")? => None,
        _ => size(fields, "sliding_window", Some(DEFAULT_SLIDING_WINDOW))?,
    };
    Ok(window.map(|window| window as u32))
}

fn flag(fields: &Fields, key: &str) -> Result<bool, ModelError> {
    Ok(fields.get(key)?.unwrap_or(false))
}

/// A count that is above zero and fits 32 bits.
fn size(fields: &Fields, key: &str, default: Option<u32>) -> Result<Option<usize>, ModelError> {
    match fields.get_or_default(key, default)? {
        Some(0) => Err(fields.invalid(format!("`{key}` must be above 0"))),
        size => Ok(size.map(|size| size as usize)),
    }
}
