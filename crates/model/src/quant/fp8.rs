//! Weights in FP8 (e4m3), and the scales that they are multiplied by.

use std::{
    array,
    ops::Range,
    sync::{Arc, LazyLock},
};

use float8::F8E4M3;

use super::BlockShape;
use crate::checkpoint::Array;

static VALUES: LazyLock<[f32; 256]> =
    LazyLock::new(|| array::from_fn(|bits| F8E4M3::from_bits(bits as u8).to_f32()));

/// Row-major, a byte a value. Cloning shares the bytes.
#[derive(Clone, Debug)]
pub struct Fp8Weight {
    pub(crate) array: Array,
    pub(crate) scales: Scales,
}

impl Fp8Weight {
    pub fn shape(&self) -> &[usize] {
        &self.array.shape
    }

    /// As stored, so not yet scaled.
    pub fn bytes(&self) -> &[u8] {
        &self.array.bytes
    }

    /// What a whole row is multiplied by. `None` where rows cross several blocks.
    pub fn row_scale(&self, row: usize) -> Option<f32> {
        self.scales.are_by_row().then(|| self.scales.of_row(row)[0])
    }

    /// A slice along the first dimension.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self { scales: self.scales_from(rows.start), array: self.array.rows(rows) }
    }

    /// One matrix of a stack.
    pub(crate) fn entry(&self, index: usize) -> Self {
        Self { scales: self.scales_from(index), array: self.array.entry(index) }
    }

    /// The scales of a view that starts at `index` along the first dimension.
    fn scales_from(&self, index: usize) -> Scales {
        let shape = self.shape();
        let rows_each: usize = shape[1..shape.len() - 1].iter().product();
        Scales { first_row: self.scales.first_row + index * rows_each, ..self.scales.clone() }
    }

    /// Scaled.
    pub fn to_f32(&self) -> Vec<f32> {
        self.scales.apply(self.bytes())
    }
}

/// One for each block of a matrix, or of each in a stack of matrices. A whole matrix and a row are
/// blocks too, and the last blocks may reach past the edge.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Scales {
    /// `[matrices, rows of blocks, columns of blocks]`.
    pub grid: Arc<[f32]>,
    pub block: BlockShape,
    /// The rows and columns of one matrix.
    pub matrix: [usize; 2],
    /// Where in the stack a view of it starts.
    pub first_row: usize,
}

impl Scales {
    /// The blocks for which a tensor of `shape` has scales of the shape `found`, if there are any.
    /// Only the config can tell the size of a block that is `declared`.
    pub fn block_for(
        shape: &[usize],
        found: &[usize],
        declared: Option<BlockShape>,
    ) -> Option<BlockShape> {
        let (stack, &[rows, columns]) = shape.split_last_chunk()?;
        match *found.strip_prefix(stack)? {
            [] | [1] | [1, 1] => Some([rows, columns]),
            [count] | [count, 1] if count == rows => Some([1, columns]),
            [down, across] => declared.filter(|&[height, width]| {
                [down, across] == [rows.div_ceil(height), columns.div_ceil(width)]
            }),
            _ => None,
        }
    }

    fn are_by_row(&self) -> bool {
        self.block[1] >= self.matrix[1]
    }

    /// Those of the blocks that the view's `row` crosses.
    fn of_row(&self, row: usize) -> &[f32] {
        &self.grid[self.span(row)]
    }

    fn span(&self, row: usize) -> Range<usize> {
        let ([rows, columns], [height, width]) = (self.matrix, self.block);
        let (row, across) = (self.first_row + row, columns.div_ceil(width));
        let band = row / rows * rows.div_ceil(height) + row % rows / height;
        band * across..(band + 1) * across
    }

    /// Adds those of the view's first `rows` rows, with the blocks' size.
    pub fn hash(&self, hasher: &mut blake3::Hasher, rows: usize) {
        let block = self.block.iter().flat_map(|&size| (size as u64).to_le_bytes());
        let scales = self.grid[self.span(0).start..self.span(rows - 1).end].iter();
        hasher.update(&block.chain(scales.flat_map(|x| x.to_le_bytes())).collect::<Vec<_>>());
    }

    /// `bytes` are the view's.
    fn apply(&self, bytes: &[u8]) -> Vec<f32> {
        let (values, mut weights) = (&*VALUES, Vec::with_capacity(bytes.len()));
        for (row, bytes) in bytes.chunks(self.matrix[1]).enumerate() {
            for (run, scale) in bytes.chunks(self.block[1]).zip(self.of_row(row)) {
                weights.extend(run.iter().map(|&bits| values[usize::from(bits)] * scale));
            }
        }
        weights
    }
}
