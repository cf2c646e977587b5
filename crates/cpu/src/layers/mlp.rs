//! An MLP.

use baton_core::Shard;
use baton_engine::DeviceError;

use super::{Layer, OutputProjection, Pass};
use crate::{Machine, linear::Matrix};

pub(super) struct Mlp {
    gate_up: Matrix,
    down: OutputProjection,
}

impl Mlp {
    pub fn new(
        machine: &mut Machine,
        mlp: &baton_model::Mlp,
        shard: Shard,
    ) -> Result<Self, DeviceError> {
        let columns = baton_model::Mlp::columns([mlp]);
        Ok(Self {
            gate_up: gate_up(machine, &mlp.part(columns, shard))?,
            down: OutputProjection::new(machine, &mlp.down, columns[0], shard)?,
        })
    }
}

/// An MLP's first matmul, with its activation.
pub(super) fn gate_up(
    machine: &mut Machine,
    mlp: &baton_model::Mlp,
) -> Result<Matrix, DeviceError> {
    match &mlp.gate {
        Some(gate) => Matrix::gated(machine, gate, &mlp.up, mlp.activation),
        None => Matrix::activated(machine, &mlp.up, mlp.activation),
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
        pass.project(&self.gate_up, input, &mut inner);
        self.down.run(pass, &mut inner, out)?;
        pass.scratch.give_back(inner);
        Ok(())
    }
}
