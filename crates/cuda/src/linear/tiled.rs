//! Launches `gemm.cu`.

use std::collections::HashMap;

use cudarc::driver::sys;

use super::{
    Operands, Output, Problem,
    quantize::row_bytes,
    tile::{BOX_K, Pairing, SWAPPED_ROWS, TILE_WIDTHS, Tile},
};
use crate::{
    error::Result,
    runtime::{
        Address, Kernel, Launch, Loader, Source, Stream,
        kernels::{
            activation::Activation,
            gemm::{self, Args, Epilogue},
            hopper::TensorMap,
        },
    },
};

pub fn source(tile_n: usize, fp8: bool) -> Source {
    Source::new(gemm::FILE)
        .with("TILE_N", tile_n)
        .with_flag("FP8", fp8)
        .with_wgmma(&[SWAPPED_ROWS, tile_n])
}

impl TensorMap {
    /// An operand, copied in swizzled boxes of two-byte words. Whatever lies outside it reads as zero.
    /// With `slabs`, one copy brings that many boxes along k, which a box's width must divide.
    fn new(
        start: Address,
        [rows, row_bytes]: [usize; 2],
        of: Problem,
        box_rows: usize,
        slabs: Option<usize>,
    ) -> Result<Self> {
        let columns = if slabs.is_some() { BOX_K } else { of.k_words() };
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: each array has the length that three dimensions call for, and `start` is only
        // followed on the device.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                3,
                start.as_ptr(),
                [columns, rows, of.k_words() / columns].map(|size| size as u64).as_ptr(),
                [row_bytes as u64, 2 * BOX_K as u64].as_ptr(),
                [BOX_K, box_rows, slabs.unwrap_or(1)].map(|size| size as u32).as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()?;
        Ok(Self { opaque: map.opaque })
    }
}

/// What x holds.
#[derive(Clone, Copy)]
pub enum Input {
    /// In the weights' format.
    Rows,
    /// With room for a tile past the last row.
    Groups(Groups),
    /// For FP8 weights, with a tile that [can quantize](Tile::can_quantize).
    Bf16Row,
}

/// Rows that are sorted by expert, and listed on the device in groups of up to a tile's.
#[derive(Clone, Copy)]
pub struct Groups {
    pub list: Address,
    pub experts: usize,
    /// Whether the kernels that write the list may still run when the matmul starts.
    pub are_new: bool,
    /// Whether the first row of x stands for every group's.
    pub x_is_one_row: bool,
}

/// The kernel, by tile width and whether it is for FP8.
pub struct Tiled(HashMap<(usize, bool), Kernel>);

impl Tiled {
    pub fn new(loader: &Loader, variants: impl IntoIterator<Item = (usize, bool)>) -> Self {
        let kernel = |(width, fp8)| ((width, fp8), loader.overlapping(source(width, fp8)));
        Self(variants.into_iter().map(kernel).collect())
    }

    pub fn of_every_width(loader: &Loader) -> Self {
        Self::new(loader, TILE_WIDTHS.map(|width| (width, false)))
    }

    pub fn run(
        &self,
        stream: &Stream,
        problem: Problem,
        tile: Tile,
        at: Operands,
        input: Input,
    ) -> Result<()> {
        let groups = if let Input::Groups(groups) = input { Some(groups) } else { None };
        let (Problem { m, n, k, output, fp8 }, blocks_per_cluster) =
            (problem, tile.blocks_per_cluster());
        let multiprocessors = stream.gpu().multiprocessors;
        // The copy engine is slow to fill rows that are not there, so it reads stale ones instead.
        let (x_rows, w_rows, blocks) = match groups {
            None => (m.next_multiple_of(tile.m), n, tile.blocks(problem, multiprocessors)),
            Some(groups) => (
                m + tile.m,
                groups.experts * n,
                multiprocessors - multiprocessors % blocks_per_cluster,
            ),
        };
        let in_slabs = tile.pairing == Pairing::Lone && problem.k_words().is_multiple_of(BOX_K);
        let map = |start, size, box_rows| {
            TensorMap::new(start, size, problem, box_rows, in_slabs.then_some(tile.depth))
        };
        let (x_sharers, w_sharers) = tile.pairing.sharers();
        let args = Args {
            x: map(at.x, [x_rows, row_bytes(k, fp8)], tile.m / x_sharers)?,
            w: map(at.w, [w_rows, 2 * problem.k_words()], tile.n / w_sharers)?,
            x_rows: at.x,
            w_scales: at.w.offset(n * k),
            out: at.out,
            groups: groups.map(|groups| groups.list),
            m: m as u32,
            n: n as u32,
            k: problem.k_words() as u32,
            tile_m: tile.m as u32,
            depth: tile.depth as u32,
            stages: tile.stages as u32,
            pairing: tile.pairing,
            w_in_flight: tile.w_in_flight as u32,
            starts_gently: groups.is_none() && tile.starts_gently(problem),
            epilogue: match output {
                Output::Bf16 => Epilogue::StoreBf16,
                Output::F32 => Epilogue::StoreF32,
                Output::Activated(_) => Epilogue::Activate,
            },
            activation: output.activation().unwrap_or(Activation::Silu),
            in_slabs,
            swaps_operands: !fp8 && tile.can_swap_operands(),
            groups_are_new: groups.is_some_and(|groups| groups.are_new),
            x_is_one_row: groups.is_some_and(|groups| groups.x_is_one_row),
            quantizes_x: matches!(input, Input::Bf16Row),
        };
        let threads = 128 * tile.warpgroups() + 64;
        let launch =
            Launch { blocks, threads, shared_bytes: tile.shared_bytes(), blocks_per_cluster };
        self.0[&(tile.n, fp8)].launch(stream, launch, &args)
    }
}
