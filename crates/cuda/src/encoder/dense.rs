//! A matmul with its bias and any activation.

use baton_model::{self as model, Activation};

use super::{Pass, Term, activated_gemm::ActivatedGemm, padding::padded};
use crate::{
    CudaError,
    error::Result,
    layers::Builder,
    linear::{Linear, Output},
    runtime::{
        Address, Kernel, Launch, Source,
        kernels::{bias_activate, ungated::Ungated},
    },
};

/// The rows for which a thread loads the bias once.
const THREAD_ROWS: usize = 4;

pub(super) fn source(activation: Ungated) -> Source {
    Source::new(bias_activate::FILE)
        .with("ACTIVATION_INDEX", activation as u32)
        .with("THREAD_ROWS", THREAD_ROWS)
}

pub struct Dense {
    linear: Linear,
    /// Absent if there is neither a bias nor an activation.
    finish: Option<Kernel>,
    /// Does both at once, with the same bits.
    fused: Option<ActivatedGemm>,
}

impl Dense {
    /// Inputs and outputs are padded with zeros to a multiple of 8.
    pub fn new(
        builder: &mut Builder,
        linear: &model::Linear,
        activation: Option<Activation>,
    ) -> Result<Self> {
        Self::stacked(builder, &[padded(linear, [linear.outputs(), linear.inputs()])], activation)
    }

    /// Of parts that read one input, and need no padding.
    pub(super) fn stacked(
        builder: &mut Builder,
        parts: &[model::Linear],
        activation: Option<Activation>,
    ) -> Result<Self> {
        let ungated = match activation {
            None => Ungated::Identity,
            Some(Activation::Gelu) => Ungated::ExactGelu,
            Some(Activation::GeluTanh) => Ungated::TanhGelu,
            Some(Activation::Silu) => Ungated::PlainSilu,
            Some(other) => {
                return Err(CudaError::Unsupported(format!(
                    "an encoder has the activation {other:?}"
                )));
            }
        };
        let linear = builder.linear(&Vec::from_iter(parts))?;
        let is_needed = linear.bias.is_some() || activation.is_some();
        let fused = activation.and_then(|_| ActivatedGemm::new(builder.loader, &linear, ungated));
        Ok(Self {
            linear,
            fused,
            finish: is_needed.then(|| builder.loader.overlapping(source(ungated))),
        })
    }

    pub fn inputs(&self) -> usize {
        self.linear.matrix.k
    }

    pub fn outputs(&self) -> usize {
        self.linear.matrix.n
    }

    /// `x` and `out` have room for the rows with their [padding](crate::linear::room_for).
    pub fn run(&self, pass: &Pass, rows: usize, x: Address, out: Address) -> Result<()> {
        if let Some(fused) = &self.fused
            && ActivatedGemm::suits(pass.stream, rows, &self.linear)
        {
            return fused.run(pass.stream, rows, x, &self.linear, out);
        }
        let Term { bias, .. } = self.multiply(pass, rows, x, out)?;
        let Some(kernel) = &self.finish else { return Ok(()) };
        let width = self.outputs();
        let args = bias_activate::Args { x: out, bias, rows: rows as u32, width: width as u32 };
        let launch = Launch::covering(rows.div_ceil(THREAD_ROWS) * width / 8, 256);
        kernel.launch(pass.stream, launch, &args)
    }

    /// Only the matmul, for when the kernel that reads its output adds the bias.
    pub fn multiply(&self, pass: &Pass, rows: usize, x: Address, out: Address) -> Result<Term<'_>> {
        pass.gemm.multiply(pass.stream, rows, x, &self.linear.matrix, out, Output::Bf16)?;
        Ok(Term { values: out, bias: self.linear.bias_address(), norm: None })
    }
}
