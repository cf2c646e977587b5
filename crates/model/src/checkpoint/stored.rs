//! A tensor as a safetensors file declares it, before its shape and type are checked.

use std::{path::Path, sync::Arc};

use safetensors::Dtype;

use super::{Array, Bytes};
use crate::{DType, ModelError, Result, Tensor};

/// Buffers that older checkpoints store, though they follow from the config.
const DERIVED: [&str; 4] =
    ["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", ".position_ids"];
/// What a quantized checkpoint may have calibrated. Executors round activations by their own rules.
const ACTIVATIONS: [&str; 9] =
    [".input", ".input_global", ".output", "activation", ".q", ".k", ".v", ".kv", ".prob_output"];

#[derive(Clone)]
pub(crate) struct Stored {
    pub name: String,
    pub path: Arc<Path>,
    pub dtype: Dtype,
    pub contents: Array,
}

impl Stored {
    pub fn shape(&self) -> &[usize] {
        &self.contents.shape
    }

    /// Its contents, provided that it has this shape.
    pub fn array(&self, shape: &[usize]) -> Result<Array> {
        match self.shape() {
            found if found == shape => Ok(self.contents.clone()),
            found => Err(self.invalid(format!("is {found:?} but config.json needs {shape:?}"))),
        }
    }

    /// Its bytes, provided that it has this type and shape.
    pub fn typed(&self, dtype: Dtype, shape: &[usize]) -> Result<Bytes> {
        if self.dtype != dtype {
            return Err(self.wrong_type(&format!("its format stores {dtype} there")));
        }
        Ok(self.array(shape)?.bytes)
    }

    pub fn tensor(&self, shape: &[usize]) -> Result<Tensor> {
        let dtype = match self.dtype {
            Dtype::BF16 => DType::Bf16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            _ => return Err(self.wrong_type("use a checkpoint with bf16, f16 or f32 there")),
        };
        Ok(Tensor { array: self.array(shape)?, dtype })
    }

    pub fn integers(&self, len: usize) -> Result<Vec<i64>> {
        let bytes = self.array(&[len])?.bytes;
        match self.dtype {
            Dtype::I64 => Ok(bytes.as_chunks().0.iter().map(|&x| i64::from_le_bytes(x)).collect()),
            Dtype::I32 => {
                Ok(bytes.as_chunks().0.iter().map(|&x| i32::from_le_bytes(x).into()).collect())
            }
            _ => Err(self.wrong_type("it must hold 32-bit or 64-bit integers")),
        }
    }

    pub fn equals(&self, other: &Self) -> bool {
        (self.dtype, self.shape()) == (other.dtype, other.shape())
            && *self.contents.bytes == *other.contents.bytes
    }

    pub fn is_derived(&self) -> bool {
        DERIVED.iter().any(|suffix| self.name.ends_with(suffix))
    }

    /// Whether only a quantizer would have stored it so.
    pub fn is_quantized(&self) -> bool {
        matches!(self.dtype, Dtype::F8_E4M3 | Dtype::U8 | Dtype::I32)
    }

    /// Whether it is a part of a quantized checkpoint that has no bearing on the outputs. AutoGPTQ
    /// gives a bias of zeros to each layer that has none.
    pub fn is_idle_if_quantized(&self) -> bool {
        let name = &self.name;
        if name.ends_with(".weight_zero_point") || name.ends_with(".bias") {
            return self.contents.bytes.iter().all(|&byte| byte == 0);
        }
        let subject = name.strip_suffix("_scale").or_else(|| name.strip_suffix("_zero_point"));
        subject.is_some_and(|subject| ACTIVATIONS.iter().any(|x| subject.ends_with(x)))
    }

    pub fn invalid(&self, problem: String) -> ModelError {
        ModelError::invalid(&self.path, format!("the tensor `{}` {problem}", self.name))
    }

    /// Fails if a scale of this tensor was found to be `unusable`.
    pub fn refuse_scale(&self, unusable: Option<f32>) -> Result<()> {
        let Some(scale) = unusable else { return Ok(()) };
        Err(self.invalid(format!("holds the scale {scale:e}; quantize the model again")))
    }

    /// `what` ends in a preposition, which the tensor's name follows.
    pub fn unsupported(&self, what: &str, remedy: &str) -> ModelError {
        ModelError::unsupported(&self.path, format!("{what} the tensor `{}`", self.name), remedy)
    }

    pub fn wrong_type(&self, remedy: &str) -> ModelError {
        self.unsupported(&format!("the type {} of", self.dtype), remedy)
    }

    pub fn has_no_place(&self) -> ModelError {
        let reason = "the model that config.json describes has no place for it";
        ModelError::unsupported(&self.path, format!("the tensor `{}`", self.name), reason)
    }
}
