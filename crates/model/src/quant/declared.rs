//! What a folder declares about its quantization.

use std::{fmt, num::NonZeroUsize};

use super::{PackedFormat, fp8::BlockShape, int::IntScheme, targets::Targets};
use crate::{Result, config::Fields};

/// Whose conventions a checkpoint follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuantMethod {
    Awq,
    CompressedTensors,
    Fp8,
    Gptq,
    ModelOpt,
    Mxfp4,
}

impl QuantMethod {
    pub(super) const ALL: [Self; 6] =
        [Self::Awq, Self::CompressedTensors, Self::Fp8, Self::Gptq, Self::ModelOpt, Self::Mxfp4];

    /// As `quant_method` spells it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Awq => "awq",
            Self::CompressedTensors => "compressed-tensors",
            Self::Fp8 => "fp8",
            Self::Gptq => "gptq",
            Self::ModelOpt => "modelopt",
            Self::Mxfp4 => "mxfp4",
        }
    }
}

impl fmt::Display for QuantMethod {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The schemes that a checkpoint's matrices may have.
#[derive(Clone)]
pub(crate) struct Quantization {
    pub method: QuantMethod,
    /// Of the FP8 weights that have neither one scale nor one for each row.
    pub(super) fp8_block: Option<BlockShape>,
    pub(super) ints: Vec<(IntScheme, Targets)>,
    pub(super) fp4: Vec<PackedFormat>,
    /// What the stored zero points lack.
    pub(super) zero_point_offset: u8,
}

impl Quantization {
    /// With no schemes yet.
    pub(super) fn new(method: QuantMethod) -> Self {
        Self { method, fp8_block: None, ints: Vec::new(), fp4: Vec::new(), zero_point_offset: 0 }
    }
}

pub(super) fn block_shape(fields: &Fields, key: &str) -> Result<Option<BlockShape>> {
    Ok(fields.get::<[NonZeroUsize; 2]>(key)?.map(|block| block.map(NonZeroUsize::get)))
}

/// Refuses a value of `key` that is not among `known`, in any case of letters.
pub(super) fn allow_only(fields: &Fields, key: &str, known: &[&str]) -> Result<()> {
    let is_known = |value: &str| known.iter().any(|known| value.eq_ignore_ascii_case(known));
    match fields.get::<String>(key)?.filter(|value| !is_known(value)) {
        Some(other) => Err(fields.unsupported(
            format!("the quantization's `{key}` {other:?}"),
            format!("use a checkpoint with {}", known.join(" or ")),
        )),
        None => Ok(()),
    }
}
