//! Fills matrices on the GPU from the checkpoint's tensors, joining and rounding them on the way.

use std::{sync::Mutex, thread};

use baton_model::{DType, Tensor};
use half::bf16;

use crate::{
    driver::{Event, Gpu, Pinned, Stream},
    error::Result,
    quantize::{Quantizer, row_bytes},
    weights::Matrix,
};

/// Gate and up rows alternate in runs of this many, so that one thread's sums hold both.
const INTERLEAVE_ROWS: usize = 8;
const COPY_THREADS_MAX: usize = 12;
const COPY_BYTES: usize = 4 << 20;

/// How the rows of several tensors make one.
#[derive(Clone, Copy)]
pub enum Join {
    Stacked,
    Interleaved,
}

impl Join {
    /// Which of the parts with these lengths has the joined `row`, and where; `None` past the end.
    pub fn locate(self, lengths: &[usize], mut row: usize) -> Option<(usize, usize)> {
        match self {
            Self::Stacked => lengths.iter().enumerate().find_map(|(part, &length)| {
                let found = (row < length).then_some((part, row));
                row = row.saturating_sub(length);
                found
            }),
            Self::Interleaved => {
                let (run, within) = (row / INTERLEAVE_ROWS, row % INTERLEAVE_ROWS);
                let (part, row) =
                    (run % lengths.len(), run / lengths.len() * INTERLEAVE_ROWS + within);
                (row < lengths[part]).then_some((part, row))
            }
        }
    }
}

/// What a matrix is to hold: blocks of one shape, each joined from its parts, then rows of zeros.
pub struct Contents {
    pub blocks: Vec<Vec<Tensor>>,
    /// The rows of a block's parts.
    pub lengths: Vec<usize>,
    pub join: Join,
    pub rows: usize,
}

impl Contents {
    fn write_row(&self, row: usize, out: &mut [bf16]) {
        let block_rows: usize = self.lengths.iter().sum();
        let place = self
            .blocks
            .get(row / block_rows)
            .zip(self.join.locate(&self.lengths, row % block_rows));
        let Some((block, (part, row))) = place else {
            return out.fill(bf16::ZERO);
        };
        let part = &block[part];
        if part.dtype() == DType::Bf16 {
            let out: &mut [u8] = bytemuck::cast_slice_mut(out);
            out.copy_from_slice(&part.bytes()[row * out.len()..][..out.len()]);
        } else {
            let values = part.rows(row..row + 1).to_f32();
            out.iter_mut().zip(values).for_each(|(out, x)| *out = bf16::from_f32(x));
        }
    }
}

/// Some rows of a matrix, few enough for one staging buffer.
struct Piece<'a> {
    matrix: &'a Matrix,
    contents: &'a Contents,
    rows: std::ops::Range<usize>,
}

/// One thread cannot read the page cache as fast as the bus takes it, so several share the pieces.
pub fn copy_all<'a>(
    gpu: &Gpu,
    quantizer: Option<&Quantizer>,
    matrices: impl Iterator<Item = (&'a Matrix, &'a Contents)>,
) -> Result<()> {
    let mut pieces = Vec::new();
    for (matrix, contents) in matrices {
        let rows = COPY_BYTES / (matrix.k * size_of::<bf16>());
        let starts = (0..contents.rows).step_by(rows);
        pieces.extend(starts.map(|row| Piece {
            matrix,
            contents,
            rows: row..contents.rows.min(row + rows),
        }));
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = cores.min(COPY_THREADS_MAX).min(pieces.len().div_ceil(16));
    let pieces = Mutex::new(pieces.into_iter());
    let next = || pieces.lock().expect("taking a piece does not panic").next();
    thread::scope(|scope| {
        let copiers: Vec<_> =
            (0..threads).map(|_| scope.spawn(|| copy_pieces(gpu, quantizer, next))).collect();
        copiers.into_iter().try_for_each(|copier| copier.join().expect("a copier panicked"))
    })
}

/// Fills one pinned buffer while the other is on its way.
fn copy_pieces<'a>(
    gpu: &Gpu,
    quantizer: Option<&Quantizer>,
    next: impl Fn() -> Option<Piece<'a>>,
) -> Result<()> {
    gpu.bind()?;
    let stream = Stream::new(gpu)?;
    let stage = || Ok::<_, crate::CudaError>((Pinned::new(gpu, COPY_BYTES / 4)?, Event::new(gpu)?));
    let mut stages = [stage()?, stage()?];
    while let Some(Piece { matrix, contents, rows }) = next() {
        stages.swap(0, 1);
        let (staging, sent) = &mut stages[0];
        sent.wait()?;
        let staged = bytemuck::cast_slice_mut(staging.words_mut()).chunks_exact_mut(matrix.k);
        rows.clone().zip(staged).for_each(|(row, out)| contents.write_row(row, out));
        let row_bytes = row_bytes(matrix.k, matrix.fp8);
        let offset = rows.start * row_bytes;
        match quantizer.filter(|_| matrix.fp8) {
            Some(quantizer) => {
                let to = matrix.buffer.address().offset(offset);
                quantizer.run(&stream, rows.len(), matrix.k, staging.address(), to)?;
            }
            None => staging.send(&stream, rows.len() * row_bytes, &matrix.buffer, offset)?,
        }
        sent.record(&stream)?;
    }
    stream.wait()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(join: Join, lengths: &[usize], row: usize, want: Option<(usize, usize)>) {
        assert_eq!(join.locate(lengths, row), want);
    }

    #[test]
    fn joined_rows_come_from_the_right_part() {
        check(Join::Stacked, &[4, 2, 2], 3, Some((0, 3)));
        check(Join::Stacked, &[4, 2, 2], 4, Some((1, 0)));
        check(Join::Stacked, &[4, 2, 2], 7, Some((2, 1)));
        check(Join::Stacked, &[4, 2, 2], 8, None); // padding
        check(Join::Interleaved, &[16, 16], 7, Some((0, 7)));
        check(Join::Interleaved, &[16, 16], 8, Some((1, 0)));
        check(Join::Interleaved, &[16, 16], 17, Some((0, 9)));
        check(Join::Interleaved, &[16, 16], 31, Some((1, 15)));
    }
}
