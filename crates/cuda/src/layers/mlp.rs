//! An MLP: one matmul for any gate and up, their activation, and one matmul for down.

use baton_model as model;

use super::{Activator, Builder, Input, Op, Pass, residual::Term};
use crate::{
    error::Result,
    linear::{Linear, Output},
    runtime::Region,
};

pub struct Mlp {
    gate_up: Linear,
    activator: Activator,
    down: Linear,
    x: Region,
    unactivated: Region,
    activated: Region,
    out: Region,
}

impl Mlp {
    pub fn new(
        builder: &mut Builder,
        mlp: &model::Mlp,
        input: &mut Input,
        out: Region,
    ) -> Result<Self> {
        let (width, activator) = (mlp.up.outputs(), Activator::new(builder.loader, mlp.activation));
        builder.require_width("intermediate_size", width)?;
        let gate_up = builder.joined(&mlp.gate_and_up(), activator.first_matmul())?;
        Ok(Self {
            x: input.rows(builder, gate_up.matrix.format.input())?,
            unactivated: builder.rows("gate and up", gate_up.matrix.n),
            activated: builder.rows("activated", width),
            down: builder.linear(&[&mlp.down])?,
            gate_up,
            activator,
            out,
        })
    }
}

impl Op for Mlp {
    fn output(&self) -> Term {
        Term::of_matmul(&self.out, &self.down)
    }

    /// Experts beside the MLP then do their routing while its second matmul loads its weights.
    fn prepare(&self, pass: &Pass) -> Result<()> {
        let (Pass { stream, gemm, .. }, rows) = (pass, pass.rows());
        let [x, unactivated, out] =
            [&self.x, &self.unactivated, &self.activated].map(Region::address);
        match self.activator {
            Activator::Gated(activation) => gemm.multiply_and_activate(
                stream,
                rows,
                x,
                (&self.gate_up, activation),
                unactivated,
                out,
            ),
            Activator::SquaredRelu(_) => {
                gemm.multiply(stream, rows, x, &self.gate_up.matrix, out, Output::Bf16)
            }
        }
    }

    fn run(&self, pass: &Pass) -> Result<()> {
        let (w, rows) = (&self.down.matrix, pass.rows());
        let [x, out] = [&self.activated, &self.out].map(Region::address);
        self.activator.finish(pass.stream, x, [rows, w.k], self.gate_up.bias_address())?;
        pass.gemm.convert_and_multiply(pass.stream, rows, x, w, out)
    }
}
