//! A table with a row for each token. It is held in memory, so no step reads the model's files.

use std::sync::Arc;

use baton_engine::DeviceError;
use baton_model::Tensor;

use crate::{Machine, linear::Matrix, memory::Arena};

/// Cloning shares it.
#[derive(Clone)]
pub(crate) enum Table {
    /// The weights of the head, which then need no second copy.
    Tied(Arc<Matrix>),
    Own(Tensor),
}

impl Table {
    /// All ranks of a process share one copy.
    pub fn copy_of(machine: &mut Machine, table: &Tensor) -> Result<Self, DeviceError> {
        let copy = table.in_memory(|bytes| {
            let mut copy = machine.weights.allocate_block(bytes.len())?;
            let width = bytes.len() / table.shape()[0];
            machine.pool.for_rows(&mut copy[..], width, |index, row| {
                row.copy_from_slice(&bytes[index * width..][..width]);
            });
            Ok(copy)
        });
        copy.map(Self::Own)
    }

    pub fn row(&self, weights: &Arena, index: usize) -> Vec<f32> {
        match self {
            Self::Tied(head) => head.row(weights, index),
            Self::Own(table) => table.rows(index..index + 1).to_f32(),
        }
    }
}
