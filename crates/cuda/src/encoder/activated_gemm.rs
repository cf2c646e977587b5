//! Launches `activated_gemm.cu`.

use crate::{
    error::Result,
    linear::{Format, Linear},
    runtime::{
        Address, Kernel, KernelSet, Launch, Loader, Source, Stream,
        kernels::{activated_gemm, hopper::TensorMap, ungated::Ungated},
    },
};

/// The side of the tile that a pair of blocks takes.
const TILE: usize = 256;
/// A shorter sum has too few steps to hide the activation behind.
const K_MIN: usize = 1024;
/// Nothing hides the last tile's activation. And with fewer waves, the output is still in L2 when a
/// kernel of its own activates it.
const WAVES_MIN: usize = 6;
const SHARED_BYTES: usize = 1024 + 4 * (48 << 10);

pub(super) fn source(k: usize, activation: Ungated) -> Source {
    Source::new(activated_gemm::FILE)
        .with("K", k)
        .with("ACTIVATION_INDEX", activation as u32)
        .with_wgmma(&[TILE])
}

pub(super) struct ActivatedGemm(Kernel);

impl ActivatedGemm {
    /// `None` if the GPU or the matrix rules it out.
    pub fn new(loader: &Loader, linear: &Linear, activation: Ungated) -> Option<Self> {
        let can_run = loader.kernel_set == KernelSet::Hopper
            && linear.matrix.format == Format::BF16
            && linear.matrix.k >= K_MIN;
        can_run.then(|| Self(loader.overlapping(source(linear.matrix.k, activation))))
    }

    /// Whether it is the faster way, which takes enough waves and little idle room in them.
    pub fn suits(stream: &Stream, rows: usize, linear: &Linear) -> bool {
        let (pairs, n) = (stream.gpu().multiprocessors / 2, linear.matrix.n);
        let waves = tiles(rows, n).div_ceil(pairs);
        waves >= WAVES_MIN && 8 * rows * n >= 7 * waves * pairs * TILE * TILE
    }

    pub fn run(
        &self,
        stream: &Stream,
        rows: usize,
        x: Address,
        linear: &Linear,
        out: Address,
    ) -> Result<()> {
        let (w, bias) = (&linear.matrix, linear.bias_address());
        let map = |start, rows| TensorMap::new(start, [rows, 2 * w.k], w.k, TILE / 2, None);
        let (m, n) = (rows as u32, w.n as u32);
        let args =
            activated_gemm::Args { x: map(x, rows)?, w: map(w.address(), w.n)?, bias, out, m, n };
        let blocks = stream.gpu().multiprocessors / 2 * 2;
        let launch =
            Launch { blocks, threads: 384, shared_bytes: SHARED_BYTES, blocks_per_cluster: 2 };
        self.0.launch(stream, launch, &args)
    }
}

fn tiles(rows: usize, n: usize) -> usize {
    rows.div_ceil(TILE) * n.div_ceil(TILE)
}
