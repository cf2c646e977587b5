//! Puts a checkpoint on the GPU: matrices in bf16, joined so that one product serves Q, K and V and
//! one serves gate and up, and vectors in f32.

use std::{sync::Mutex, thread};

use baton_model::{DType, LayerWeights, Linear, Mlp, Tensor, Weights};
use half::bf16;

use crate::{
    driver::{Buffer, Event, Gpu, Pinned, Stream},
    error::Result,
};

/// Gate and up rows alternate in runs of this many, so that one thread's sums hold both.
const INTERLEAVE_ROWS: usize = 8;
/// The output head gains zero rows up to a multiple of this, which aligns each row of logits.
const VOCAB_ALIGNMENT: usize = 64;
const COPY_THREADS_MAX: usize = 12;
const COPY_BYTES: usize = 4 << 20;

/// `[n, k]` bf16, row-major.
pub struct Matrix {
    pub buffer: Buffer,
    pub n: usize,
    pub k: usize,
}

pub struct Projection {
    pub matrix: Matrix,
    /// Added by the kernel that reads the product.
    pub bias: Option<Buffer>,
}

pub struct Layer {
    pub attention_norm: Buffer,
    pub qkv: Projection,
    pub query_norm: Option<Buffer>,
    pub key_norm: Option<Buffer>,
    pub o: Projection,
    pub mlp_norm: Buffer,
    pub gate_up: Projection,
    pub down: Projection,
}

pub struct DeviceWeights {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub final_norm: Buffer,
    untied_head: Option<Matrix>,
}

impl DeviceWeights {
    pub fn upload(stream: &Stream, weights: &Weights) -> Result<Self> {
        let mut builder = Builder { stream, contents: Vec::new() };
        let device = Self {
            embedding: builder.vocabulary(&weights.embedding)?,
            untied_head: weights.head.as_ref().map(|head| builder.vocabulary(head)).transpose()?,
            layers: weights
                .layers
                .iter()
                .map(|layer| builder.layer(layer))
                .collect::<Result<_>>()?,
            final_norm: builder.vector(&weights.final_norm)?,
        };
        copy_all(stream.gpu(), device.matrices().zip(&builder.contents))?;
        Ok(device)
    }

    pub fn head(&self) -> &Matrix {
        self.untied_head.as_ref().unwrap_or(&self.embedding)
    }

    /// In the order in which `upload` makes them.
    fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let projections = self.layers.iter().flat_map(|l| [&l.qkv, &l.o, &l.gate_up, &l.down]);
        [&self.embedding].into_iter().chain(&self.untied_head).chain(projections.map(|p| &p.matrix))
    }
}

/// How the rows of several tensors make one.
#[derive(Clone, Copy)]
enum Join {
    Stacked,
    Interleaved,
}

impl Join {
    /// Which of the parts with these lengths has the joined `row`, and where; `None` past the end.
    fn locate(self, lengths: &[usize], mut row: usize) -> Option<(usize, usize)> {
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

/// What a matrix is to hold.
struct Contents {
    parts: Vec<Tensor>,
    lengths: Vec<usize>,
    join: Join,
}

impl Contents {
    fn new(parts: Vec<Tensor>, join: Join) -> Self {
        Self { lengths: parts.iter().map(|part| part.shape()[0]).collect(), parts, join }
    }

    fn write_row(&self, row: usize, out: &mut [bf16]) {
        let Some((part, row)) = self.join.locate(&self.lengths, row) else {
            return out.fill(bf16::ZERO);
        };
        let part = &self.parts[part];
        if part.dtype() == DType::Bf16 {
            let out: &mut [u8] = bytemuck::cast_slice_mut(out);
            out.copy_from_slice(&part.bytes()[row * out.len()..][..out.len()]);
        } else {
            let values = part.rows(row..row + 1).to_f32();
            out.iter_mut().zip(values).for_each(|(out, x)| *out = bf16::from_f32(x));
        }
    }
}

/// Allocates every matrix before any is filled, so that a model that cannot fit fails at once.
struct Builder<'a> {
    stream: &'a Stream,
    contents: Vec<Contents>,
}

impl Builder<'_> {
    fn layer(&mut self, layer: &LayerWeights) -> Result<Layer> {
        let Mlp::Dense(mlp) = &layer.mlp else {
            return Err(crate::CudaError::Unsupported("the GPU does not run experts".into()));
        };
        let (query_norm, key_norm) = match &layer.qk_norm {
            Some((query, key)) => (Some(self.vector(query)?), Some(self.vector(key)?)),
            None => (None, None),
        };
        Ok(Layer {
            attention_norm: self.vector(&layer.attention_norm)?,
            qkv: self.projection(&[&layer.q, &layer.k, &layer.v], Join::Stacked)?,
            query_norm,
            key_norm,
            o: self.projection(&[&layer.o], Join::Stacked)?,
            mlp_norm: self.vector(&layer.mlp_norm)?,
            gate_up: self.projection(&[&mlp.gate, &mlp.up], Join::Interleaved)?,
            down: self.projection(&[&mlp.down], Join::Stacked)?,
        })
    }

