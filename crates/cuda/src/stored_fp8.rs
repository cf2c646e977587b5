//! Decides whether a checkpoint that is stored in FP8 is multiplied in FP8.

use baton_model::{Decoder, Model, Weight};

use crate::{
    CudaOptions,
    error::Result,
    runtime::{Gpu, KernelSet},
};

impl CudaOptions {
    /// Turns FP8 weights on if the model is stored so and this GPU can keep them unchanged.
    pub fn suited_to(mut self, Model { decoder, .. }: &Model) -> Result<Self> {
        if !decoder.linears().any(|linear| matches!(linear.weight, Weight::Fp8(_))) {
            return Ok(self);
        }
        let mut obstacle = obstacle_to_fp8(decoder);
        if obstacle.is_none() && self.kernel_set(&Gpu::open(self.ordinal)?) != KernelSet::Hopper {
            obstacle = Some("only Hopper's kernels multiply in FP8");
        }
        match (obstacle, self.fp8.weights) {
            (None, _) => {
                tracing::info!("multiplying in FP8, with the checkpoint's own weights and scales");
                self.fp8.weights = true;
            }
            (Some(why), false) => tracing::info!("widening the FP8 weights to bf16, since {why}"),
            (Some(why @ (IN_BLOCKS | IN_PART)), true) => tracing::warn!(
                "--quantization fp8 rounds weights anew, to one scale for each channel, since {why}"
            ),
            // The executor refuses the flag.
            (Some(_), true) => {}
        }
        Ok(self)
    }
}

const IN_BLOCKS: &str = "the kernels cannot keep the checkpoint's block scales";
const IN_PART: &str = "the checkpoint leaves some layers unquantized";

/// Why no GPU can multiply by the blocks' matrices as they are stored.
fn obstacle_to_fp8(decoder: &Decoder) -> Option<&'static str> {
    let weights = || decoder.linears().map(|linear| &linear.weight);
    if decoder.moes().next().is_some() {
        Some("the FP8 kernels do not cover experts")
    } else if decoder.linears().any(|linear| !linear.inputs().is_multiple_of(16)) {
        Some("the FP8 kernels do not take the model's sizes")
    } else if weights().any(|x| matches!(x, Weight::Fp8(x) if x.row_scale(0).is_none())) {
        Some(IN_BLOCKS)
    } else {
        weights().any(|x| !matches!(x, Weight::Fp8(_))).then_some(IN_PART)
    }
}

#[cfg(test)]
mod tests {
    use baton_conformance::Fixture;

    use super::*;

    #[test]
    fn only_dense_layers_that_are_all_in_scaled_rows_stay_in_fp8() {
        let obstacle = |name| obstacle_to_fp8(&Fixture::tiny(name).model.decoder);
        assert_eq!(["fp8-tensor", "compressed-channel"].map(obstacle), [None; 2]);
        assert_eq!(obstacle("compressed-block"), Some(IN_BLOCKS));
        assert_eq!(obstacle("compressed-tensor"), Some(IN_PART));
        assert!(obstacle("fp8-block-moe").unwrap().contains("experts"));
    }
}
