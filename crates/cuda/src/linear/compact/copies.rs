//! Which matrices get a compact copy, and making those.

use super::{PIECE_BYTES, PIECE_K, STRIP_ROWS};
use crate::{
    error::Result,
    linear::{Format, Matrix, Use},
    runtime::{
        Asleep, Buffer, Kernel, Launch, Ledger, Loader, Source, Stream, kernels::compact_weights,
    },
};

/// A piece with too many exceptions holds up its strip for about a microsecond.
const LEFT_OUT_MAX: u32 = 4;

/// A matrix's copy.
pub struct Compact {
    pub buffer: Buffer,
    /// Not if the matrix has many zeros, say. New weights may need the memory all the same.
    pub is_faster: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct CopyLimits {
    /// Of all copies together.
    pub bytes_max: usize,
    /// A matrix must have this many rows, and as many weights as a square one of that size.
    pub size_min: usize,
}

impl CopyLimits {
    fn allow(self, Use { w, is_grouped, .. }: &Use) -> bool {
        let fits = w.n.is_multiple_of(STRIP_ROWS) && w.k.is_multiple_of(PIECE_K);
        let is_large = w.n >= self.size_min && w.n * w.k >= self.size_min.pow(2);
        w.format == Format::BF16 && !is_grouped && fits && is_large
    }
}

fn bytes(w: &Matrix) -> usize {
    w.n / STRIP_ROWS * (w.k / PIECE_K) * PIECE_BYTES
}

pub struct Copies {
    matrices: Vec<Matrix>,
    kernel: Kernel,
    /// For each matrix, the most pieces of one strip that have too many exceptions.
    left_out: Buffer,
}

impl Copies {
    /// Marks the `uses` that get a copy. If not all that would gain have room, none does: a few copies
    /// would cost the KV pool as much, and gain little.
    pub fn new(loader: &Loader, uses: &mut [Use], limits: CopyLimits) -> Result<Option<Self>> {
        let allowed = uses.iter().filter(|usage| limits.allow(usage));
        let matrices = Vec::from_iter(allowed.map(|usage| usage.w.clone()));
        if !(1..=limits.bytes_max).contains(&matrices.iter().map(bytes).sum()) {
            return Ok(None);
        }
        uses.iter_mut().for_each(|usage| usage.has_copy = limits.allow(usage));
        let left_out = Buffer::new(&loader.gpu, matrices.len() * size_of::<u32>())?;
        let kernel = loader.ordered(Source::new(compact_weights::FILE));
        Ok(Some(Self { matrices, kernel, left_out }))
    }

    /// Gives each matrix its copy, once the weights are on the GPU.
    pub fn make(&self, stream: &Stream) -> Result<()> {
        let allocate = |w| Buffer::sleeping_as(stream.gpu(), bytes(w), Asleep::Zeroed);
        let buffers = self.matrices.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        if Ledger::is_rehearsing() {
            return Ok(());
        }
        self.fill(stream, buffers.iter())?;
        let left_out = self.left_out.read::<u32>(stream, 0, buffers.len())?;
        let total = buffers.iter().map(Buffer::bytes).sum::<usize>().div_ceil(1 << 20);
        let unused = left_out.iter().filter(|&&pieces| pieces > LEFT_OUT_MAX).count();
        tracing::info!(
            matrices = buffers.len(),
            unused,
            "compact copies of the weights take {total} MiB; --no-compact-weights gives that to the KV pool"
        );
        for ((w, buffer), pieces) in self.matrices.iter().zip(buffers).zip(left_out) {
            w.compact.get_or_init(|| Compact { buffer, is_faster: pieces <= LEFT_OUT_MAX });
        }
        Ok(())
    }

    /// Sleep does not save the copies, since making them again is quicker than bringing them back.
    pub fn restore(&self, stream: &Stream) -> Result<()> {
        self.fill(stream, self.matrices.iter().filter_map(|w| Some(&w.compact.get()?.buffer)))
    }

    fn fill<'a>(&self, stream: &Stream, buffers: impl Iterator<Item = &'a Buffer>) -> Result<()> {
        self.left_out.fill(stream, 0)?;
        for (index, (w, copy)) in self.matrices.iter().zip(buffers).enumerate() {
            let args = compact_weights::Args {
                w: w.address(),
                copy: copy.address(),
                most_left_out: self.left_out.address().offset(index * size_of::<u32>()),
                k: w.k as u32,
            };
            self.kernel.launch(stream, Launch::new(w.n / STRIP_ROWS, 32), &args)?;
        }
        stream.wait()
    }
}
