//! The rows of FP8 that `fp8.cuh` describes: making them, and which checkpoints have them.

use std::ops::Range;

use baton_model::{DType, LayerWeights, Model};

use crate::{
    CudaOptions, Fp8,
    driver::{Address, Gpu, Kernel, Launch, Stream},
    error::Result,
    kernels::{self, Family, Loader, Shape},
    weights::Matrix,
};

pub const SCALE_BYTES: usize = 128;

/// Of a token's row of `width` values.
pub fn row_bytes(width: usize, fp8: bool) -> usize {
    if fp8 { width + SCALE_BYTES } else { 2 * width }
}

impl CudaOptions {
    /// Turns FP8 weights on if the model is stored so and this GPU can keep them unchanged.
    pub fn suited_to(mut self, model: &Model) -> Result<Self> {
        if !model.weights.has_fp8() {
            return Ok(self);
        }
        let mut obstacle = obstacle_to_fp8(model);
        if obstacle.is_none() && self.loader(&Gpu::open(self.ordinal)?).family != Family::Hopper {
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

/// Why no GPU can multiply by the layers' matrices as they are stored.
fn obstacle_to_fp8(model: &Model) -> Option<&'static str> {
    let layers = &model.weights.layers;
    let matrices = || layers.iter().flat_map(LayerWeights::linears).map(|linear| &linear.weight);
    if model.spec.experts.is_some() {
        Some("the FP8 kernels do not cover experts")
    } else if Shape::of(&model.spec, Fp8 { weights: true, kv: false }).is_err() {
        Some("the FP8 kernels do not take the model's sizes")
    } else if matrices().any(|x| x.dtype() == DType::Fp8 && x.row_scale(0).is_none()) {
        Some(IN_BLOCKS)
    } else {
        matrices().any(|x| x.dtype() != DType::Fp8).then_some(IN_PART)
    }
}

#[repr(C)]
struct Args {
    from: Address,
    to: Address,
    width: u32,
}

/// For the inputs of products.
pub struct Quantizer(Kernel);

impl Quantizer {
    pub fn new(loader: Loader) -> Result<Self> {
        Ok(Self(loader.overlapping(kernels::quantize())?))
    }

    pub fn run(
        &self,
        stream: &Stream,
        rows: usize,
        width: usize,
        from: Address,
        to: Address,
    ) -> Result<()> {
        let threads = width.div_ceil(32).next_multiple_of(32).min(1024);
        let launch = Launch { shared_bytes: 2 * width, ..Launch::new(rows, threads) };
        self.0.launch(stream, launch, &Args { from, to, width: width as u32 })
    }
}

#[repr(C)]
struct WeightArgs {
    from: Address,
    values: Address,
    scales: Address,
    width: u32,
}

pub struct WeightQuantizer(Kernel);

impl WeightQuantizer {
    pub fn new(loader: Loader) -> Result<Self> {
        Ok(Self(loader.ordered(kernels::quantize_weights())?))
    }

    /// `from` has just those `rows` of the matrix, in bf16.
    pub fn run(
        &self,
        stream: &Stream,
        from: Address,
        to: &Matrix,
        rows: Range<usize>,
    ) -> Result<()> {
        let [values, scales] = [to.values_at(rows.start), to.scales_at(rows.start)]
            .map(|at| to.buffer.address().offset(at));
        let launch = Launch { shared_bytes: 2 * to.k, ..Launch::new(rows.len(), 256) };
        self.0.launch(stream, launch, &WeightArgs { from, values, scales, width: to.k as u32 })
    }
}

#[cfg(test)]
mod tests {
    use baton_conformance::Fixture;

    use super::*;

    #[test]
    fn only_dense_layers_that_are_all_in_scaled_rows_stay_in_fp8() {
        let obstacle = |name| obstacle_to_fp8(&Fixture::tiny(name).model);
        assert_eq!(["fp8-tensor", "compressed-channel"].map(obstacle), [None; 2]);
        assert_eq!(obstacle("compressed-block"), Some(IN_BLOCKS));
        assert_eq!(obstacle("compressed-tensor"), Some(IN_PART));
        assert!(obstacle("fp8-block-moe").unwrap().contains("experts"));
    }
}
