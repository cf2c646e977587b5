//! An MLP: one matmul for any gate and up, their activation, and one matmul for down.

use baton_model::{self as model, Columns};

use super::{Activator, Builder, Input, Op, OutputProjection, Pass, residual::Term};
use crate::{
    error::Result,
    linear::{Linear, Output},
    runtime::Region,
};

pub struct Mlp {
    gate_up: Linear,
    activator: Activator,
    down: OutputProjection,
    x: Region,
    unactivated: Region,
    activated: Region,
}

impl Mlp {
    /// With `partial`, a shard leaves only its part of those columns in `out`.
    pub fn new(
        builder: &mut Builder,
        whole: &model::Mlp,
        input: &mut Input,
        out: Region,
        partial: Option<Columns>,
    ) -> Result<Self> {
        let [inner, outer] = model::Mlp::columns([whole]);
        builder.require_width("intermediate_size", inner.total())?;
        let mlp = whole.part([inner, partial.unwrap_or(outer)], builder.shard);
        let activator = Activator::new(builder.loader, mlp.activation);
        let gate_up = builder.joined(&mlp.gate_and_up(), activator.first_matmul())?;
        Ok(Self {
            x: input.rows(builder, gate_up.matrix.format.input())?,
            unactivated: builder.rows("gate and up", gate_up.matrix.n),
            activated: builder.rows("activated", mlp.up.outputs()),
            down: match partial {
                Some(_) => OutputProjection::of_part(builder, &mlp.down, inner, out)?,
                None => OutputProjection::new(builder, &whole.down, inner, out)?,
            },
            gate_up,
            activator,
        })
    }
}

impl Op for Mlp {
    fn output(&self) -> Term {
        self.down.term()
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
        let (x, shape) = (self.activated.address(), [pass.rows(), self.gate_up.matrix.n]);
        self.activator.finish(pass.stream, x, shape, self.gate_up.bias_address())?;
        self.down.run(pass, x)
    }
}
