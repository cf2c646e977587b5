//! The matmul that ends an op. A shard has only some columns of its input, and computes only some of
//! its outputs, so both are gathered.

use baton_core::Shard;
use baton_engine::DeviceError;
use baton_model::{Columns, Linear};

use super::Pass;
use crate::{Machine, linear::Matrix};

pub(super) struct OutputProjection {
    matrix: Matrix,
    inputs: Columns,
    outputs: Columns,
}

impl OutputProjection {
    /// `linear` is whole, and the shards have computed its input in these `inputs`.
    pub fn new(
        machine: &mut Machine,
        linear: &Linear,
        inputs: Columns,
        shard: Shard,
    ) -> Result<Self, DeviceError> {
        let outputs = Columns::of([linear]);
        Ok(Self { matrix: Matrix::new(machine, &linear.part(outputs, shard))?, inputs, outputs })
    }

    /// `x` has this shard's columns, and is left with all of them.
    pub fn run(
        &self,
        pass: &mut Pass,
        x: &mut Vec<f32>,
        out: &mut Vec<f32>,
    ) -> Result<(), DeviceError> {
        pass.group.all_gather(self.inputs, x)?;
        pass.project(&self.matrix, x, out);
        pass.group.all_gather(self.outputs, out)
    }
}
