//! Checks the tensors of a matrix in MXFP4 or NVFP4.

use safetensors::Dtype;

use super::{
    PackedFormat, PackedWeight, ScaleType,
    packed::{CodeLayout, Codes, GroupScales, PackedParts, SCALE_LIMIT},
};
use crate::{
    Result,
    checkpoint::{Array, Stored},
};

/// The tensors of one matrix, or of a stack of them. Every publisher stores both row by row.
pub(super) struct Fp4Tensors {
    pub codes: Stored,
    pub scales: Stored,
}

impl Fp4Tensors {
    /// The format that the type of the scales shows, provided that it is `declared`.
    pub fn format(&self, declared: &[PackedFormat]) -> Result<PackedFormat> {
        let format = match self.scales.dtype {
            Dtype::U8 | Dtype::F8_E8M0 => Some(PackedFormat::Mxfp4),
            Dtype::F8_E4M3 => Some(PackedFormat::Nvfp4),
            _ => None,
        };
        let remedy = "scales must be U8 if the config declares MXFP4, and F8_E4M3 if NVFP4";
        format.filter(|x| declared.contains(x)).ok_or_else(|| self.scales.wrong_type(remedy))
    }

    /// The number of scales for a row of `inputs`.
    pub fn groups(&self, format: PackedFormat, inputs: usize) -> Result<usize> {
        let group = format.group();
        if !inputs.is_multiple_of(group) {
            let what =
                format!("a group size of {group}, which does not divide the {inputs} inputs of");
            return Err(self
                .codes
                .unsupported(&what, "use a checkpoint that leaves it unquantized"));
        }
        Ok(inputs / group)
    }

    /// For tensors that hold one matrix of `[outputs, inputs]`.
    pub fn read(
        &self,
        format: PackedFormat,
        shape @ [outputs, inputs]: [usize; 2],
        row_scale: f32,
    ) -> Result<PackedWeight> {
        let scales = self.scales.array(&[outputs, self.groups(format, inputs)?])?;
        let bytes = self.codes.typed(Dtype::U8, &[outputs, inputs / 2])?;
        self.matrix(
            format,
            Codes { bytes, layout: CodeLayout::Rows, shape, bits: 4 },
            scales,
            row_scale,
        )
    }

    /// `scales` are `[outputs, groups]`.
    pub fn matrix(
        &self,
        format: PackedFormat,
        codes: Codes,
        scales: Array,
        row_scale: f32,
    ) -> Result<PackedWeight> {
        let dtype = if format == PackedFormat::Mxfp4 { ScaleType::E8m0 } else { ScaleType::E4m3 };
        let scales = GroupScales::by_row(scales.bytes, dtype, scales.shape[1]);
        self.scales.refuse_scale(scales.unusable())?;
        Ok(PackedParts { format, codes, scales, zero_points: None, row_scale, column_order: None }
            .into())
    }
}

/// Reads the one scale that NVFP4 has for a whole matrix. `multiplier` converts the stored number.
pub(super) fn global_scale(stored: &Stored, multiplier: impl Fn(f32) -> f32) -> Result<f32> {
    let shape = if stored.shape().iter().all(|&size| size == 1) { stored.shape() } else { &[1] };
    let number = stored.tensor(shape)?.to_f32()[0];
    let scale = multiplier(number);
    stored.refuse_scale((!(f32::MIN_POSITIVE..SCALE_LIMIT).contains(&scale)).then_some(number))?;
    Ok(scale)
}
