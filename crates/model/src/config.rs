//! Reads `config.json` as `transformers` does, and refuses what would be run wrongly.

use serde_json::Value;

use crate::{
    LayerSpec, ModelError, ModelSpec,
    experts::ExpertsConfig,
    family::{FAMILIES, Family, Switch, WindowedLayers},
    json::Fields,
    quantization::Quantization,
    rope::RopeConfig,
};

const DEFAULT_MAX_WINDOW_LAYERS: usize = 28;

/// Far above any real model; they keep a damaged config from exhausting memory.
const LAYERS_MAX: usize = 4096;
const HEAD_DIM_MAX: usize = 4096;

/// Options that change the arithmetic, each with the only value besides null that is supported.
const FIXED_OPTIONS: [(&str, Value); 7] = [
    ("quantization", Value::Null),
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
    pub experts: Option<ExpertsConfig>,
    pub quantization: Option<Quantization>,
    pub tied_embeddings: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
}

impl Config {
    pub fn read(fields: &Fields) -> Result<Self, ModelError> {
        refuse_other_architectures(fields, family(fields)?)?;
        Self::read_decoder(fields)
    }

    /// For layers of the family's kind, whatever is built from them.
    pub fn read_decoder(fields: &Fields) -> Result<Self, ModelError> {
        let family = family(fields)?;
        refuse_unsupported_options(fields)?;
        let mut spec = plain_spec(fields, family)?;
        if family.multipliers {
            read_multipliers(fields, &mut spec)?;
        }
        let experts = match family.experts {
            Some(experts) => ExpertsConfig::read(fields, experts, spec.layers.len())?,
            None => None,
        };
        spec.experts = experts.as_ref().map(|experts| experts.spec);
        Ok(Self {
            family,
            spec,
            experts,
            quantization: Quantization::read(fields)?,
            tied_embeddings: fields.is_on(Switch::If("tie_word_embeddings"))?,
            qkv_bias: fields.is_on(family.qkv_bias)?,
            output_bias: fields.is_on(family.output_bias)?,
            mlp_bias: fields.is_on(family.mlp_bias)?,
        })
    }
}

fn family(fields: &Fields) -> Result<&'static Family, ModelError> {
    let model_type: String = fields.require("model_type")?;
    let family = FAMILIES.iter().find(|family| family.model_type == model_type);
    family.ok_or_else(|| {
        let known = FAMILIES.map(|family| family.model_type).join(", ");
        fields.unsupported(format!("`model_type` {model_type:?}"), format!("use one of {known}"))
    })
}

