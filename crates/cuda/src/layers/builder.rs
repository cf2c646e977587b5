//! Collects what a model's layers need, so that weights are copied, kernels compiled and scratch
//! memory allocated once for all of them.

use std::{sync::Arc, thread};

use baton_core::Placement;
use baton_model::{self as model, Weight};

use crate::{
    CudaError,
    error::Result,
    linear::{Gemm, Join, Linear, Matrix, Output, Uploads, Use, quantize::SCALE_BYTES, room_for},
    runtime::{
        Buffer, KernelSet, Loader, Region, Scratch, Stream,
        kernels::{activation::Activation, norm},
    },
    step::Limits,
};

/// What is kept in FP8 (e4m3), which only Hopper's kernels can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fp8 {
    /// The blocks' weights, with a scale for each output, and their inputs, with one for each token.
    pub weights: bool,
    /// Keys and values, with the checkpoint's scales if it has any.
    pub kv: bool,
}

pub struct Builder<'a> {
    pub loader: &'a Loader,
    pub stream: &'a Stream,
    pub limits: Limits,
    pub hidden: usize,
    pub fp8: Fp8,
    pub placement: Placement,
    pub scratch: Scratch,
    pub uploads: Uploads,
    uses: Vec<Use>,
}

impl<'a> Builder<'a> {
    /// For a model in bf16 that is whole on this GPU.
    pub fn new(loader: &'a Loader, stream: &'a Stream, limits: Limits, hidden: usize) -> Self {
        let (fp8, placement, scratch, uploads, uses) = Default::default();
        Self { loader, stream, limits, hidden, fp8, placement, scratch, uploads, uses }
    }

    pub fn with_options(self, fp8: Fp8, placement: Placement) -> Result<Self> {
        let flag = match fp8 {
            Fp8 { weights: true, .. } => Some("--quantization fp8"),
            Fp8 { kv: true, .. } => Some("--kv-cache-dtype fp8"),
            _ => None,
        };
        match flag.filter(|_| self.loader.kernel_set == KernelSet::Portable) {
            Some(flag) => {
                Err(CudaError::Unavailable(format!("{flag} needs a Hopper GPU; leave it out")))
            }
            None => Ok(Self { fp8, placement, ..self }),
        }
    }

    /// Refuses a size that the kernels' 16-byte accesses cannot take as a matmul's input.
    pub fn require_width(&self, name: &str, width: usize) -> Result<()> {
        require_multiple(name, width, if self.fp8.weights { 16 } else { 8 })
    }

    /// The rows that a matmul may touch in a step, the output head's slices included.
    pub fn rows_max(&self) -> usize {
        room_for(self.limits.tokens).max(self.logit_rows_max())
    }

    /// The rows that the output head may touch, whole or in slices of one row a slot.
    pub fn logit_rows_max(&self) -> usize {
        let Limits { logits, slots, .. } = self.limits;
        room_for(logits).max((logits - 1) / slots * slots + room_for(slots))
    }

    /// Scratch memory with `width` bf16 values for each row of a step. That is also enough for the
    /// same values as scaled rows of FP8.
    pub fn rows(&mut self, name: &str, width: usize) -> Region {
        let scale = if self.fp8.weights { SCALE_BYTES } else { 0 };
        self.scratch.activations(name, self.rows_max() * (2 * width + scale))
    }

    /// Scratch memory for [`Gemm::quantize_and_multiply`].
    pub fn quantized_rows(&mut self, width: usize) -> Region {
        let bytes = if self.fp8.weights { self.rows_max() * (width + SCALE_BYTES) } else { 0 };
        self.scratch.activations("quantized", bytes)
    }

    /// A block's matrices that read one input, stacked so that one matmul serves them.
    pub fn linear(&mut self, parts: &[&model::Linear]) -> Result<Linear> {
        self.joined(parts, Join::Stacked, Output::Bf16)
    }

    pub fn joined(
        &mut self,
        parts: &[&model::Linear],
        join: Join,
        output: Output,
    ) -> Result<Linear> {
        let linear = self.uploads.linear(self.stream, parts, join, self.fp8.weights)?;
        self.will_multiply(&linear.matrix, output, self.limits.tokens);
        Ok(linear)
    }

    /// A matrix outside the blocks, which has no bias and stays in bf16.
    pub fn projection(&mut self, linear: &model::Linear) -> Result<Matrix> {
        let matrix = self.uploads.linear(self.stream, &[linear], Join::Stacked, false)?.matrix;
        self.will_multiply(&matrix, Output::Bf16, self.limits.tokens);
        Ok(matrix)
    }

    pub fn table(&mut self, weight: &Weight) -> Result<Matrix> {
        self.uploads.table(self.stream, weight)
    }

    pub fn will_multiply(&mut self, w: &Matrix, output: Output, rows_max: usize) {
        self.uses.push(Use { w: w.clone(), output, rows_max });
    }

    pub fn norm(&self, norm: &model::Norm, width: usize) -> Result<Norm> {
        Norm::new(self.stream, &norm.gains(width), norm.eps)
    }

    /// Copies the weights while the kernels compile, and then gives each matmul its method.
    pub fn finish(self, deterministic: bool) -> Result<(Gemm, Scratch)> {
        let Self { loader, stream, scratch, uploads, uses, .. } = self;
        scratch.allocate(stream)?;
        let mut gemm = thread::scope(|scope| {
            let loading = scope.spawn(|| Gemm::new(loader, &uses));
            uploads.fill(loader)?;
            loading.join().expect("loading kernels does not panic")
        })?;
        gemm.choose_methods(stream, &uses, deterministic)?;
        Ok((gemm, scratch))
    }
}

pub fn require_multiple(name: &str, value: usize, unit: usize) -> Result<()> {
    if value.is_multiple_of(unit) {
        return Ok(());
    }
    Err(CudaError::Unsupported(format!(
        "{name} is {value}, and the GPU needs a multiple of {unit}"
    )))
}

/// An RMS norm on the device.
#[derive(Clone)]
pub struct Norm {
    gain: Arc<Buffer>,
    epsilon: f32,
}

impl Norm {
    pub fn new(stream: &Stream, gains: &[f32], epsilon: f32) -> Result<Self> {
        Ok(Self { gain: Arc::new(Buffer::holding(stream, gains)?), epsilon })
    }

    /// As a kernel takes it. Without a norm, values pass unchanged.
    pub fn argument(norm: Option<&Self>) -> norm::Norm {
        norm::Norm {
            gain: norm.map(|norm| norm.gain.address()),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        }
    }
}

impl TryFrom<model::Activation> for Activation {
    type Error = CudaError;

    fn try_from(activation: model::Activation) -> Result<Self> {
        match activation {
            model::Activation::Silu => Ok(Self::Silu),
            model::Activation::GeluTanh => Ok(Self::GeluTanh),
            model::Activation::ClampedSwiglu { .. } => {
                Err(CudaError::Unsupported("the GPU has no clamped SwiGLU".into()))
            }
        }
    }
}
