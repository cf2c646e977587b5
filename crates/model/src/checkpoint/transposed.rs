//! A matrix that a checkpoint stores with a column for each output.

use std::ops::Range;

use super::{Array, bytes::Bytes};
use crate::{DType, Tensor};

/// Rows are gathered only when they are asked for, so a load never holds a second copy of the model.
#[derive(Clone, Debug)]
pub struct TransposedWeight {
    /// `[inputs, columns]`.
    pub(crate) stored: Tensor,
    /// Output `i` is column `first + i * step`.
    first: usize,
    step: usize,
    shape: [usize; 2],
}

impl TransposedWeight {
    pub(crate) fn new(stored: Tensor) -> Self {
        Self { first: 0, step: 1, shape: [stored.shape()[1], stored.shape()[0]], stored }
    }

    /// The outputs `first`, `first + 2`, and so on.
    pub(crate) fn every_second_row(&self, first: usize) -> Self {
        Self {
            stored: self.stored.clone(),
            first: self.first + first * self.step,
            step: 2 * self.step,
            shape: [(self.shape[0] - first).div_ceil(2), self.shape[1]],
        }
    }

    /// These outputs, without a copy.
    pub(crate) fn view(&self, rows: Range<usize>) -> Self {
        let (first, shape) = (self.first + rows.start * self.step, [rows.len(), self.shape[1]]);
        Self { first, shape, ..self.clone() }
    }

    /// `[outputs, inputs]`.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn dtype(&self) -> DType {
        self.stored.dtype()
    }

    /// A row-major copy of these outputs' weights.
    pub fn rows(&self, rows: Range<usize>) -> Tensor {
        assert!(rows.start <= rows.end && rows.end <= self.shape[0]);
        let (dtype, shape) = (self.dtype(), vec![rows.len(), self.shape[1]]);
        let bytes = match dtype {
            DType::Bf16 | DType::F16 => self.gather::<2>(rows),
            DType::F32 => self.gather::<4>(rows),
        };
        Tensor { array: Array { bytes: Bytes::new(bytes), shape }, dtype }
    }

    /// For values of `SIZE` bytes.
    fn gather<const SIZE: usize>(&self, rows: Range<usize>) -> Vec<u8> {
        let (values, inputs) = (self.stored.bytes().as_chunks::<SIZE>().0, self.shape[1]);
        let mut gathered = vec![[0; SIZE]; rows.len() * inputs];
        for (input, columns) in values.chunks_exact(self.stored.shape()[1]).enumerate() {
            for (index, row) in rows.clone().enumerate() {
                gathered[index * inputs + input] = columns[self.first + row * self.step];
            }
        }
        gathered.into_flattened()
    }
}