fn refuse_other_architectures(fields: &Fields, family: &Family) -> Result<(), ModelError> {
    let architectures: Vec<String> = fields.get("architectures")?.unwrap_or_default();
    // Early Llama conversions spell theirs `LLaMAForCausalLM`.
    match architectures.iter().find(|name| !name.eq_ignore_ascii_case(family.architecture)) {
        Some(other) => Err(fields.unsupported(
            format!("the architecture {other:?}"),
            format!("use a {} checkpoint", family.architecture),
        )),
        None => Ok(()),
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

/// Without multipliers and experts.
fn plain_spec(fields: &Fields, family: &Family) -> Result<ModelSpec, ModelError> {
    let hidden_size = fields.required_size("hidden_size")?;
    let num_heads = fields.required_size("num_attention_heads")?;
    let num_kv_heads =
        fields.size("num_key_value_heads", family.default_kv_heads)?.unwrap_or(num_heads);
    if !num_heads.is_multiple_of(num_kv_heads) {
        return Err(fields.invalid(format!(
            "`num_key_value_heads` is {num_kv_heads} but must divide the {num_heads} query heads"
        )));
    }
    let head_dim =
        fields.size("head_dim", family.default_head_dim)?.unwrap_or(hidden_size / num_heads);
    if !head_dim.is_multiple_of(2) || !(2..=HEAD_DIM_MAX).contains(&head_dim) {
        return Err(fields.invalid(format!(
            "`head_dim` is {head_dim} but must be even and from 2 to {HEAD_DIM_MAX}"
        )));
    }
    let num_layers = fields.required_size("num_hidden_layers")?;
    if num_layers > LAYERS_MAX {
        return Err(fields.invalid(format!("`num_hidden_layers` must be at most {LAYERS_MAX}")));
    }
    let declared_positions = fields
        .size("max_position_embeddings", None)?
        .unwrap_or(family.default_max_positions as usize);
    let RopeConfig { rope, max_positions } =
        RopeConfig::read(fields, family.default_rope_theta, head_dim, declared_positions)?;
    Ok(ModelSpec {
        vocab_size: fields.required_size("vocab_size")?,
        hidden_size,
        intermediate_size: fields.required_size("intermediate_size")?,
        num_heads,
        num_kv_heads,
        head_dim,
        max_positions,
        rms_norm_eps: fields.positive("rms_norm_eps")?.unwrap_or(family.default_rms_norm_eps)
            as f32,
        attention_scale: (head_dim as f64).powf(-0.5) as f32,
        embedding_scale: 1.0,
        residual_scale: 1.0,
        logit_scale: 1.0,
        rope,
        layers: layers(fields, family, num_layers, max_positions)?,
        experts: None,
    })
}

fn read_multipliers(fields: &Fields, spec: &mut ModelSpec) -> Result<(), ModelError> {
    let read = |key| {
        let invertible = |x: f64| x > 0.0 && (x as f32).is_normal();
        fields.number(key, "above 0", invertible).map(|x| x.unwrap_or(1.0))
    };
    spec.embedding_scale = read("embedding_multiplier")? as f32;
    spec.attention_scale = read("attention_multiplier")? as f32;
    spec.residual_scale = read("residual_multiplier")? as f32;
    spec.logit_scale = read("logits_scaling")?.recip() as f32;
    Ok(())
}

fn layers(
    fields: &Fields,
    family: &Family,
    count: usize,
    max_positions: usize,
) -> Result<Vec<LayerSpec>, ModelError> {
    let window = window(fields, family, max_positions)?;
    let Some(types) = fields.get::<Vec<String>>("layer_types")? else {
        let first = match family.windowed_layers {
            WindowedLayers::ListedOrUpper => {
                fields.get("max_window_layers")?.unwrap_or(DEFAULT_MAX_WINDOW_LAYERS)
            }
            WindowedLayers::All | WindowedLayers::ListedOrAll => 0,
        };
        return Ok((0..count)
            .map(|i| LayerSpec { window: window.filter(|_| i >= first) })
            .collect());
    };
    if types.len() != count {
        let listed = types.len();
        return Err(fields.invalid(format!("`layer_types` lists {listed} of {count} layers")));
    }
    let layer = |kind: &String| match kind.as_str() {
        "full_attention" if window.is_some() && family.windowed_layers == WindowedLayers::All => {
            let what = format!("a window in only some layers of a {} model", family.model_type);
            Err(fields.unsupported(what, "remove `layer_types` or `sliding_window`"))
        }
        "full_attention" => Ok(LayerSpec { window: None }),
        "sliding_attention" if window.is_some() => Ok(LayerSpec { window }),
        "sliding_attention" => {
            Err(fields
                .invalid("`layer_types` has sliding_attention but no `sliding_window` is in use"))
        }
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
    let window = match family.window {
        Switch::Never => match fields.size("sliding_window", None)? {
            Some(window) if window < max_positions => {
                let what = format!("`sliding_window` in a {} model", family.model_type);
                return Err(fields.unsupported(what, "remove it, or correct `model_type`"));
            }
            _ => None,
        },
        switch if fields.is_on(switch)? => fields.size("sliding_window", family.default_window)?,
        _ => None,
    };
    Ok(window.map(|window| window as u32))
}
