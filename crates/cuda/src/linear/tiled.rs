//! Launches `gemm.cu`.

use std::collections::HashMap;

use super::{
    Operand, Operands, Problem,
    format::{BLOCK_COLUMNS, RUN_ROWS},
    matrix::blocks_with_padding,
    tile::{BOX_K, Pairing, Tile, Variant},
};
use crate::{
    error::Result,
    runtime::{
        Kernel, Launch, Loader, Source, Stream,
        kernels::{gemm, gemm_ring::Args, hopper::TensorMap},
    },
};

pub fn source(variant: Variant) -> Source {
    let Variant { operand, width, swapped_rows } = variant;
    // With scales in blocks, the tensor cores sum at most a block's rows of w at once.
    let at_once = if operand == Operand::Fp8Blocks { width.min(128) } else { width };
    Source::new(gemm::FILE)
        .with("TILE_N", width)
        .with("OPERAND_INDEX", operand as u32)
        .with("SWAPPED_ROWS", swapped_rows.unwrap_or(0))
        .with("STAGE_SCALE_BYTES", variant.stage_scale_bytes())
        .with_wgmma(&[swapped_rows.unwrap_or(at_once), at_once])
}

#[derive(Default)]
pub struct Tiled(HashMap<Variant, Kernel>);

impl Tiled {
    pub fn request(&mut self, loader: &Loader, variant: Variant) {
        self.0.entry(variant).or_insert_with(|| loader.overlapping(source(variant)));
    }

    pub fn run(&self, stream: &Stream, problem: Problem, tile: Tile, at: Operands) -> Result<()> {
        let (multiprocessors, blocks_per_cluster) =
            (stream.gpu().multiprocessors, tile.blocks_per_cluster());
        let blocks = match at.groups {
            None => tile.blocks(problem, multiprocessors),
            Some(_) => multiprocessors - multiprocessors % blocks_per_cluster,
        };
        let threads = tile.threads();
        let launch =
            Launch { blocks, threads, shared_bytes: tile.shared_bytes(), blocks_per_cluster };
        self.0[&tile.variant].launch(stream, launch, &args(problem, tile, at)?)
    }
}

fn args(problem: Problem, tile: Tile, at: Operands) -> Result<Args> {
    let (Problem { m, n, k, output, format }, groups) = (problem, at.groups);
    // The copy engine is slow to fill rows that are not there, so it reads stale ones instead.
    let (x_rows, w_rows) = match groups {
        None => (m.next_multiple_of(tile.m), n),
        Some(groups) => (m + tile.m, groups.experts * n),
    };
    let (words, x_row_bytes) = (problem.k_words(), format.input().row_bytes(k));
    let in_slabs = tile.pairing == Pairing::Lone && words.is_multiple_of(BOX_K);
    let map = |start, size, box_rows| {
        TensorMap::new(start, size, words, box_rows, in_slabs.then_some(tile.depth))
    };
    let (x_sharers, w_sharers) = tile.pairing.sharers();
    let x = |rows: usize| map(at.x, [x_rows, x_row_bytes], rows);
    // Every block reads all of x, so beside a narrow tile, rows that are not there would take much of
    // L2's time. Each box then starts within the atom of the one before.
    let is_short = groups.is_none() && in_slabs && format.input() == Operand::Bf16;
    let x_halvings = if is_short { (tile.m / m).max(1).ilog2() } else { 0 };
    let whole = x((tile.m / x_sharers) >> x_halvings)?;
    let shortens_x = groups.is_some() && in_slabs;
    let (blocks, runs) =
        (k.div_ceil(BLOCK_COLUMNS), [w_rows / RUN_ROWS, 4 * blocks_with_padding(k)]);
    let (x_block_scales, w_block_scales) = match format.input() {
        Operand::Fp8Blocks => (
            TensorMap::of_quads(at.x.offset(k), [x_rows, x_row_bytes], blocks, tile.m)?,
            TensorMap::of_quads(at.scales, runs, blocks, tile.n / RUN_ROWS)?,
        ),
        _ => (whole, whole),
    };
    Ok(Args {
        x_block_scales,
        w_block_scales,
        x: if shortens_x { [whole, x(tile.m / 2)?, x(tile.m / 4)?] } else { [whole; 3] },
        w: map(at.w, [w_rows, 2 * words], tile.n / w_sharers)?,
        x_rows: at.x,
        w_scales: at.scales,
        bias: groups.and_then(|groups| groups.bias),
        out: at.out,
        groups: groups.map(|groups| groups.list),
        m: m as u32,
        n: n as u32,
        k: words as u32,
        x_row_bytes: x_row_bytes as u32,
        tile_m: tile.m as u32,
        x_halvings,
        depth: tile.depth as u32,
        stages: tile.stages as u32,
        pairing: tile.pairing,
        w_in_flight: tile.w_in_flight as u32,
        starts_gently: groups.is_none() && tile.starts_gently(problem),
        epilogue: output.epilogue(),
        activation: at.activation,
        in_slabs,
        shortens_x,
        swaps_operands: tile.swaps_operands(),
        groups_are_new: groups.is_some_and(|groups| groups.are_new),
        x_is_one_row: groups.is_some_and(|groups| groups.x_is_one_row),
        quantizes_x: at.quantizes_x,
    })
}
