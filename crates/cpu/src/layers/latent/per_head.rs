//! A matrix for each head.

use baton_engine::DeviceError;
use baton_model::Linear;

use crate::{Machine, layers::Pass, linear::Matrix};

pub(super) struct PerHead {
    matrices: Vec<Matrix>,
    inputs: usize,
}

impl PerHead {
    /// The heads' matrices all have one shape.
    pub fn new(
        machine: &mut Machine,
        heads: impl Iterator<Item = Linear>,
    ) -> Result<Self, DeviceError> {
        let (mut matrices, mut inputs) = (Vec::new(), 0);
        for linear in heads {
            inputs = linear.inputs();
            matrices.push(Matrix::new(machine, &linear)?);
        }
        Ok(Self { matrices, inputs })
    }

    /// Of one head.
    pub fn outputs(&self) -> usize {
        self.matrices[0].outputs()
    }

    /// `x` has a row of `x_width` values for each token and head, and `out` gets one of `out_width`.
    /// A matrix reads the start of its rows of `x`, and writes the start of those of `out`.
    pub fn apply(
        &self,
        pass: &mut Pass,
        x: &[f32],
        x_width: usize,
        out: &mut Vec<f32>,
        out_width: usize,
    ) {
        let (heads, outputs) = (self.matrices.len(), self.outputs());
        out.resize(x.len() / x_width * out_width, 0.0);
        let (mut gathered, mut product) = (pass.scratch.take(), pass.scratch.take());
        for (head, matrix) in self.matrices.iter().enumerate() {
            gathered.clear();
            for row in x.chunks(x_width).skip(head).step_by(heads) {
                gathered.extend_from_slice(&row[..self.inputs]);
            }
            pass.project(matrix, &gathered, &mut product);
            let rows = out.chunks_mut(out_width).skip(head).step_by(heads);
            for (row, product) in rows.zip(product.chunks(outputs)) {
                row[..outputs].copy_from_slice(product);
            }
        }
        pass.scratch.give_back(product);
        pass.scratch.give_back(gathered);
    }
}
