//! The `compressed-tensors` library, which llm-compressor saves with: FP8, FP4 and integers.
//!
//! What a config says about activations is passed over. Executors round those by their own rules.

use safetensors::Dtype;
use serde_json::Value;

use super::ModuleTensors;
use crate::{
    PackedFormat, PackedWeight, Result,
    checkpoint::Stored,
    config::Fields,
    quant::{
        QuantMethod, Quantization, REMEDY,
        declared::{allow_only, block_shape},
        fp4::{Fp4Tensors, global_scale},
        int::{IntLayout, IntScheme, IntTensors},
        packed::{CodeLayout, ZeroPointLayout, ZeroPoints},
        targets::Targets,
    },
};

pub(super) const CODES: &str = "weight_packed";
const FORMATS: [&str; 8] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
];

pub(in crate::quant) fn read_config(fields: &Fields) -> Result<Quantization> {
    allow_only(fields, "format", &FORMATS)?;
    if let Some(sparsity) = fields.object("sparsity_config")? {
        allow_only(&sparsity, "format", &["dense"])?;
    }
    for key in ["transform_config", "moe_sparsity_config"] {
        if fields.object(key)?.is_some() {
            return Err(fields.unsupported(format!("`{key}`"), "use a checkpoint without it"));
        }
    }
    let mut declared = Quantization::new(QuantMethod::CompressedTensors);
    let Some(groups) = fields.object("config_groups")? else { return Ok(declared) };
    for name in groups.keys() {
        let Some(group) = groups.object(name)? else { continue };
        allow_only(&group, "format", &FORMATS)?;
        if let Some(weights) = group.object("weights")? {
            add_scheme(&mut declared, &weights, group.get("targets")?.unwrap_or_default())?;
        }
    }
    Ok(declared)
}

fn add_scheme(declared: &mut Quantization, weights: &Fields, targets: Vec<String>) -> Result<()> {
    let kind = weights.get::<String>("type")?.unwrap_or_else(|| "int".into());
    let bits = weights.get::<u32>("num_bits")?.unwrap_or(8);
    let symmetric = weights.get("symmetric")?.unwrap_or(true);
    match (kind.as_str(), bits) {
        ("int", 4 | 8) => {
            allow_only(weights, "strategy", &["tensor", "channel", "group"])?;
            let group = IntScheme::read_group(weights, "group_size")?;
            let order = weights.get::<Value>("actorder")?;
            let reordered = order.is_some_and(|x| x == "group" || x == "dynamic" || x == true);
            let scheme = IntScheme { bits, group, symmetric, reordered };
            declared.ints.push((scheme, Targets::new(targets)));
        }
        ("float", 4 | 8) if !symmetric => {
            return Err(weights.unsupported("`symmetric` false in a float format", REMEDY));
        }
        ("float", 4) => {
            allow_only(weights, "strategy", &["group", "tensor_group"])?;
            let group = weights.required_size("group_size")?;
            let mut formats = [PackedFormat::Mxfp4, PackedFormat::Nvfp4].into_iter();
            let other =
                || weights.unsupported(format!("FP4 with the `group_size` {group}"), REMEDY);
            declared.fp4.push(formats.find(|format| format.group() == group).ok_or_else(other)?);
        }
        ("float", 8) => {
            allow_only(weights, "strategy", &["tensor", "channel", "block"])?;
            let Some(block) = block_shape(weights, "block_structure")? else { return Ok(()) };
            if declared.fp8_block.replace(block).is_some_and(|other| other != block) {
                return Err(weights.unsupported("more than one `block_structure`", REMEDY));
            }
        }
        _ => {
            return Err(
                weights.unsupported(format!("the {bits}-bit weight `type` {kind:?}"), REMEDY)
            );
        }
    }
    Ok(())
}

pub(super) fn take(
    declared: &Quantization,
    tensors: &ModuleTensors,
    shape: [usize; 2],
) -> Result<Option<PackedWeight>> {
    let is_packed = tensors.dtype(CODES).is_some();
    if !is_packed && tensors.dtype("weight") != Some(Dtype::I8) {
        return Ok(None);
    }
    let codes = tensors.take(if is_packed { CODES } else { "weight" })?;
    let scales = tensors.take("weight_scale")?;
    if let Ok(stored) = tensors.take("weight_shape") {
        let found = stored.integers(2)?;
        if found != shape.map(|size| size as i64) {
            return Err(stored.invalid(format!("holds {found:?} but config.json needs {shape:?}")));
        }
    }
    if codes.dtype == Dtype::U8 {
        let fp4 = Fp4Tensors { codes, scales };
        let format = fp4.format(&declared.fp4)?;
        let row_scale = match format {
            PackedFormat::Nvfp4 => global_scale(&tensors.take("weight_global_scale")?, f32::recip)?,
            _ => 1.0,
        };
        return fp4.read(format, shape, row_scale).map(Some);
    }
    let layout = Layout { is_packed, has_one_scale: scales.shape() == [1] };
    let (zero_points, group_index) =
        (tensors.take("weight_zero_point"), tensors.take("weight_g_idx"));
    let ints = IntTensors { module: tensors.module, codes, scales, zero_points, group_index };
    ints.read(&layout, &declared.ints, shape).map(Some)
}

struct Layout {
    is_packed: bool,
    has_one_scale: bool,
}

impl IntLayout for Layout {
    /// Unless they are packed, codes of any width take a byte each.
    fn stored_bits(&self, bits: u32) -> u32 {
        if self.is_packed { bits } else { 8 }
    }

    fn codes(&self, [outputs, inputs]: [usize; 2], bits: u32) -> (Dtype, [usize; 2], CodeLayout) {
        if self.is_packed {
            (Dtype::I32, [outputs, inputs * bits as usize / 32], CodeLayout::Rows)
        } else {
            (Dtype::I8, [outputs, inputs], CodeLayout::SignedRows)
        }
    }

    fn scales(&self, [outputs, groups]: [usize; 2]) -> (Vec<usize>, [usize; 2]) {
        if self.has_one_scale && groups == 1 {
            (vec![1], [0, 0])
        } else {
            (vec![outputs, groups], [groups, 1])
        }
    }

    /// They are either packed as the codes are, but along the outputs, or a signed byte each.
    fn zero_points(
        &self,
        stored: &Stored,
        grid @ [outputs, groups]: [usize; 2],
        bits: u32,
    ) -> Result<ZeroPoints> {
        if stored.dtype == Dtype::I8 {
            let (shape, strides) = self.scales(grid);
            let (bytes, layout) = (stored.array(&shape)?.bytes, ZeroPointLayout::Bytes { strides });
            return Ok(ZeroPoints { bytes, layout, bits, offset: 1 << (bits - 1) });
        }
        let bytes = stored.typed(Dtype::I32, &[(outputs * bits as usize).div_ceil(32), groups])?;
        Ok(ZeroPoints {
            bytes,
            layout: ZeroPointLayout::Words { strides: [groups, 1] },
            bits,
            offset: 0,
        })
    }
}
