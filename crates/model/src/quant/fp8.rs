//! Weights in FP8 (e4m3), and the scales that they are multiplied by.

use std::{ops::Range, sync::Arc};

use super::{Quantization, minifloat};
use crate::{
    Result,
    checkpoint::{Array, Bytes, Checkpoint, Stored},
};

/// What follows a weight's name in that of its scales. Despite its name, the second multiplies too.
const SCALE_SUFFIXES: [&str; 2] = ["_scale", "_scale_inv"];

/// The rows and columns that share a scale.
pub(super) type BlockShape = [usize; 2];

/// Row-major, a byte a value. Cloning shares the bytes.
#[derive(Clone, Debug)]
pub struct Fp8Weight {
    pub(crate) array: Array,
    pub(crate) scales: Scales,
}

impl Fp8Weight {
    /// For tests and benchmarks. `scales` has one for each block, row-major.
    pub fn from_parts(
        shape: [usize; 2],
        bytes: Vec<u8>,
        block: [usize; 2],
        scales: Vec<f32>,
    ) -> Self {
        assert_eq!(bytes.len(), shape[0] * shape[1]);
        assert_eq!(scales.len(), shape[0].div_ceil(block[0]) * shape[1].div_ceil(block[1]));
        Self {
            array: Array { bytes: Bytes::new(bytes), shape: shape.into() },
            scales: Scales { grid: scales.into(), block, matrix: shape, first_row: 0 },
        }
    }

    /// Checks the values in `stored`, and takes their scales.
    pub(crate) fn take(
        checkpoint: &Checkpoint,
        declared: &Quantization,
        stored: &Stored,
        shape: &[usize],
    ) -> Result<Self> {
        let array = stored.array(shape)?;
        let [usual, other] = SCALE_SUFFIXES.map(|suffix| format!("{}{suffix}", stored.name));
        let scales = checkpoint.remove(if checkpoint.has(&other) { &other } else { &usual })?;
        let found = scales.shape();
        let block = Scales::block_for(shape, found, declared.fp8_block);
        let Some((block, &matrix)) = block.zip(shape.last_chunk()) else {
            return Err(scales.invalid(format!(
                "is {found:?}, which for a weight of {shape:?} is neither one scale, nor one for \
                 each row, nor one for each block that config.json declares"
            )));
        };
        let grid = scales.tensor(found)?.to_f32();
        scales
            .refuse_scale(grid.iter().copied().find(|scale| !(0.0..=f32::MAX).contains(scale)))?;
        Ok(Self { array, scales: Scales { grid: grid.into(), block, matrix, first_row: 0 } })
    }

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

    /// The scale of each block that `row` crosses, and the number of columns in a block.
    pub fn scales_of_row(&self, row: usize) -> (&[f32], usize) {
        (self.scales.of_row(row), self.scales.block[1])
    }

    /// The number of rows in a block. `None` for a view that starts within one.
    pub fn block_rows(&self) -> Option<usize> {
        let Scales { block, matrix, first_row, .. } = self.scales;
        (first_row % matrix[0]).is_multiple_of(block[0]).then_some(block[0])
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
    grid: Arc<[f32]>,
    block: BlockShape,
    /// The rows and columns of one matrix.
    matrix: [usize; 2],
    /// Where in the stack a view of it starts.
    first_row: usize,
}

impl Scales {
    /// The blocks for which a tensor of `shape` has scales of the shape `found`, if there are any.
    /// Only the config can tell the size of a block that is `declared`.
    fn block_for(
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
        let mut weights = Vec::with_capacity(bytes.len());
        for (row, bytes) in bytes.chunks(self.matrix[1]).enumerate() {
            for (run, scale) in bytes.chunks(self.block[1]).zip(self.of_row(row)) {
                weights.extend(run.iter().map(|&bits| minifloat::e4m3(bits) * scale));
            }
        }
        weights
    }
}
