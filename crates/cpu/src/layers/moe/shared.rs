//! The expert that every token goes to. Each rank has it.

use baton_core::Shard;
use baton_engine::DeviceError;

use crate::{
    Machine,
    layers::{Layer, Mlp, Pass},
    linear::Matrix,
    math,
};

pub(super) struct SharedExpert {
    mlp: Mlp,
    gate: Option<Matrix>,
}

impl SharedExpert {
    pub fn new(
        machine: &mut Machine,
        baton_model::SharedExpert { mlp, gate }: &baton_model::SharedExpert,
        shard: Shard,
    ) -> Result<Self, DeviceError> {
        let gate = gate.as_ref().map(|gate| Matrix::new(machine, gate)).transpose()?;
        Ok(Self { mlp: Mlp::new(machine, mlp, shard)?, gate })
    }

    /// Adds its output for each row of `input` to that row of `sums`.
    pub fn add(&self, pass: &mut Pass, input: &[f32], sums: &mut [f32]) -> Result<(), DeviceError> {
        let (mut outputs, mut gates) = (pass.scratch.take(), pass.scratch.take());
        self.mlp.run(pass, input, input, &mut outputs)?;
        if let Some(gate) = &self.gate {
            pass.project(gate, input, &mut gates);
            for (row, &gate) in outputs.chunks_exact_mut(gate.inputs()).zip(&gates) {
                let weight = math::sigmoid(gate);
                row.iter_mut().for_each(|value| *value *= weight);
            }
        }
        sums.iter_mut().zip(&outputs).for_each(|(sum, x)| *sum += x);
        pass.scratch.give_back(gates);
        pass.scratch.give_back(outputs);
        Ok(())
    }
}
