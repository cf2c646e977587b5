//! An MLP.

use baton_engine::DeviceError;

use super::{Layer, Pass};
use crate::{Machine, linear::Matrix};

pub(super) struct Mlp {
    pub gate_up: Matrix,
    pub down: Matrix,
}

impl Mlp {
    pub fn new(machine: &mut Machine, mlp: &baton_model::Mlp) -> Result<Self, DeviceError> {
        let gate_up = match &mlp.gate {
            Some(gate) => Matrix::gated(machine, gate, &mlp.up, mlp.activation)?,
            None => Matrix::activated(machine, &mlp.up, mlp.activation)?,
        };
        Ok(Self { gate_up, down: Matrix::new(machine, &mlp.down)? })
    }
}

impl Layer for Mlp {
    fn run(
        &self,
        pass: &mut Pass,
        input: &[f32],
        _residual: &[f32],
        out: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        let mut inner = pass.scratch.take();
        self.gate_up.apply(pass.machine, input, &mut inner);
        self.down.apply(pass.machine, &inner, out);
        pass.scratch.give_back(inner);
        Ok(())
    }
}
