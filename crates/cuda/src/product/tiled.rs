//! Launches `linear.cu`.

use std::collections::{BTreeSet, HashMap};

use cudarc::driver::sys;
use rayon::prelude::*;

use super::{
    Operands, Output, Problem, TILE_WIDTHS,
    tile::{BOX_K, Pairing, Tile},
};
use crate::{
    driver::{Address, Kernel, Launch, Stream},
    error::Result,
    kernels::{self, Loader},
    quantize::row_bytes,
};

#[repr(C, align(64))]
struct TensorMap([u64; 16]);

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
        Ok(Self(map.opaque))
    }
}

#[repr(C)]
struct Args {
    x: TensorMap,
    w: TensorMap,
    x_rows: Address,
    w_scales: Address,
    out: Address,
    groups: Address,
    m: u32,
    n: u32,
    k: u32,
    tile_m: u32,
    depth: u32,
    stages: u32,
    pairing: Pairing,
    w_in_flight: u32,
    starts_gently: u32,
    epilogue: Output,
    in_slabs: u32,
    groups_are_new: u32,
    x_is_one_row: u32,
    quantizes_x: u32,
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
    /// Whether the kernel just before the product writes the list.
    pub are_new: bool,
    /// Whether the first row of x stands for every group's.
    pub x_is_one_row: bool,
}

/// The kernel, by tile width and whether it is for FP8.
pub struct Tiled(HashMap<(usize, bool), Kernel>);

impl Tiled {
    pub fn new(loader: Loader, variants: impl IntoIterator<Item = (usize, bool)>) -> Result<Self> {
        let load =
            |(width, fp8)| Ok(((width, fp8), loader.overlapping(kernels::linear(width, fp8))?));
        Ok(Self(BTreeSet::from_iter(variants).into_par_iter().map(load).collect::<Result<_>>()?))
    }

    pub fn of_every_width(loader: Loader) -> Result<Self> {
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
            groups: groups.map(|groups| groups.list).unwrap_or_default(),
            m: m as u32,
            n: n as u32,
            k: problem.k_words() as u32,
            tile_m: tile.m as u32,
            depth: tile.depth as u32,
            stages: tile.stages as u32,
            pairing: tile.pairing,
            w_in_flight: tile.w_in_flight as u32,
            starts_gently: (groups.is_none() && tile.starts_gently(problem)).into(),
            epilogue: output,
            in_slabs: in_slabs.into(),
            groups_are_new: groups.is_some_and(|groups| groups.are_new).into(),
            x_is_one_row: groups.is_some_and(|groups| groups.x_is_one_row).into(),
            quantizes_x: matches!(input, Input::Bf16Row).into(),
        };
        let threads = 128 * tile.warpgroups() + 64;
        let launch =
            Launch { blocks, threads, shared_bytes: tile.shared_bytes(), blocks_per_cluster };
        self.0[&(tile.n, fp8)].launch(stream, launch, &args)
    }
}
