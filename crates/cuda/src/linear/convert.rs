//! Turns a matmul's input from bf16 into what its weights need: FP8, or columns in their order.

use super::{Groups, Matrix, Operand, Use, problem::TILE_ROWS_MAX, room_for};
use crate::{
    error::Result,
    runtime::{
        Address, Buffer, Kernel, Launch, Loader, Source, Stream,
        kernels::{permute, quantize, quantize_blocks},
    },
};

pub struct Converter {
    by_row: Kernel,
    by_block: Kernel,
    permute: Kernel,
    /// Holds the input of one matmul at a time.
    pub converted: Buffer,
}

impl Converter {
    /// `None` if none of the `uses` needs it.
    pub fn new(loader: &Loader, uses: &[Use]) -> Result<Option<Self>> {
        let bytes = |Use { w, rows_max, .. }: &Use| {
            let rows = room_for(*rows_max) + TILE_ROWS_MAX;
            is_needed(w).then(|| rows * w.format.input().row_bytes(w.k))
        };
        let kernel = |file| loader.overlapping(Source::new(file));
        let converter = |bytes| {
            Ok(Self {
                by_row: kernel(quantize::FILE),
                by_block: kernel(quantize_blocks::FILE),
                permute: kernel(permute::FILE),
                converted: Buffer::new(&loader.gpu, bytes)?,
            })
        };
        uses.iter().filter_map(bytes).max().map(converter).transpose()
    }

    /// Returns where the rows are, and the groups as they then are.
    pub fn run(
        &self,
        stream: &Stream,
        rows: usize,
        from: Address,
        w: &Matrix,
        groups: Option<Groups>,
    ) -> Result<(Address, Option<Groups>)> {
        let (to, width) = (self.converted.address(), w.k as u32);
        let x_is_one_row = groups.is_some_and(|groups| groups.x_is_one_row);
        if let Some(order) = &w.column_order {
            let (order, list) = (order.address(), groups.map(|groups| groups.list));
            let args =
                permute::Args { from, to, order, groups: list, pairs: width / 2, x_is_one_row };
            self.permute.launch(stream, Launch::new(rows * w.k.div_ceil(256), 128), &args)?;
            // Each expert has its own order.
            return Ok((to, groups.map(|groups| Groups { x_is_one_row: false, ..groups })));
        }
        let rows = if x_is_one_row { 1 } else { rows };
        if w.format.input() == Operand::Fp8Blocks {
            let launch = Launch::new(rows * w.k.div_ceil(1024), 128);
            self.by_block.launch(stream, launch, &quantize_blocks::Args { from, to, width })?;
        } else {
            let threads = w.k.div_ceil(32).next_multiple_of(32).min(1024);
            let launch = Launch { shared_bytes: 2 * w.k, ..Launch::new(rows, threads) };
            self.by_row.launch(stream, launch, &quantize::Args { from, to, width })?;
        }
        Ok((to, groups))
    }
}

/// Whether a matmul cannot take rows of bf16 as they are.
pub fn is_needed(w: &Matrix) -> bool {
    w.column_order.is_some() || w.format.input() != Operand::Bf16
}