    fn vector(&self, tensor: &Tensor) -> Result<Buffer> {
        Buffer::holding(self.stream, &tensor.to_f32())
    }

    fn vocabulary(&mut self, tensor: &Tensor) -> Result<Matrix> {
        let n = tensor.shape()[0].next_multiple_of(VOCAB_ALIGNMENT);
        self.matrix(Contents::new(vec![tensor.clone()], Join::Stacked), n)
    }

    fn projection(&mut self, parts: &[&Linear], join: Join) -> Result<Projection> {
        let contents = Contents::new(parts.iter().map(|part| part.weight.clone()).collect(), join);
        let n = contents.lengths.iter().sum();
        let biases: Vec<_> =
            parts.iter().map(|part| part.bias.as_ref().map(Tensor::to_f32)).collect();
        let bias_at = |row| {
            let (part, row) = join.locate(&contents.lengths, row)?;
            Some(biases[part].as_ref()?[row])
        };
        let bias = biases.iter().any(Option::is_some).then(|| {
            let joined: Vec<f32> = (0..n).map(|row| bias_at(row).unwrap_or(0.0)).collect();
            Buffer::holding(self.stream, &joined)
        });
        Ok(Projection { bias: bias.transpose()?, matrix: self.matrix(contents, n)? })
    }

    fn matrix(&mut self, contents: Contents, n: usize) -> Result<Matrix> {
        let k = contents.parts[0].shape()[1];
        self.contents.push(contents);
        Ok(Matrix { buffer: Buffer::new(self.stream.gpu(), n * k * size_of::<bf16>())?, n, k })
    }
}

/// Some rows of a matrix, few enough for one staging buffer.
struct Piece<'a> {
    matrix: &'a Matrix,
    contents: &'a Contents,
    rows: std::ops::Range<usize>,
}

/// One thread cannot read the page cache as fast as the bus takes it, so several share the pieces.
fn copy_all<'a>(
    gpu: &Gpu,
    matrices: impl Iterator<Item = (&'a Matrix, &'a Contents)>,
) -> Result<()> {
    let mut pieces = Vec::new();
    for (matrix, contents) in matrices {
        let rows = COPY_BYTES / (matrix.k * size_of::<bf16>());
        let starts = (0..matrix.n).step_by(rows);
        pieces.extend(starts.map(|row| Piece {
            matrix,
            contents,
            rows: row..matrix.n.min(row + rows),
        }));
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = cores.min(COPY_THREADS_MAX).min(pieces.len().div_ceil(16));
    let pieces = Mutex::new(pieces.into_iter());
    let next = || pieces.lock().expect("taking a piece does not panic").next();
    thread::scope(|scope| {
        let copiers: Vec<_> =
            (0..threads).map(|_| scope.spawn(|| copy_pieces(gpu, next))).collect();
        copiers.into_iter().try_for_each(|copier| copier.join().expect("a copier panicked"))
    })
}

/// Fills one pinned buffer while the other is on its way.
fn copy_pieces<'a>(gpu: &Gpu, next: impl Fn() -> Option<Piece<'a>>) -> Result<()> {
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
        let row_bytes = matrix.k * size_of::<bf16>();
        staging.send(&stream, rows.len() * row_bytes, &matrix.buffer, rows.start * row_bytes)?;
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
