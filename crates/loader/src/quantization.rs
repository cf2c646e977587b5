//! What `--quantization` means for a checkpoint.

use anyhow::{Result, bail, ensure};
use baton_model::{Model, PackedFormat, QuantMethod, Weight};

use crate::Device;

/// A checkpoint's own files say how it is quantized, so most of these only have to agree with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// Also quantizes a checkpoint that is not quantized yet, as it loads.
    Fp8,
    Awq,
    Gptq,
    /// AWQ or GPTQ.
    MoeWna16,
    CompressedTensors,
    Mxfp4,
    ModelOpt,
    ModelOptFp4,
}

impl Quantization {
    /// Refuses a choice that contradicts the checkpoint, or that the device cannot apply to it.
    pub(crate) fn check(self, model: &Model, device: Device) -> Result<()> {
        self.check_agreement(model)?;
        let has_fp8 = model.tensors().iter().any(|weight| matches!(weight, Weight::Fp8(_)));
        ensure!(
            self != Self::Fp8 || device != Device::Cpu || has_fp8,
            "quantizing this checkpoint would need a Hopper GPU; leave --quantization fp8 out on the CPU"
        );
        Ok(())
    }

    fn check_agreement(self, model: &Model) -> Result<()> {
        let method = model.quant_method;
        let packed = || {
            let weights = model.tensors().iter();
            weights.filter_map(|x| if let Weight::Packed(x) = x { Some(x.format()) } else { None })
        };
        let has = |format| packed().any(|x| x == format);
        let (agrees, asked) = match self {
            Self::Fp8 => (packed().next().is_none(), "FP8"),
            Self::Awq => (method == Some(QuantMethod::Awq), "AWQ"),
            Self::Gptq => (method == Some(QuantMethod::Gptq), "GPTQ"),
            Self::MoeWna16 => {
                (matches!(method, Some(QuantMethod::Awq | QuantMethod::Gptq)), "AWQ or GPTQ")
            }
            Self::CompressedTensors => {
                (method == Some(QuantMethod::CompressedTensors), "compressed-tensors")
            }
            Self::Mxfp4 => (has(PackedFormat::Mxfp4), "MXFP4"),
            Self::ModelOpt => (method == Some(QuantMethod::ModelOpt), "ModelOpt"),
            Self::ModelOptFp4 => (
                method == Some(QuantMethod::ModelOpt) && has(PackedFormat::Nvfp4),
                "ModelOpt's NVFP4",
            ),
        };
        match method {
            _ if agrees => Ok(()),
            Some(method) => bail!(
                "--quantization asks for {asked}, but the checkpoint is quantized otherwise, by the \
                 method {method}; leave the flag out"
            ),
            None => bail!(
                "--quantization asks for {asked}, but the checkpoint is not quantized, and only fp8 \
                 is applied while loading; leave the flag out, or use a quantized checkpoint"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_conformance::Fixture;

    use super::{Quantization::*, *};

    fn open(name: &str) -> Model {
        Fixture::tiny(name).model
    }

    #[track_caller]
    fn check(name: &str, want: &[Quantization]) {
        let all = [Fp8, Awq, Gptq, MoeWna16, CompressedTensors, Mxfp4, ModelOpt, ModelOptFp4];
        let model = open(name);
        assert_eq!(
            all.into_iter()
                .filter(|x| x.check(&model, Device::Cuda(0)).is_ok())
                .collect::<Vec<_>>(),
            want
        );
    }

    #[test]
    fn a_choice_must_agree_with_the_checkpoint() {
        check("llama", &[Fp8]);
        check("fp8-tensor", &[Fp8]);
        check("compressed-channel", &[Fp8, CompressedTensors]);
        check("awq", &[Awq, MoeWna16]);
        check("gptq-moe", &[Gptq, MoeWna16]);
        check("compressed-nvfp4", &[CompressedTensors]);
        check("compressed-mxfp4", &[CompressedTensors, Mxfp4]);
        check("modelopt-nvfp4-moe", &[ModelOpt, ModelOptFp4]);
        let error = Awq.check(&open("gptq"), Device::Cpu).unwrap_err().to_string();
        assert!(error.contains("asks for AWQ") && error.contains("method gptq"), "{error}");
    }

    #[test]
    fn the_cpu_takes_fp8_only_from_a_checkpoint() {
        Fp8.check(&open("fp8-tensor"), Device::Cpu).unwrap();
        assert!(Fp8.check(&open("llama"), Device::Cpu).unwrap_err().to_string().contains("Hopper"));
    }
}
