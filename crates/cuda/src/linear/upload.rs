//! Fills matrices on the GPU from the checkpoint's tensors, joining and rounding them on the way.

use std::{sync::Mutex, thread};

use baton_model::{DType, Weight};
use half::bf16;

use super::{Matrix, quantize::WeightQuantizer};
use crate::{
    error::Result,
    runtime::{Event, Gpu, Pinned, Stream},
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
    pub blocks: Vec<Vec<Weight>>,
    /// The rows of a block's parts.
    pub lengths: Vec<usize>,
    pub join: Join,
    pub rows: usize,
}

impl Contents {
    /// The tensor that has the matrix's `row`, and where; `None` for a row of zeros.
    fn locate(&self, row: usize) -> Option<(&Weight, usize)> {
        let block_rows: usize = self.lengths.iter().sum();
        let (part, within) = self.join.locate(&self.lengths, row % block_rows)?;
        Some((&self.blocks.get(row / block_rows)?[part], within))
    }

    /// Whether the checkpoint has every part as scaled rows of FP8 already.
    fn is_scaled(&self) -> bool {
        self.blocks.iter().flatten().all(|part| row_scale(part, 0).is_some())
    }

    /// Writes the row's stored bytes, and returns its scale.
    fn write_fp8_row(&self, row: usize, out: &mut [u8]) -> f32 {
        let (part, row) = self.locate(row).expect("a matrix in FP8 is not padded");
        out.copy_from_slice(&part.bytes()[row * out.len()..][..out.len()]);
        row_scale(part, row).expect("the contents are scaled")
    }

    fn write_row(&self, row: usize, out: &mut [bf16]) {
        let Some((part, row)) = self.locate(row) else { return out.fill(bf16::ZERO) };
        if matches!(part, Weight::Dense(tensor) if tensor.dtype() == DType::Bf16) {
            let out: &mut [u8] = bytemuck::cast_slice_mut(out);
            out.copy_from_slice(&part.bytes()[row * out.len()..][..out.len()]);
        } else {
            out.copy_from_slice(&part.rows(row..row + 1).to_bf16());
        }
    }
}

/// `None` unless the weight is FP8 with one scale for the whole `row`.
fn row_scale(weight: &Weight, row: usize) -> Option<f32> {
    if let Weight::Fp8(weight) = weight { weight.row_scale(row) } else { None }
}

/// Some rows of a matrix, few enough for one staging buffer.
struct Piece<'a> {
    matrix: &'a Matrix,
    contents: &'a Contents,
    rows: std::ops::Range<usize>,
    /// Whether they are staged as scaled FP8, and so reach the GPU as the checkpoint has them.
    scaled: bool,
}

impl<'a> Piece<'a> {
    fn all(matrix: &'a Matrix, contents: &'a Contents) -> impl Iterator<Item = Self> {
        let scaled = matrix.fp8 && contents.is_scaled();
        let rows = COPY_BYTES / (2 * matrix.k);
        (0..contents.rows).step_by(rows).map(move |row| Self {
            matrix,
            contents,
            rows: row..contents.rows.min(row + rows),
            scaled,
        })
    }

    /// Starts the rows on their way to the matrix, by way of `staging`.
    fn send(
        &self,
        stream: &Stream,
        staging: &mut Pinned,
        quantizer: Option<&WeightQuantizer>,
    ) -> Result<()> {
        let Self { matrix, contents, rows, .. } = self;
        let (bytes, at) = (matrix.values_at(rows.len()), matrix.values_at(rows.start));
        if self.scaled {
            let (values, scales) = staging.words_mut().split_at_mut(bytes / 4);
            let values = bytemuck::cast_slice_mut(values).chunks_exact_mut(matrix.k);
            for ((row, values), scale) in rows.clone().zip(values).zip(scales) {
                *scale = contents.write_fp8_row(row, values).to_bits();
            }
            let scales = bytes..bytes + 4 * rows.len();
            staging.send(stream, scales, &matrix.buffer, matrix.scales_at(rows.start))?;
        } else {
            let staged = bytemuck::cast_slice_mut(staging.words_mut()).chunks_exact_mut(matrix.k);
            rows.clone().zip(staged).for_each(|(row, out)| contents.write_row(row, out));
        }
        match quantizer.filter(|_| matrix.fp8 && !self.scaled) {
            Some(quantizer) => quantizer.run(stream, staging.address(), matrix, rows.clone()),
            None => staging.send(stream, 0..bytes, &matrix.buffer, at),
        }
    }
}

/// One thread cannot read the page cache as fast as the bus takes it, so several share the pieces.
pub fn copy_all<'a>(
    gpu: &Gpu,
    quantizer: Option<&WeightQuantizer>,
    matrices: impl Iterator<Item = (&'a Matrix, &'a Contents)>,
) -> Result<()> {
    let pieces: Vec<_> =
        matrices.flat_map(|(matrix, contents)| Piece::all(matrix, contents)).collect();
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
    quantizer: Option<&WeightQuantizer>,
    next: impl Fn() -> Option<Piece<'a>>,
) -> Result<()> {
    gpu.bind()?;
    let stream = Stream::new(gpu)?;
    let stage = || Ok::<_, crate::CudaError>((Pinned::new(gpu, COPY_BYTES / 4)?, Event::new(gpu)?));
    let mut stages = [stage()?, stage()?];
    while let Some(piece) = next() {
        stages.swap(0, 1);
        let (staging, sent) = &mut stages[0];
        sent.wait()?;
        piece.send(&stream, staging, quantizer)?;
        sent.record(&stream)?;
    }
    stream.wait()
}

#[cfg(test)]
mod tests {
    use baton_conformance::Fixture;
    use float8::F8E4M3;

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

    #[test]
    fn stored_fp8_rows_keep_their_bytes_and_scales() {
        for name in ["fp8-tensor", "compressed-channel"] {
            let decoder = Fixture::tiny(name).model.decoder;
            let parts: Vec<_> = decoder.linears().take(2).map(|x| x.weight.clone()).collect();
            let contents = Contents {
                blocks: vec![parts.clone()],
                lengths: vec![64, 32],
                join: Join::Stacked,
                rows: 96,
            };
            assert!(contents.is_scaled());
            let mut out = [0xff; 64];
            for (row, part, within) in [(0, 0, 0), (63, 0, 63), (64, 1, 0), (95, 1, 31)] {
                let scale = contents.write_fp8_row(row, &mut out);
                let stored = parts[part].rows(within..within + 1);
                assert_eq!(out, stored.bytes());
                let scaled = out.iter().map(|&bits| F8E4M3::from_bits(bits).to_f32() * scale);
                assert_eq!(scaled.collect::<Vec<_>>(), stored.to_f32());
            }
        }
    }
}
