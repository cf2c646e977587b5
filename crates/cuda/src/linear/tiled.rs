//! Launches `gemm.cu`.

use std::collections::HashMap;

use super::{
    Format, Operand, Operands, Output, Problem,
    tile::{BOX_K, Pairing, SWAPPED_ROWS, Tile},
};
use crate::{
    error::Result,
    runtime::{
        Kernel, Launch, Loader, Source, Stream,
        kernels::{
            gemm::{self, Args, Epilogue},
            hopper::TensorMap,
        },
    },
};

pub fn source(operand: Operand, tile_n: usize) -> Source {
    Source::new(gemm::FILE)
        .with("TILE_N", tile_n)
        .with("OPERAND_INDEX", operand as u32)
        .with_wgmma(&[SWAPPED_ROWS, tile_n])
}

/// The kernel, by its operands and the width of its tiles.
#[derive(Default)]
pub struct Tiled(HashMap<(Operand, usize), Kernel>);

impl Tiled {
    pub fn request(&mut self, loader: &Loader, operand: Operand, width: usize) {
        self.0
            .entry((operand, width))
            .or_insert_with(|| loader.overlapping(source(operand, width)));
    }

    pub fn run(&self, stream: &Stream, problem: Problem, tile: Tile, at: Operands) -> Result<()> {
        self.launch(stream, problem, tile, at, args(problem, tile, at)?)
    }

    /// For a row of bf16, with a tile that [can quantize](Tile::can_quantize) it.
    pub fn quantize_and_run(
        &self,
        stream: &Stream,
        problem: Problem,
        tile: Tile,
        at: Operands,
    ) -> Result<()> {
        self.launch(
            stream,
            problem,
            tile,
            at,
            Args { quantizes_x: true, ..args(problem, tile, at)? },
        )
    }

    fn launch(
        &self,
        stream: &Stream,
        problem: Problem,
        tile: Tile,
        at: Operands,
        args: Args,
    ) -> Result<()> {
        let (multiprocessors, blocks_per_cluster) =
            (stream.gpu().multiprocessors, tile.blocks_per_cluster());
        let blocks = match at.groups {
            None => tile.blocks(problem, multiprocessors),
            Some(_) => multiprocessors - multiprocessors % blocks_per_cluster,
        };
        let threads = 128 * tile.warpgroups() + 64;
        let launch =
            Launch { blocks, threads, shared_bytes: tile.shared_bytes(), blocks_per_cluster };
        self.0[&(problem.format.input(), tile.n)].launch(stream, launch, &args)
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
    let (whole, shortens_x) = (x(tile.m / x_sharers)?, groups.is_some() && in_slabs);
    Ok(Args {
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
        depth: tile.depth as u32,
        stages: tile.stages as u32,
        pairing: tile.pairing,
        w_in_flight: tile.w_in_flight as u32,
        starts_gently: groups.is_none() && tile.starts_gently(problem),
        epilogue: match output {
            Output::Bf16 => Epilogue::StoreBf16,
            Output::F32 => Epilogue::StoreF32,
            Output::Activated => Epilogue::Activate,
        },
        activation: at.activation,
        in_slabs,
        shortens_x,
        swaps_operands: format == Format::BF16 && tile.can_swap_operands(),
        groups_are_new: groups.is_some_and(|groups| groups.are_new),
        x_is_one_row: groups.is_some_and(|groups| groups.x_is_one_row),
        quantizes_x: false,
    })
}
