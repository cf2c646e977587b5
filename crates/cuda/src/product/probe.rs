//! Tells whether a product's methods give the same bits.

use half::bf16;

use super::{Method, Output, Problem, Products, Use, room_for};
use crate::{
    driver::{Buffer, Stream},
    error::Result,
    quantize::SCALE_BYTES,
    weights::Matrix,
};

/// The rows on which methods are compared bit for bit.
const PROBE_ROWS: usize = 8;

/// Fixed noise to multiply by real weights, and the rows that it gave first.
pub(super) struct Probe<'a> {
    w: &'a Matrix,
    x: Buffer,
    out: Buffer,
    first: Option<Vec<u8>>,
}

impl<'a> Probe<'a> {
    pub fn new(stream: &Stream, usage: &Use<'a>) -> Result<Self> {
        let largest = Problem::new(usage.rows_max.max(PROBE_ROWS), usage.w, usage.output);
        let noise = baton_core::noise::Noise::new(0, 0);
        let values =
            (0..PROBE_ROWS * largest.k).map(|i| bf16::from_f32(noise.gumbel(i as u32) - 0.5));
        let x = Buffer::zeroed(stream, room_for(largest.m) * (largest.k * 2 + SCALE_BYTES))?;
        x.write(stream, &values.collect::<Vec<_>>())?;
        let out = Buffer::new(stream.gpu(), largest.m * largest.row_bytes())?;
        Ok(Self { w: usage.w, x, out, first: None })
    }

    pub fn agrees(
        &mut self,
        products: &Products,
        stream: &Stream,
        problem: Problem,
        method: &Method,
    ) -> Result<bool> {
        let output = if problem.output == Output::F32 { Output::F32 } else { Output::Bf16 };
        let (x, out) = (self.x.address(), self.out.address());
        products.run(stream, Problem { output, ..problem }, method, x, self.w, out)?;
        let rows =
            self.out.read::<u8>(stream, 0, problem.m.min(PROBE_ROWS) * problem.row_bytes())?;
        Ok(self.first.get_or_insert_with(|| rows.clone()).starts_with(&rows))
    }
}
