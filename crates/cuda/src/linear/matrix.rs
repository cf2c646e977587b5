//! Weights on the GPU. Several of a checkpoint's matrices may be joined into one, so that a single
//! matmul serves Q, K and V, and another serves gate and up.

use std::sync::{Arc, OnceLock};

use super::{
    compact::Compact,
    format::{BLOCK_COLUMNS, Format, Operand, PANEL_ROWS, RUN_ROWS},
};
use crate::{
    error::Result,
    runtime::{Address, Buffer, Gpu},
};

/// `[n, k]`, or one of those for each expert. The buffer has all values, and then all scales.
#[derive(Clone)]
pub struct Matrix {
    pub buffer: Arc<Buffer>,
    pub experts: usize,
    pub n: usize,
    pub k: usize,
    pub format: Format,
    /// For each expert, the input that each stored column multiplies, if they are not in order.
    pub column_order: Option<Arc<Buffer>>,
    /// Set once the weights are on the GPU, if they get a copy.
    pub compact: Arc<OnceLock<Compact>>,
}

impl Matrix {
    pub fn empty(gpu: &Gpu, [experts, n, k]: [usize; 3], format: Format) -> Result<Self> {
        let rows = experts * stored_rows(format, n);
        let buffer = Buffer::new(gpu, value_bytes(format, rows, k) + scale_bytes(format, rows, k))?;
        let (buffer, compact) = (Arc::new(buffer), Arc::default());
        Ok(Self { buffer, experts, n, k, format, column_order: None, compact })
    }

    pub fn address(&self) -> Address {
        self.buffer.address()
    }

    /// The rows from one expert to the next.
    pub fn stored_rows(&self) -> usize {
        stored_rows(self.format, self.n)
    }

    /// The byte at which a row starts, counting through all experts. Only whole panels of packed
    /// rows have a start.
    pub fn values_at(&self, row: usize) -> usize {
        value_bytes(self.format, row, self.k)
    }

    /// The byte at which its scales do.
    pub fn scales_at(&self, row: usize) -> usize {
        self.values_at(self.experts * self.stored_rows()) + scale_bytes(self.format, row, self.k)
    }
}

fn stored_rows(format: Format, n: usize) -> usize {
    if matches!(format, Format::Packed(_)) { n.next_multiple_of(PANEL_ROWS) } else { n }
}

fn value_bytes(format: Format, rows: usize, k: usize) -> usize {
    match format {
        Format::Plain(Operand::Bf16) => 2 * rows * k,
        Format::Plain(_) => rows * k,
        Format::Packed(packing) => {
            rows / PANEL_ROWS * (k / packing.chunk_k()) * packing.chunk_bytes()
        }
    }
}

fn scale_bytes(format: Format, rows: usize, k: usize) -> usize {
    let scales = match format {
        Format::Plain(Operand::Bf16) => 0,
        Format::Plain(Operand::Fp8Blocks) => rows / RUN_ROWS * blocks_with_padding(k),
        Format::Plain(Operand::Fp8Rows) | Format::Packed(_) => rows,
    };
    scales * size_of::<f32>()
}

/// The scales of a run of rows in [`Operand::Fp8Blocks`], which a kernel loads four at a time.
pub fn blocks_with_padding(k: usize) -> usize {
    k.div_ceil(BLOCK_COLUMNS).next_multiple_of(4)
}

pub struct Linear {
    pub matrix: Matrix,
    /// In f32, one for each row. The experts' matmuls add it; of other matmuls, the kernel that reads
    /// their output does.
    pub bias: Option<Arc<Buffer>>,
}

impl Linear {
    pub fn bias_address(&self) -> Option<Address> {
        self.bias.as_deref().map(Buffer::address)
    }
}
