//! The part of `config.json` that says how weights are quantized. Only FP8 (e4m3) is accepted.
//!
//! A tensor's own type says whether it is in FP8, so the lists of layers to quantize or to ignore
//! need no reading.

mod fp8;

use std::num::NonZeroUsize;

pub use self::fp8::Fp8Weight;
pub(crate) use self::fp8::Scales;
use crate::{Result, config::Fields};

/// The second is what early versions of `compressed-tensors` wrote.
const KEYS: [&str; 2] = ["quantization_config", "compression_config"];
/// The formats of `compressed-tensors` that store one value for each weight.
const UNPACKED_FORMATS: [&str; 4] =
    ["float-quantized", "naive-quantized", "mixed-precision", "dense"];
const REMEDY: &str = "use a checkpoint in bf16, f16, f32 or FP8";

/// The rows and columns that share a scale.
pub(crate) type BlockShape = [usize; 2];

#[derive(Clone, Copy)]
pub(crate) struct Quantization {
    /// Of the weights that have neither one scale nor one for each row.
    pub block: Option<BlockShape>,
}

impl Quantization {
    /// `None` for an ordinary checkpoint.
    pub fn read(config: &Fields) -> Result<Option<Self>> {
        for key in KEYS {
            let Some(fields) = config.object(key)? else { continue };
            let block = match fields.require::<String>("quant_method")?.as_str() {
                "fp8" => fp8(&fields)?,
                "compressed-tensors" => compressed_tensors(&fields)?,
                other => {
                    let what = format!("`quant_method` {other:?} in `{key}`");
                    let remedy = format!("it would need {}; {REMEDY}", describe(&fields));
                    return Err(fields.unsupported(what, remedy));
                }
            };
            return Ok(Some(Self { block }));
        }
        Ok(None)
    }

    /// The weights that `config` declares, in words, if they cannot be read.
    pub fn unsupported_format(config: &Fields) -> Option<String> {
        let declared = KEYS.iter().find_map(|key| config.object(key).ok().flatten())?;
        Self::read(config).is_err().then(|| describe(&declared))
    }
}

/// Names the format by the most telling key that it has.
fn describe(fields: &Fields) -> String {
    let keys = ["quant_algo", "expert_dtype", "format", "quant_method"];
    let name = keys.iter().find_map(|key| fields.get::<String>(key).ok().flatten());
    format!("weights quantized as {}", name.as_deref().unwrap_or("it declares"))
}

fn fp8(fields: &Fields) -> Result<Option<BlockShape>> {
    allow_only(fields, "fmt", &["e4m3"])?;
    allow_only(fields, "expert_dtype", &["fp8"])?;
    block(fields, "weight_block_size")
}

fn compressed_tensors(fields: &Fields) -> Result<Option<BlockShape>> {
    allow_only(fields, "format", &UNPACKED_FORMATS)?;
    if let Some(sparsity) = fields.object("sparsity_config")? {
        allow_only(&sparsity, "format", &["dense"])?;
    }
    for key in ["transform_config", "moe_sparsity_config"] {
        if fields.object(key)?.is_some() {
            return Err(fields.unsupported(format!("`{key}`"), "use a checkpoint without it"));
        }
    }
    let Some(groups) = fields.object("config_groups")? else { return Ok(None) };
    let mut shared = None;
    for name in groups.keys() {
        let Some(group) = groups.object(name)? else { continue };
        let Some(block) = compressed_group(&group)? else { continue };
        if shared.replace(block).is_some_and(|other| other != block) {
            return Err(fields.unsupported("more than one `block_structure`", REMEDY));
        }
    }
    Ok(shared)
}

fn compressed_group(group: &Fields) -> Result<Option<BlockShape>> {
    allow_only(group, "format", &UNPACKED_FORMATS)?;
    let Some(weights) = group.object("weights")? else { return Ok(None) };
    let kind = weights.get::<String>("type")?.unwrap_or_else(|| "int".into());
    let bits = weights.get::<u32>("num_bits")?.unwrap_or(8);
    if (kind.as_str(), bits) != ("float", 8) {
        return Err(weights.unsupported(format!("the {bits}-bit weight `type` {kind:?}"), REMEDY));
    }
    if weights.get("symmetric")? == Some(false) {
        return Err(weights.unsupported("`symmetric` false", "use a checkpoint without it"));
    }
    allow_only(&weights, "strategy", &["tensor", "channel", "block"])?;
    block(&weights, "block_structure")
}

fn block(fields: &Fields, key: &str) -> Result<Option<BlockShape>> {
    Ok(fields.get::<[NonZeroUsize; 2]>(key)?.map(|block| block.map(NonZeroUsize::get)))
}

fn allow_only(fields: &Fields, key: &str, known: &[&str]) -> Result<()> {
    match fields.get::<String>(key)?.filter(|value| !known.contains(&value.as_str())) {
        Some(other) => Err(fields.unsupported(
            format!("the quantization's `{key}` {other:?}"),
            format!("use a checkpoint with {}", known.join(" or ")),
        )),
        None => Ok(()),
    }
}
