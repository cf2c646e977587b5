//! Each publisher's config, and its names and layouts of tensors.

pub(super) mod awq;
pub(super) mod compressed_tensors;
mod gpt_oss;
pub(super) mod gptq;
pub(super) mod modelopt;

use safetensors::Dtype;

use super::{PackedWeight, QuantMethod, Quantization};
use crate::{
    Result,
    checkpoint::{Checkpoint, Stored},
};

impl Quantization {
    /// The tensors that can hold the codes of the matrix `{module}.weight`, apart from that one.
    pub fn code_names(module: &str) -> [String; 2] {
        [gptq::CODES, compressed_tensors::CODES].map(|codes| format!("{module}.{codes}"))
    }

    /// Takes the matrix `{module}.weight` if it is stored packed. `shape` is `[outputs, inputs]`.
    pub fn take_packed(
        &self,
        checkpoint: &Checkpoint,
        module: &str,
        shape: [usize; 2],
    ) -> Result<Option<PackedWeight>> {
        let tensors = ModuleTensors { checkpoint, module };
        match self.method {
            QuantMethod::Awq => awq::take(self, &tensors, shape),
            QuantMethod::CompressedTensors => compressed_tensors::take(self, &tensors, shape),
            QuantMethod::Gptq => gptq::take(self, &tensors, shape),
            QuantMethod::ModelOpt => modelopt::take(self, &tensors, shape),
            QuantMethod::Fp8 | QuantMethod::Mxfp4 => Ok(None),
        }
    }
}

/// The tensors of one linear layer.
struct ModuleTensors<'a> {
    checkpoint: &'a Checkpoint,
    module: &'a str,
}

impl ModuleTensors<'_> {
    /// `None` if there is no such tensor.
    fn dtype(&self, name: &str) -> Option<Dtype> {
        self.checkpoint.dtype(&format!("{}.{name}", self.module))
    }

    fn take(&self, name: &str) -> Result<Stored> {
        self.checkpoint.remove(&format!("{}.{name}", self.module))
    }
}
