//! What happens between an MLP's two matmuls.

use baton_model as model;

use crate::{
    error::Result,
    linear::{Join, Output},
    runtime::{
        Address, Kernel, Launch, Loader, Source, Stream,
        kernels::{
            activation::{Activation, Gate},
            squared_relu,
        },
    },
};

impl Activation {
    /// `None` for one that has no gate.
    pub fn gating(activation: model::Activation) -> Option<Self> {
        let (gate, limit) = match activation {
            model::Activation::Silu => (Gate::Silu, f32::INFINITY),
            model::Activation::GeluTanh => (Gate::GeluTanh, f32::INFINITY),
            model::Activation::ClampedSwiglu { limit } => (Gate::ClampedSwiglu, limit),
            model::Activation::SquaredRelu => return None,
            model::Activation::Gelu => unreachable!("no decoder has it"),
        };
        Some(Self { gate, limit })
    }
}

pub enum Activator {
    /// The first matmul applies it.
    Gated(Activation),
    SquaredRelu(Kernel),
}

impl Activator {
    pub fn new(loader: &Loader, activation: model::Activation) -> Self {
        let ungated = || Self::SquaredRelu(loader.overlapping(Source::new(squared_relu::FILE)));
        Activation::gating(activation).map_or_else(ungated, Self::Gated)
    }

    /// How the first matmul's weights are joined, and what it writes.
    pub fn first_matmul(&self) -> (Join, Output) {
        match self {
            Self::Gated(_) => (Join::Interleaved, Output::Activated),
            Self::SquaredRelu(_) => (Join::Stacked, Output::Bf16),
        }
    }

    /// Does to `x`, which is `[rows, width]`, what the first matmul has not done.
    pub fn finish(
        &self,
        stream: &Stream,
        x: Address,
        [rows, width]: [usize; 2],
        bias: Option<Address>,
    ) -> Result<()> {
        let Self::SquaredRelu(kernel) = self else { return Ok(()) };
        let args = squared_relu::Args { x, bias, rows: rows as u32, width: width as u32 };
        kernel.launch(stream, Launch::covering(rows * width / 8, 256), &args)
    }
}
