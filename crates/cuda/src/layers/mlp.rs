//! An MLP: one matmul for any gate and up, their activation, and one matmul for down.

use baton_model::{self as model, Columns};

use super::{
    Activator, Builder, Input, InputProjection, Op, OutputProjection, Pass, residual::Term,
};
use crate::{error::Result, runtime::Region};

pub struct Mlp {
    gate_up: InputProjection,
    activator: Activator,
    down: OutputProjection,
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
        let gate_up =
            InputProjection::joined(builder, &mlp.gate_and_up(), activator.first_matmul(), input)?;
        Ok(Self {
            unactivated: builder.rows("gate and up", gate_up.linear.matrix.n),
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
        let [unactivated, out] = [&self.unactivated, &self.activated].map(Region::address);
        match self.activator {
            Activator::Gated(activation) => {
                self.gate_up.run_and_activate(pass, activation, unactivated, out)
            }
            Activator::SquaredRelu(_) => self.gate_up.run(pass, out),
        }
    }

    fn run(&self, pass: &Pass) -> Result<()> {
        let (x, shape) = (self.activated.address(), [pass.rows(), self.gate_up.linear.matrix.n]);
        self.activator.finish(pass.stream, x, shape, self.gate_up.linear.bias_address())?;
        self.down.run(pass, x)
    }
}
