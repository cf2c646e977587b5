//! NVIDIA's Model Optimizer: FP8 and NVFP4.

use std::convert::identity;

use safetensors::Dtype;

use super::ModuleTensors;
use crate::{
    PackedFormat, PackedWeight, Result,
    config::Fields,
    quant::{
        QuantMethod, Quantization,
        declared::allow_only,
        fp4::{Fp4Tensors, global_scale},
    },
};

const ALGORITHM: &str = "quant_algo";
/// With the last, `quantized_layers` names an algorithm for each layer.
const ALGORITHMS: [&str; 5] =
    ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"];

/// ModelOpt's own file has its settings under this key, and `config.json` may have.
fn settings(fields: &Fields) -> Result<Fields> {
    Ok(fields.object("quantization")?.unwrap_or_else(|| fields.clone()))
}

pub(in crate::quant) fn names_an_algorithm(fields: &Fields) -> bool {
    settings(fields).is_ok_and(|settings| settings.has(ALGORITHM))
}

pub(in crate::quant) fn read_config(fields: &Fields) -> Result<Quantization> {
    let settings = settings(fields)?;
    let mut has_nvfp4 = is_nvfp4(&settings)?;
    if let Some(layers) = settings.object("quantized_layers")? {
        for name in layers.keys() {
            has_nvfp4 |= layers.object(name)?.map_or(Ok(false), |layer| is_nvfp4(&layer))?;
        }
    }
    let fp4 = has_nvfp4.then_some(PackedFormat::Nvfp4).into_iter().collect();
    Ok(Quantization { fp4, ..Quantization::new(QuantMethod::ModelOpt) })
}

/// Refuses an algorithm that is not supported.
fn is_nvfp4(settings: &Fields) -> Result<bool> {
    allow_only(settings, ALGORITHM, &ALGORITHMS)?;
    let algorithm = settings.get::<String>(ALGORITHM)?.unwrap_or_default();
    let is_nvfp4 = algorithm.to_ascii_uppercase().ends_with("NVFP4");
    let usual = PackedFormat::Nvfp4.group();
    match settings.get::<usize>("group_size")? {
        Some(group) if is_nvfp4 && group != usual => Err(settings.unsupported(
            format!("NVFP4 with the `group_size` {group}"),
            format!("use a checkpoint with groups of {usual}"),
        )),
        _ => Ok(is_nvfp4),
    }
}

pub(super) fn take(
    declared: &Quantization,
    tensors: &ModuleTensors,
    shape: [usize; 2],
) -> Result<Option<PackedWeight>> {
    if tensors.dtype("weight") != Some(Dtype::U8) {
        return Ok(None);
    }
    let fp4 = Fp4Tensors { codes: tensors.take("weight")?, scales: tensors.take("weight_scale")? };
    let format = fp4.format(&declared.fp4)?;
    fp4.read(format, shape, global_scale(&tensors.take("weight_scale_2")?, identity)?).map(Some)
}
