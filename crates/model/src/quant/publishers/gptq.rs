//! AutoGPTQ's and GPTQModel's layout: integers, with a run of inputs in a word.

use safetensors::Dtype;
use serde_json::json;

use super::ModuleTensors;
use crate::{
    PackedWeight, Result,
    checkpoint::Stored,
    config::Fields,
    quant::{
        QuantMethod, Quantization,
        declared::allow_only,
        int::{IntLayout, IntScheme, IntTensors},
        packed::{CodeLayout, ZeroPointLayout, ZeroPoints},
        targets::Targets,
    },
};

pub(super) const CODES: &str = "qweight";
/// The first wins, as in `transformers`.
const FORMAT_KEYS: [&str; 2] = ["checkpoint_format", "format"];

pub(in crate::quant) fn read_config(fields: &Fields) -> Result<Quantization> {
    let format_key = FORMAT_KEYS.into_iter().find(|key| fields.has(key)).unwrap_or(FORMAT_KEYS[0]);
    allow_only(fields, format_key, &["gptq", "gptq_v2"])?;
    let is_v2 =
        fields.get::<String>(format_key)?.is_some_and(|x| x.eq_ignore_ascii_case("gptq_v2"));

    let mut ints = vec![scheme(fields)?];
    // Each key is a pattern of layers, and its value overrides the scheme for them.
    if let Some(dynamic) = fields.object("dynamic")? {
        for pattern in dynamic.keys().filter(|pattern| !pattern.starts_with("-:")) {
            let Some(overrides) = dynamic.object(pattern)? else { continue };
            let scheme = scheme(&fields.clone().updated(overrides))?;
            if !ints.contains(&scheme) {
                ints.push(scheme);
            }
        }
    }
    // A layer always has its zero points and its index of groups, so the patterns need no matching.
    let ints = ints.into_iter().map(|scheme| (scheme, Targets::default())).collect();
    // The first version of the format stores each zero point less one.
    let zero_point_offset = if is_v2 { 0 } else { 1 };
    Ok(Quantization { ints, zero_point_offset, ..Quantization::new(QuantMethod::Gptq) })
}

fn scheme(fields: &Fields) -> Result<IntScheme> {
    allow_only(fields, "pack_dtype", &["int32"])?;
    for key in ["is_marlin_format", "adapter", "rotation"] {
        fields.refuse_unless(key, &[json!(false)])?;
    }
    let fields = fields.clone().with_defaults(json!({"group_size": 128}));
    Ok(IntScheme {
        bits: IntScheme::read_bits(&fields, "bits")?.unwrap_or(4),
        group: IntScheme::read_group(&fields, "group_size")?,
        symmetric: fields.get("sym")?.unwrap_or(true),
        reordered: fields.flag("desc_act")?,
    })
}

pub(super) fn take(
    declared: &Quantization,
    tensors: &ModuleTensors,
    shape: [usize; 2],
) -> Result<Option<PackedWeight>> {
    let layout = Gptq { zero_point_offset: declared.zero_point_offset };
    take_tensors(tensors)?.map(|x| x.read(&layout, &declared.ints, shape)).transpose()
}

/// AWQ's have the same names.
pub(super) fn take_tensors<'a>(tensors: &ModuleTensors<'a>) -> Result<Option<IntTensors<'a>>> {
    if tensors.dtype(CODES).is_none() {
        return Ok(None);
    }
    Ok(Some(IntTensors {
        module: tensors.module,
        codes: tensors.take(CODES)?,
        scales: tensors.take("scales")?,
        zero_points: tensors.take("qzeros"),
        group_index: tensors.take("g_idx"),
    }))
}

struct Gptq {
    zero_point_offset: u8,
}

impl IntLayout for Gptq {
    fn codes(&self, [outputs, inputs]: [usize; 2], bits: u32) -> (Dtype, [usize; 2], CodeLayout) {
        (Dtype::I32, [inputs * bits as usize / 32, outputs], CodeLayout::Gptq)
    }

    fn scales(&self, [outputs, groups]: [usize; 2]) -> (Vec<usize>, [usize; 2]) {
        (vec![groups, outputs], [1, outputs])
    }

    fn zero_points(
        &self,
        stored: &Stored,
        [outputs, groups]: [usize; 2],
        bits: u32,
    ) -> Result<ZeroPoints> {
        let words = (outputs * bits as usize).div_ceil(32);
        Ok(ZeroPoints {
            bytes: stored.typed(Dtype::I32, &[groups, words])?,
            layout: ZeroPointLayout::Words { strides: [1, words] },
            bits,
            offset: self.zero_point_offset,
        })
    }

    /// Qwen3.5's checkpoints declare the first version but store the second's zero points. Those of
    /// a symmetric scheme are all alike, so the mistake leaves no doubt about the weights.
    fn are_symmetric(&self, stored: &Stored, grid: [usize; 2], bits: u32) -> Result<bool> {
        let declared = self.zero_points(stored, grid, bits)?;
        Ok(declared.are_symmetric(grid) || ZeroPoints { offset: 0, ..declared }.are_symmetric(grid))
    }
}
