//! Launches the matmuls whose weights are packed.

mod tile;

use std::collections::HashMap;

pub use self::tile::Tile;
use super::{
    Format, Operands, Output, Packing, Problem, format::PANEL_ROWS, problem::TILE_ROWS_MAX,
    room_for,
};
use crate::{
    error::Result,
    runtime::{
        Buffer, Gpu, Kernel, KernelSet, Launch, Loader, Source, Stream,
        kernels::{hopper::TensorMap, packed_hopper, packed_matmul::PackedMatmul, packed_portable},
    },
};

/// What every GPU gives one block.
const PORTABLE_SHARED_BYTES_MAX: usize = 99 << 10;
/// Of one block on Hopper.
const SUMS_MAX: usize = 256 * 128;
const WARPS_MAX: usize = 16;

pub fn source(kernel_set: KernelSet, packing: Packing, tile: Tile) -> Source {
    let source = match kernel_set {
        KernelSet::Hopper => Source::new(packed_hopper::FILE)
            .with("THREADS_MAX", tile.threads(tile.warpgroups_max))
            .with_wgmma(&[tile.m]),
        KernelSet::Portable => {
            Source::new(packed_portable::FILE).with("SHARED_BYTES", portable_shared_bytes(tile))
        }
    };
    packing.describe_to(source).with("TILE_M", tile.m).with("WARP_STRIPS", tile.strips)
}

/// Small tiles leave room for more blocks.
fn portable_shared_bytes(tile: Tile) -> usize {
    PORTABLE_SHARED_BYTES_MAX * tile.strips / 2
}

/// Where blocks on Hopper hand each other their sums.
struct Carries {
    sums: Buffer,
    flags: Buffer,
}

impl Carries {
    fn new(gpu: &Gpu) -> Result<Self> {
        let flags = vec![0u32; gpu.multiprocessors * WARPS_MAX];
        Ok(Self {
            sums: Buffer::new(gpu, gpu.multiprocessors * SUMS_MAX * size_of::<f32>())?,
            flags: Buffer::holding(&Stream::new(gpu)?, &flags)?,
        })
    }
}

#[derive(Default)]
pub struct Packed {
    kernels: HashMap<(Packing, Tile), Kernel>,
    /// Present with Hopper's kernels.
    carries: Option<Carries>,
}

impl Packed {
    pub fn request(&mut self, loader: &Loader, packing: Packing, tile: Tile) -> Result<()> {
        let source = source(loader.kernel_set, packing, tile);
        let is_hopper = loader.kernel_set == KernelSet::Hopper;
        let kernel = if is_hopper { loader.overlapping(source) } else { loader.ordered(source) };
        self.kernels.insert((packing, tile), kernel);
        if is_hopper && self.carries.is_none() {
            self.carries = Some(Carries::new(&loader.gpu)?);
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
        let (kernel, sms) = (&self.kernels[&(packing, tile)], stream.gpu().multiprocessors);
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
        let blocks = |most: usize| at.groups.map_or(tile.count(problem).min(most), |_| most);
        let Some(carries) = &self.carries else {
            let shared_bytes = portable_shared_bytes(tile);
            let launch = Launch { shared_bytes, ..Launch::new(blocks(6 * sms), 128) };
            return kernel.launch(stream, launch, &packed_portable::Args { x: at.x, matmul });
        };

        let stages = tile.stages(packing, k);
        let x_rows = at.groups.map_or(room_for(m), |_| m + TILE_ROWS_MAX);
        let slabs = stages.depth * packing.chunk_k() / TensorMap::BOX_K;
        let args = packed_hopper::Args {
            x: TensorMap::new(at.x, [x_rows, 2 * k], k, tile.m, Some(slabs))?,
            matmul,
            carries: carries.sums.address(),
            carry_flags: carries.flags.address(),
            tile_panels: tile.panels() as u32,
            depth: stages.depth as u32,
            stages: stages.count as u32,
            stage_bytes: stages.bytes as u32,
            early_stages: stages.early as u32,
            idle_blocks_max: tile.idle_blocks_max(packing, problem, sms) as u32,
            groups_are_new: at.groups.is_some_and(|groups| groups.are_new),
        };
        let launch = Launch {
            shared_bytes: 1024 + stages.count * stages.bytes,
            ..Launch::new(blocks(sms), tile.threads(tile.warpgroups))
        };
        kernel.launch(stream, launch, &args)
    }
}
