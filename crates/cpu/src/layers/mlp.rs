//! A gated MLP.

use baton_engine::DeviceError;

use super::{Layer, Pass};
use crate::{Machine, linear::Matrix};

pub(super) struct Mlp {
    pub gate_up: Matrix,
    pub down: Matrix,
}

impl Mlp {
    pub fn new(machine: &mut Machine, mlp: &baton_model::Mlp) -> Result<Self, DeviceError> {
        Ok(Self {
            gate_up: Matrix::gated(machine, &mlp.gate, &mlp.up, mlp.activation)?,
            down: Matrix::new(machine, &mlp.down)?,
        })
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
