//! Fills matrices on the GPU from the checkpoint's tensors, joining, rounding and packing them on the way.

mod join;
mod piece;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    thread,
};

use baton_model::{self as model, Weight};

pub use self::join::Join;
#[cfg(test)]
pub use self::piece::source;
use self::piece::{Piece, Staging, Upload};
use super::{Format, Fp8Use, Linear, Matrix, format::column_order};
use crate::{
    error::Result,
    runtime::{Buffer, Gpu, Kernel, Ledger, Loader, Stream},
};

/// A matrix that makes logits gains zero rows up to a multiple of this, which aligns their rows.
pub const LOGITS_ALIGNMENT: usize = 64;
const COPY_THREADS_MAX: usize = 12;

/// Allocates every matrix before any is filled, so that a model that cannot fit fails at once.
#[derive(Default)]
pub struct Uploads(Vec<Upload>);

impl Uploads {
    /// An embedding table, or a matrix that makes logits. It is always bf16.
    pub fn table(&mut self, gpu: &Gpu, parts: Vec<Weight>) -> Result<Matrix> {
        let rows: usize = parts.iter().map(|part| part.shape()[0]).sum();
        self.widened(gpu, parts, rows.next_multiple_of(LOGITS_ALIGNMENT))
    }

    /// Stacked in bf16, with rows of zeros up to `rows`.
    pub fn widened(&mut self, gpu: &Gpu, parts: Vec<Weight>, rows: usize) -> Result<Matrix> {
        let matrix = Matrix::empty(gpu, [1, rows, parts[0].shape()[1]], Format::BF16)?;
        let experts = vec![parts];
        self.0.push(Upload { matrix: matrix.clone(), experts, join: Join::Stacked });
        Ok(matrix)
    }

    pub fn linear(
        &mut self,
        stream: &Stream,
        parts: &[&model::Linear],
        join: Join,
        fp8: Fp8Use,
    ) -> Result<Linear> {
        self.experts(stream, &[parts.to_vec()], 0..1, join, fp8)
    }

    /// One matrix for each of the `held` experts, joined from its parts. The others still have a say in
    /// the format, so that every rank computes alike.
    pub fn experts(
        &mut self,
        stream: &Stream,
        all: &[Vec<&model::Linear>],
        held: std::ops::Range<usize>,
        join: Join,
        fp8: Fp8Use,
    ) -> Result<Linear> {
        let weights =
            |parts: &Vec<&model::Linear>| parts.iter().flat_map(|x| x.weight.runs()).collect();
        let mut experts: Vec<Vec<_>> = all.iter().map(weights).collect();
        let format = Format::suiting(&experts, fp8);
        let lengths: Vec<_> = all[0].iter().map(|part| part.outputs()).collect();
        let (n, k) = (lengths.iter().sum(), all[0][0].inputs());
        let mut matrix = Matrix::empty(stream.gpu(), [held.len(), n, k], format)?;
        experts = experts.drain(held.clone()).collect();
        if matches!(format, Format::Packed(_)) {
            matrix.column_order = holding(stream, column_orders(&experts, k))?;
        }
        self.0.push(Upload { matrix: matrix.clone(), experts, join });
        Ok(Linear { matrix, bias: holding(stream, biases(&all[held], &lengths, join))? })
    }

    /// The bytes of the matrices, by the name of their format.
    pub fn sizes(&self) -> BTreeMap<&'static str, usize> {
        let mut sizes = BTreeMap::new();
        for Upload { matrix, .. } in &self.0 {
            *sizes.entry(matrix.format.name()).or_default() += matrix.buffer.bytes();
        }
        sizes
    }

    /// Copies the checkpoint's weights into the matrices, and lets go of them. One thread cannot read the
    /// page cache as fast as the bus takes it, so several share the pieces.
    pub fn fill(self, loader: &Loader) -> Result<()> {
        if Ledger::is_rehearsing() {
            return Ok(());
        }
        let kernel = |format| Some((format, loader.ordered(piece::source(format)?)));
        let kernels: HashMap<_, _> =
            self.0.iter().filter_map(|x| kernel(x.matrix.format)).collect();
        let pieces: Vec<_> = self.0.iter().flat_map(Piece::all).collect();
        let bytes = pieces.iter().map(Piece::staged_bytes).max().unwrap_or(0);
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = cores.min(COPY_THREADS_MAX).min(pieces.len().div_ceil(16));
        let pieces = Mutex::new(pieces.into_iter());
        let next = || pieces.lock().expect("taking a piece does not panic").next();
        let copy = || copy_pieces(&loader.gpu, &kernels, bytes, next);
        thread::scope(|scope| {
            let copiers: Vec<_> = (0..threads).map(|_| scope.spawn(copy)).collect();
            copiers.into_iter().try_for_each(|copier| copier.join().expect("a copier panicked"))
        })
    }
}

fn holding<T: bytemuck::Pod>(
    stream: &Stream,
    values: Option<Vec<T>>,
) -> Result<Option<Arc<Buffer>>> {
    values.map(|values| Buffer::holding(stream, &values).map(Arc::new)).transpose()
}

/// Those of all experts, end to end, if any has one.
fn column_orders(experts: &[Vec<Weight>], k: usize) -> Option<Vec<u32>> {
    let orders = || experts.iter().map(|parts| column_order(&parts[0]));
    let whole =
        |order: Option<&[u32]>| order.map_or_else(|| (0..k as u32).collect(), <[_]>::to_vec);
    orders().any(|order| order.is_some()).then(|| orders().flat_map(whole).collect())
}

/// One for each joined row of each expert, if any part has some.
fn biases(experts: &[Vec<&model::Linear>], lengths: &[usize], join: Join) -> Option<Vec<f32>> {
    experts.iter().flatten().find(|part| part.bias.is_some())?;
    let n = lengths.iter().sum();
    let mut joined = vec![0.0; experts.len() * n];
    for (parts, joined) in experts.iter().zip(joined.chunks_mut(n)) {
        for (part, linear) in parts.iter().enumerate() {
            for (row, bias) in linear.bias.iter().flat_map(model::Tensor::to_f32).enumerate() {
                joined[join.place(lengths, part, row)] = bias;
            }
        }
    }
    Some(joined)
}

/// Fills one staging buffer while the other is on its way.
fn copy_pieces<'a>(
    gpu: &Gpu,
    kernels: &HashMap<Format, Kernel>,
    bytes: usize,
    next: impl Fn() -> Option<Piece<'a>>,
) -> Result<()> {
    gpu.bind()?;
    let stream = Stream::new(gpu)?;
    let mut stages = [Staging::new(gpu, bytes)?, Staging::new(gpu, bytes)?];
    while let Some(piece) = next() {
        stages.swap(0, 1);
        piece.send(&stream, &mut stages[0], kernels)?;
    }
    stream.wait()
}
