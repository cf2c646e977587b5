//! Weights on the GPU. Several of a checkpoint's matrices may be joined into one, so that a single
//! matmul serves Q, K and V, and another serves gate and up.

use std::sync::Arc;

use baton_model::{self as model, Tensor, Weight};

use super::{
    quantize::WeightQuantizer,
    upload::{Contents, Join, copy_all},
};
use crate::{
    error::Result,
    runtime::{Address, Buffer, Loader, Stream},
};

/// A matrix that makes logits gains zero rows up to a multiple of this, which aligns their rows.
pub const LOGITS_ALIGNMENT: usize = 64;

/// `[n, k]` bf16, row-major; or one of those for each expert.
#[derive(Clone)]
pub struct Matrix {
    pub buffer: Arc<Buffer>,
    pub n: usize,
    pub k: usize,
    /// Whether it is FP8 instead, followed by a scale for each row.
    pub fp8: bool,
}

impl Matrix {
    /// Has room for `rows`, which are more than `n` with experts.
    pub fn empty(stream: &Stream, rows: usize, n: usize, k: usize, fp8: bool) -> Result<Self> {
        let bytes = rows * if fp8 { k + size_of::<f32>() } else { 2 * k };
        Ok(Self { buffer: Arc::new(Buffer::new(stream.gpu(), bytes)?), n, k, fp8 })
    }

    pub fn address(&self) -> Address {
        self.buffer.address()
    }

    /// The byte at which a row starts.
    pub fn values_at(&self, row: usize) -> usize {
        row * self.k * if self.fp8 { 1 } else { 2 }
    }

    /// The byte at which its scale does.
    pub fn scales_at(&self, row: usize) -> usize {
        self.values_at(self.n) + row * size_of::<f32>()
    }
}

pub struct Linear {
    pub matrix: Matrix,
    /// In f32. The kernel that reads the matmul's output adds it.
    pub bias: Option<Arc<Buffer>>,
}

impl Linear {
    pub fn bias_address(&self) -> Option<Address> {
        self.bias.as_deref().map(Buffer::address)
    }
}

/// Allocates every matrix before any is filled, so that a model that cannot fit fails at once.
#[derive(Default)]
pub struct Uploads(Vec<(Matrix, Contents)>);

impl Uploads {
    /// An embedding table, or a matrix that makes logits. It is always bf16.
    pub fn table(&mut self, stream: &Stream, weight: &Weight) -> Result<Matrix> {
        let (lengths, k) = (vec![weight.shape()[0]], weight.shape()[1]);
        let rows = lengths[0].next_multiple_of(LOGITS_ALIGNMENT);
        let blocks = vec![vec![weight.clone()]];
        let matrix = Matrix::empty(stream, rows, rows, k, false)?;
        self.0.push((matrix.clone(), Contents { blocks, lengths, join: Join::Stacked, rows }));
        Ok(matrix)
    }

    pub fn linear(
        &mut self,
        stream: &Stream,
        parts: &[&model::Linear],
        join: Join,
        fp8: bool,
    ) -> Result<Linear> {
        let matrix = self.stack(stream, parts, &[parts.to_vec()], join, fp8)?;
        let biases: Vec<_> =
            parts.iter().map(|part| part.bias.as_ref().map(Tensor::to_f32)).collect();
        let lengths = lengths(parts);
        let bias_at = |row| {
            let (part, row) = join.locate(&lengths, row)?;
            Some(biases[part].as_ref()?[row])
        };
        let bias = biases.iter().any(Option::is_some).then(|| {
            let joined: Vec<f32> = (0..matrix.n).map(|row| bias_at(row).unwrap_or(0.0)).collect();
            Buffer::holding(stream, &joined).map(Arc::new)
        });
        Ok(Linear { bias: bias.transpose()?, matrix })
    }

    /// One matrix for each of `blocks`, end to end. Every block has the shapes of `like`.
    pub fn stack(
        &mut self,
        stream: &Stream,
        like: &[&model::Linear],
        blocks: &[Vec<&model::Linear>],
        join: Join,
        fp8: bool,
    ) -> Result<Matrix> {
        let lengths = lengths(like);
        let n = lengths.iter().sum();
        let rows = blocks.len() * n;
        let matrix = Matrix::empty(stream, rows, n, like[0].inputs(), fp8)?;
        let weights =
            |parts: &Vec<&model::Linear>| parts.iter().map(|x| x.weight.clone()).collect();
        let blocks = blocks.iter().map(weights).collect();
        self.0.push((matrix.clone(), Contents { blocks, lengths, join, rows }));
        Ok(matrix)
    }

    /// Copies the checkpoint's weights into the matrices, and lets go of them.
    pub fn fill(self, loader: &Loader) -> Result<()> {
        let has_fp8 = self.0.iter().any(|(matrix, _)| matrix.fp8);
        let quantizer = has_fp8.then(|| WeightQuantizer::new(loader));
        let matrices = self.0.iter().map(|(matrix, contents)| (matrix, contents));
        copy_all(&loader.gpu, quantizer.as_ref(), matrices)
    }
}

fn lengths(parts: &[&model::Linear]) -> Vec<usize> {
    parts.iter().map(|part| part.outputs()).collect()
}
