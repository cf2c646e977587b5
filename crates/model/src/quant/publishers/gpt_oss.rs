//! gpt-oss's MXFP4: one tensor has the codes of all of a layer's experts, and another their scales.

use safetensors::Dtype;

use crate::{
    PackedFormat, PackedWeight, Result, Weight,
    checkpoint::{Array, Checkpoint},
    quant::{
        fp4::Fp4Tensors,
        packed::{CodeLayout, Codes},
    },
};

impl Checkpoint {
    /// Takes `{name}_blocks` and `{name}_scales`, and returns each expert's matrix.
    pub fn mxfp4_stack(
        &self,
        name: &str,
        [experts, outputs, inputs]: [usize; 3],
    ) -> Result<Vec<PackedWeight>> {
        let take = |suffix| self.remove(&format!("{name}_{suffix}"));
        let fp4 = Fp4Tensors { codes: take("blocks")?, scales: take("scales")? };
        let format = fp4.format(&[PackedFormat::Mxfp4])?;
        let groups = fp4.groups(format, inputs)?;
        let shape = vec![experts, outputs, groups, format.group() / 2];
        let blocks = Array { bytes: fp4.codes.typed(Dtype::U8, &shape)?, shape };
        let scales = fp4.scales.array(&[experts, outputs, groups])?;
        let expert = |index| {
            let (bytes, shape) = (blocks.entry(index).bytes, [outputs, inputs]);
            let codes = Codes { bytes, layout: CodeLayout::Rows, shape, bits: 4 };
            let matrix = fp4.matrix(format, codes, scales.entry(index), 1.0)?;
            self.record(Weight::Packed(matrix.clone()));
            Ok(matrix)
        };
        (0..experts).map(expert).collect()
    }
}
