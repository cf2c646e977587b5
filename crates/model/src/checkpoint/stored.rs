//! A tensor as a safetensors file declares it, before its shape and type are checked.

use std::{path::Path, sync::Arc};

use safetensors::Dtype;

use super::Array;
use crate::{DType, ModelError, Result, Tensor};

/// Buffers that older checkpoints store, though they follow from the config.
const DERIVED: [&str; 4] =
    ["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", ".position_ids"];
/// What an FP8 checkpoint may have calibrated. Executors round activations by their own rules.
const ACTIVATIONS: [&str; 8] =
    [".input", ".output", "activation", ".q", ".k", ".v", ".kv", ".prob_output"];

pub(super) struct Stored {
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

    pub fn is_derived(&self) -> bool {
        DERIVED.iter().any(|suffix| self.name.ends_with(suffix))
    }

    /// Whether it is a part of an FP8 checkpoint that has no bearing on the weights.
    pub fn is_idle_in_fp8(&self) -> bool {
        let name = &self.name;
        if name.ends_with(".weight_zero_point") {
            return self.contents.bytes.iter().all(|&byte| byte == 0);
        }
        let subject = name.strip_suffix("_scale").or_else(|| name.strip_suffix("_zero_point"));
        subject.is_some_and(|subject| ACTIVATIONS.iter().any(|x| subject.ends_with(x)))
    }

    pub fn invalid(&self, problem: String) -> ModelError {
        ModelError::invalid(&self.path, format!("the tensor `{}` {problem}", self.name))
    }

    pub fn wrong_type(&self, remedy: &str) -> ModelError {
        let what = format!("the type {} of the tensor `{}`", self.dtype, self.name);
        ModelError::unsupported(&self.path, what, remedy)
    }

    pub fn has_no_place(&self) -> ModelError {
        let reason = "the model that config.json describes has no place for it";
        ModelError::unsupported(&self.path, format!("the tensor `{}`", self.name), reason)
    }
}
