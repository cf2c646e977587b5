//! Launches the matmuls whose weights are packed.

mod tile;

use std::collections::HashMap;

pub use self::tile::Tile;
use self::tile::segments;
use super::{
    Format, Operands, Output, Packing, Problem, format::PANEL_ROWS, problem::TILE_ROWS_MAX,
    room_for,
};
use crate::{
    error::Result,
    runtime::{
        Buffer, Gpu, Kernel, KernelSet, Launch, Loader, Source, Stream,
        kernels::{
            hopper::TensorMap, packed_hopper, packed_matmul::PackedMatmul, packed_pieces::Handover,
            packed_portable,
        },
    },
};

/// What every GPU gives one block.
const PORTABLE_SHARED_BYTES_MAX: usize = 99 << 10;
/// Of one block on Hopper.
const SUMS_MAX: usize = 3 * PANEL_ROWS * 128;
const WARPS_MAX: usize = 16;

pub fn source(kernel_set: KernelSet, packing: Packing, k: usize, tile: Tile) -> Source {
    let source = match kernel_set {
        KernelSet::Hopper => Source::new(packed_hopper::FILE)
            .with("TILE_PANELS", tile.panels)
            .with("SEGMENTS", segments(k))
            .with("DEPTH", tile.stages(packing).depth)
            .with_wgmma(&[tile.m]),
        KernelSet::Portable => Source::new(packed_portable::FILE)
            .with("WARP_STRIPS", tile.panels)
            .with("SHARED_BYTES", portable_shared_bytes(tile)),
    };
    packing.describe_to(source).with("TILE_M", tile.m)
}

/// Small tiles leave room for more blocks.
fn portable_shared_bytes(tile: Tile) -> usize {
    PORTABLE_SHARED_BYTES_MAX * tile.panels / 2
}

/// Where blocks on Hopper hand each other their sums, as `packed_pieces.cuh` describes.
struct Slots {
    sums: Buffer,
    flags: Buffer,
    /// The most that they have room for.
    segments: usize,
}

impl Slots {
    fn new(gpu: &Gpu, segments: usize) -> Result<Self> {
        let count = gpu.multiprocessors * if segments > 1 { 1 + 2 * segments } else { 1 };
        Ok(Self {
            sums: Buffer::new(gpu, count * SUMS_MAX * size_of::<f32>())?,
            flags: Buffer::holding(&Stream::new(gpu)?, &vec![0u32; count * WARPS_MAX])?,
            segments,
        })
    }
}

#[derive(Default)]
pub struct Packed {
    /// By packing, segments and tile.
    kernels: HashMap<(Packing, usize, Tile), Kernel>,
    /// Present with Hopper's kernels.
    slots: Option<Slots>,
}

impl Packed {
    pub fn request(
        &mut self,
        loader: &Loader,
        packing: Packing,
        k: usize,
        tile: Tile,
    ) -> Result<()> {
        let source = source(loader.kernel_set, packing, k, tile);
        let is_hopper = loader.kernel_set == KernelSet::Hopper;
        let kernel = if is_hopper { loader.overlapping(source) } else { loader.ordered(source) };
        self.kernels.insert((packing, segments(k), tile), kernel);
        if is_hopper && self.slots.as_ref().is_none_or(|slots| slots.segments < segments(k)) {
            self.slots = Some(Slots::new(&loader.gpu, segments(k))?);
        }
        Ok(())
    }

    pub fn run(&self, stream: &Stream, problem: Problem, tile: Tile, at: Operands) -> Result<()> {
        let Problem {
            m,
            n,
            k,
            output: Output::Bf16 | Output::Activated,
            format: Format::Packed(packing),
        } = problem
        else {
            panic!("the packed kernels cannot do {problem:?}");
        };
        let (kernel, sms) =
            (&self.kernels[&(packing, segments(k), tile)], stream.gpu().multiprocessors);
        let matmul = PackedMatmul {
            w: at.w,
            row_scales: at.scales,
            bias: at.groups.and_then(|groups| groups.bias),
            out: at.out,
            groups: at.groups.map(|groups| groups.list),
            m: m as u32,
            n: n as u32,
            panels: n.div_ceil(PANEL_ROWS) as u32,
            chunks: (k / packing.chunk_k()) as u32,
            activation: at.activation,
            activates: problem.output == Output::Activated,
            x_is_one_row: at.groups.is_some_and(|groups| groups.x_is_one_row),
        };
        let blocks =
            |most: usize| at.groups.map_or((segments(k) * tile.count(problem)).min(most), |_| most);
        let Some(slots) = &self.slots else {
            let shared_bytes = portable_shared_bytes(tile);
            let launch = Launch { shared_bytes, ..Launch::new(blocks(6 * sms), 128) };
            return kernel.launch(stream, launch, &packed_portable::Args { x: at.x, matmul });
        };

        let stages = tile.stages(packing);
        let x_rows = at.groups.map_or(room_for(m), |_| m + TILE_ROWS_MAX);
        let slabs = stages.depth * packing.chunk_k() / TensorMap::BOX_K;
        let args = packed_hopper::Args {
            x: TensorMap::new(at.x, [x_rows, 2 * k], k, tile.m, Some(slabs))?,
            matmul,
            handover: Handover {
                sums: slots.sums.address(),
                flags: slots.flags.address(),
                idle_blocks_max: tile.idle_blocks_max(packing, problem, sms) as u32,
            },
            stages: stages.count as u32,
            early_stages: stages.early as u32,
            groups_are_new: at.groups.is_some_and(|groups| groups.are_new),
        };
        let launch = Launch {
            shared_bytes: 1024 + stages.count * stages.bytes,
            ..Launch::new(blocks(sms), 128 * tile.panels + 32)
        };
        kernel.launch(stream, launch, &args)
    }
}
