//! AutoAWQ's `gemm` layout: 4-bit integers, with eight outputs in a word.

use safetensors::Dtype;

use super::{ModuleTensors, gptq};
use crate::{
    PackedWeight, Result,
    checkpoint::Stored,
    config::Fields,
    quant::{
        QuantMethod, Quantization,
        declared::allow_only,
        int::{IntLayout, IntScheme},
        packed::{CodeLayout, ZeroPointLayout, ZeroPoints},
        targets::Targets,
    },
};

const BITS: u32 = 4;

pub(in crate::quant) fn read_config(fields: &Fields) -> Result<Quantization> {
    for key in ["version", "format", "checkpoint_format"] {
        allow_only(fields, key, &["gemm"])?;
    }
    if fields.get::<String>("backend")?.as_deref() == Some("llm-awq") {
        return Err(
            fields.unsupported("the `backend` \"llm-awq\"", "use a checkpoint of AutoAWQ's")
        );
    }
    // The second of each pair is the name in AutoAWQ's own file.
    let key = |[usual, own]: [&'static str; 2]| if fields.has(own) { own } else { usual };
    if let Some(bits) = fields.get::<u32>(key(["bits", "w_bit"]))?.filter(|&bits| bits != BITS) {
        return Err(fields.unsupported(format!("{bits}-bit AWQ"), "use a 4-bit checkpoint"));
    }
    let fields = fields.clone().with_defaults(serde_json::json!({"group_size": 128}));
    let group = IntScheme::read_group(&fields, key(["group_size", "q_group_size"]))?;
    // Zero points are stored and subtracted whatever `zero_point` says.
    let scheme = IntScheme { bits: BITS, group, symmetric: false, reordered: false };
    let ints = vec![(scheme, Targets::default())];
    Ok(Quantization { ints, ..Quantization::new(QuantMethod::Awq) })
}

pub(super) fn take(
    declared: &Quantization,
    tensors: &ModuleTensors,
    shape: [usize; 2],
) -> Result<Option<PackedWeight>> {
    gptq::take_tensors(tensors)?.map(|x| x.read(&Awq, &declared.ints, shape)).transpose()
}

struct Awq;

impl IntLayout for Awq {
    fn codes(&self, [outputs, inputs]: [usize; 2], _: u32) -> (Dtype, [usize; 2], CodeLayout) {
        (Dtype::I32, [inputs, outputs.div_ceil(8)], CodeLayout::Awq)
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
        let words = outputs.div_ceil(8);
        let bytes = stored.typed(Dtype::I32, &[groups, words])?;
        Ok(ZeroPoints {
            bytes,
            layout: ZeroPointLayout::AwqWords { strides: [1, words] },
            bits,
            offset: 0,
        })
    }
}
