//! A gated MLP: one matmul for gate and up, with their activation, and one for down.

use baton_model as model;

use super::{Builder, Op, Pass, residual::Term};
use crate::{
    error::Result,
    linear::{Join, Linear, Operand, Output},
    runtime::{Region, kernels::activation::Activation},
};

pub struct Mlp {
    gate_up: Linear,
    activation: Activation,
    down: Linear,
    x: Region,
    unactivated: Region,
    activated: Region,
    out: Region,
}

impl Mlp {
    pub fn new(builder: &mut Builder, mlp: &model::Mlp, x: Region, out: Region) -> Result<Self> {
        let (width, activation) = (mlp.up.outputs(), mlp.activation.into());
        builder.require_width("intermediate_size", width)?;
        Ok(Self {
            gate_up: builder.joined(&mlp.gate_and_up(), Join::Interleaved, Output::Activated)?,
            activation,
            down: builder.linear(&[&mlp.down])?,
            x,
            unactivated: builder.rows("gate and up", 2 * width),
            activated: builder.rows("activated", width),
            out,
        })
    }
}

impl Op for Mlp {
    fn input(&self) -> Operand {
        self.gate_up.matrix.format.input()
    }

    fn output(&self) -> Term {
        Term::of_matmul(&self.out, &self.down)
    }

    /// Experts beside the MLP then do their routing while its second matmul loads its weights.
    fn prepare(&self, pass: &Pass) -> Result<()> {
        let [x, unactivated, out] =
            [&self.x, &self.unactivated, &self.activated].map(Region::address);
        let gate_up = (&self.gate_up, self.activation);
        pass.gemm.multiply_and_activate(pass.stream, pass.rows(), x, gate_up, unactivated, out)
    }

    fn run(&self, pass: &Pass) -> Result<()> {
        let [x, out] = [&self.activated, &self.out].map(Region::address);
        pass.gemm.convert_and_multiply(pass.stream, pass.rows(), x, &self.down.matrix, out)
    }
}
