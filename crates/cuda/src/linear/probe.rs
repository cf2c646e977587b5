//! Tells whether the methods of a matmul give the same bits, in every row of every size.

use half::bf16;

use super::{Matrix, Operands, Problem, Use, room_for};
use crate::{
    error::Result,
    runtime::{Buffer, Kernel, Launch, Loader, Source, Stream, kernels::compare_rows},
};

/// The input repeats after this many rows, and so must the output.
const PERIOD_ROWS: usize = 8;

pub fn kernel(loader: &Loader) -> Kernel {
    loader.ordered(Source::new(compare_rows::FILE))
}

/// Fixed noise to multiply by real weights, and the rows that the first accepted method gave.
pub struct Probe {
    x: Buffer,
    out: Buffer,
    expected: Buffer,
    has_expected: bool,
    differs: Buffer,
    compare: Kernel,
}

impl Probe {
    pub fn new(stream: &Stream, compare: &Kernel, usage: &Use) -> Result<Self> {
        let Matrix { k, .. } = usage.w;
        let largest = Problem::padded(usage.rows_max.max(PERIOD_ROWS), &usage.w, usage.output);
        let noise = baton_core::noise::Noise::new(0, 0);
        let values = (0..PERIOD_ROWS * k).map(|i| bf16::from_f32(noise.gumbel(i as u32) - 0.5));
        let x = Buffer::zeroed(stream, room_for(largest.m) * 2 * k)?;
        x.write(stream, &values.collect::<Vec<_>>())?;
        x.repeat_start(stream, PERIOD_ROWS * 2 * k)?;
        Ok(Self {
            x,
            out: Buffer::new(stream.gpu(), largest.m * largest.row_bytes())?,
            expected: Buffer::new(stream.gpu(), PERIOD_ROWS * largest.row_bytes())?,
            has_expected: false,
            differs: Buffer::new(stream.gpu(), size_of::<u32>())?,
            compare: compare.clone(),
        })
    }

    /// For runs whose results are not compared.
    pub fn operands(&self, w: &Matrix) -> Operands {
        Operands::new(self.x.address(), w, self.out.address())
    }

    /// `multiply(x, out)` runs the method on `problem`. Sizes must come in descending order.
    pub fn agrees(
        &mut self,
        stream: &Stream,
        problem: Problem,
        multiply: impl FnOnce(&Buffer, &Buffer) -> Result<()>,
    ) -> Result<bool> {
        multiply(&self.x, &self.out)?;
        let period_bytes = problem.m.min(PERIOD_ROWS) * problem.row_bytes();
        if !self.has_expected {
            self.expected.copy_from(stream, &self.out, period_bytes)?;
        }
        self.differs.fill(stream, 0)?;
        let args = compare_rows::Args {
            got: self.out.address(),
            expected: self.expected.address(),
            differs: self.differs.address(),
            got_chunks: (problem.m * problem.row_bytes() / 16) as u64,
            expected_chunks: (period_bytes / 16) as u32,
        };
        self.compare.launch(stream, Launch::covering(period_bytes / 16, 256), &args)?;
        let agrees = self.differs.read::<u32>(stream, 0, 1)? == [0];
        self.has_expected |= agrees;
        Ok(agrees)
    }
}
