//! Matmuls of a few rows on compact copies of bf16 weights. `compact.cuh` has the format.

mod copies;
mod tile;

use std::collections::HashMap;

pub use self::{
    copies::{Compact, Copies, CopyLimits},
    tile::{Tile, Variant},
};
use super::{Operands, Problem};
use crate::{
    error::Result,
    runtime::{
        Address, Kernel, Loader, Source, Stream,
        kernels::{gemm_compact, hopper::TensorMap},
    },
};

const STRIP_ROWS: usize = 16;
const PIECE_K: usize = 128;
const PIECE_BYTES: usize = 3120;

pub fn source(Variant { rows, warp_strips, depth }: Variant) -> Source {
    let source = Source::new(gemm_compact::FILE);
    source.with("ROWS", rows).with("WARP_STRIPS", warp_strips).with("DEPTH", depth)
}

#[derive(Default)]
pub struct CompactGemm(HashMap<Variant, Kernel>);

impl CompactGemm {
    pub fn request(&mut self, loader: &Loader, variant: Variant) {
        self.0.entry(variant).or_insert_with(|| loader.overlapping(source(variant)));
    }

    pub fn run(
        &self,
        stream: &Stream,
        problem: Problem,
        tile: Tile,
        (at, copy): (Operands, Address),
    ) -> Result<()> {
        let Problem { m, n, k, output, .. } = problem;
        let slabs = tile.variant.depth * PIECE_K / TensorMap::BOX_K;
        let args = gemm_compact::Args {
            x: TensorMap::new(at.x, [m, 2 * k], k, m, Some(slabs))?,
            w: at.w,
            copy,
            out: at.out,
            n: n as u32,
            k: k as u32,
            pieces: (k / PIECE_K) as u32,
            strips: tile.strips as u32,
            tiles: tile.count(problem) as u32,
            stages: tile.stages as u32,
            stage_bytes: tile.stage_bytes() as u32,
            w_in_flight: tile.w_in_flight as u32,
            early_in_flight: tile.early_in_flight as u32,
            blocks_per_cluster: tile.blocks_per_cluster as u32,
            epilogue: output.epilogue(),
            activation: at.activation,
        };
        let launch = tile.launch(problem, stream.gpu().multiprocessors);
        self.0[&tile.variant].launch(stream, launch, &args)
    }
}
