//! What a matmul is asked to do.

use super::{Format, Matrix, Operand};
use crate::runtime::{
    Address,
    kernels::{
        activation::{Activation, Gate},
        store::Epilogue,
    },
};

/// Every matmul's buffers have a multiple of this many rows.
pub const TILE_ROWS_MAX: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    Bf16,
    F32,
    /// `activation(gate) * up` in bf16, from interleaved weights.
    Activated,
}

impl Output {
    pub(super) fn epilogue(self) -> Epilogue {
        match self {
            Self::Bf16 => Epilogue::StoreBf16,
            Self::F32 => Epilogue::StoreF32,
            Self::Activated => Epilogue::Activate,
        }
    }
}

/// `[m, k]` times the transpose of `[n, k]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub output: Output,
    pub format: Format,
}

impl Problem {
    pub fn new(m: usize, w: &Matrix, output: Output) -> Self {
        Self { m, n: w.n, k: w.k, output, format: w.format }
    }

    /// The size at which a matmul of these `rows` runs.
    pub(super) fn padded(rows: usize, w: &Matrix, output: Output) -> Self {
        Self::new(padded_rows(rows), w, output)
    }

    /// The length of a plain operand's row in two-byte words, which is all that copying it needs to know.
    pub(super) fn k_words(self) -> usize {
        if self.format.input() == Operand::Bf16 { self.k } else { self.k / 2 }
    }

    pub(super) fn without_activation(self) -> Self {
        if self.output == Output::Activated { Self { output: Output::Bf16, ..self } } else { self }
    }

    /// Of a row as cuBLASLt writes it.
    pub(super) fn row_bytes(self) -> usize {
        self.n * if self.output == Output::F32 { 4 } else { 2 }
    }
}

#[derive(Clone, Copy)]
pub struct Operands {
    pub x: Address,
    pub w: Address,
    pub scales: Address,
    /// A compact copy of w, if that is faster to read.
    pub copy: Option<Address>,
    pub out: Address,
    /// For [`Output::Activated`].
    pub activation: Activation,
    /// With these, x has room for a tile past its last row.
    pub groups: Option<Groups>,
    /// Whether x is still bf16, for a tile that can turn it into FP8.
    pub quantizes_x: bool,
}

impl Operands {
    pub fn new(x: Address, w: &Matrix, out: Address) -> Self {
        let scales = w.address().offset(w.scales_at(0));
        let activation = Activation { gate: Gate::Silu, limit: f32::INFINITY };
        let copy = w.compact.get().filter(|copy| copy.is_faster).map(|copy| copy.buffer.address());
        Self { x, w: w.address(), scales, copy, out, activation, groups: None, quantizes_x: false }
    }
}

/// Rows that are sorted by expert, and listed on the device in groups of up to a tile's.
#[derive(Clone, Copy)]
pub struct Groups {
    pub list: Address,
    pub experts: usize,
    /// One for each row of each expert.
    pub bias: Option<Address>,
    /// Whether the kernels that write the list may still run when the matmul starts.
    pub are_new: bool,
    /// Whether the first row of x stands for every group's.
    pub x_is_one_row: bool,
}

/// The rows that a matmul's buffers need for up to `rows` real ones.
pub fn room_for(rows: usize) -> usize {
    padded_rows(rows).next_multiple_of(TILE_ROWS_MAX)
}

/// Matmuls run at only a few sizes.
fn padded_rows(rows: usize) -> usize {
    rows.next_multiple_of(match rows {
        ..=8 => rows.next_power_of_two(),
        9..=64 => 8,
        65..=256 => 16,
        257..=512 => 32,
        513..=2048 => 64,
        2049..=32_768 => 128,
        _ => 1024,
    })
}

/// A weight matrix, and how it is used.
pub struct Use {
    pub w: Matrix,
    pub output: Output,
    pub rows_max: usize,
    /// Whether its rows come in [`Groups`].
    pub is_grouped: bool,
    /// Whether it gets a compact copy.
    pub has_copy: bool,
}

impl Use {
    pub fn new(w: &Matrix, output: Output, rows_max: usize) -> Self {
        Self { w: w.clone(), output, rows_max, is_grouped: false, has_copy: false }
    }

    /// One for each size at which it can run, in ascending order.
    pub(super) fn problems(&self) -> impl Iterator<Item = Problem> {
        let sizes =
            std::iter::successors(Some(1), |&m| (m < self.rows_max).then(|| padded_rows(m + 1)));
        sizes.map(|m| Problem::new(m, &self.w, self.output))
    }
}
