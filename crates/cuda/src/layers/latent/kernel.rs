//! Launches latent attention for one shape, and the fold of the items that it has split.

use std::f32::consts::LOG2_E;

use baton_core::PAGE_TOKENS;

use super::{
    LatentShape, Planner,
    shape::{BLOCK_QUERIES, TILE_KEYS},
};
use crate::{
    error::Result,
    runtime::{
        Address, Kernel, Launch, Loader, Region, Scratch, Source, Stream,
        kernels::{fold_latent, latent_attention, latent_work::Args},
    },
    step::Slots,
};

const STAGES: usize = 3;
/// What `Memory` of `latent_ring.cuh` has beside its tiles.
const BESIDE_TILES_BYTES: usize = 11 << 10;

pub fn source(shape: LatentShape) -> Source {
    let source = shape.source(latent_attention::FILE).with_flag("PAIRED", shape.item_blocks() > 1);
    source.with_wgmma(&[TILE_KEYS, shape.padded_latent() / 2])
}

/// One layer's part of the pool.
#[derive(Clone, Copy)]
pub struct Pages {
    /// Its part of page 0.
    pub first: Address,
    /// The bytes from one page to the next.
    pub stride: usize,
}

/// What one layer's attention reads and writes.
pub struct Operands {
    /// Which of the step's lists of items to do.
    pub list: u32,
    pub pages: Pages,
    /// For sparse attention.
    pub chosen: Option<Address>,
    /// `[tokens, heads, query_dim]`.
    pub queries: Address,
    /// Laid out like the queries, and may be those. Each head gets a latent.
    pub out: Address,
    /// Of the products of queries and entries.
    pub scale: f32,
}

/// The kernels and their scratch memory, for all layers of one shape.
pub struct LatentKernel {
    attention: Kernel,
    launch: Launch,
    fold: Kernel,
    partials: Region,
    parked: Region,
}

impl LatentKernel {
    pub fn new(loader: &Loader, scratch: &mut Scratch, planner: Planner) -> Self {
        let Planner { shape, seats, partials_max } = planner;
        let (blocks, padded) = (seats * shape.item_blocks(), shape.padded_latent());
        let tile_bytes = TILE_KEYS / PAGE_TOKENS * shape.page_bytes();
        // Each query has its sums, and a peak and a total for each of 8 lanes and for two laps of the ring.
        let parked_bytes = BLOCK_QUERIES * (padded + 2 * (8 + 2 * STAGES)) * 4;
        Self {
            attention: loader.overlapping(source(shape)),
            launch: Launch {
                shared_bytes: STAGES * tile_bytes + BESIDE_TILES_BYTES,
                blocks_per_cluster: shape.item_blocks(),
                ..Launch::new(blocks, 384)
            },
            fold: loader.overlapping(shape.source(fold_latent::FILE)),
            partials: scratch.activations("partial sums", partials_max * (padded + 8) * 4),
            parked: scratch.activations("parked outputs", blocks * parked_bytes),
        }
    }

    pub fn run(&self, stream: &Stream, slots: &Slots, operands: Operands) -> Result<()> {
        let args = Args {
            step: slots.step(),
            page_tables: slots.page_tables(super::GROUP),
            chosen: operands.chosen,
            queries: operands.queries,
            pool: operands.pages.first,
            out: operands.out,
            partials: self.partials.address(),
            parked: self.parked.address(),
            page_stride: operands.pages.stride as u64,
            table_pages: slots.table_pages(),
            scale: operands.scale * LOG2_E,
            list: operands.list,
        };
        self.attention.launch(stream, self.launch, &args)?;
        self.fold.launch(stream, Launch::new(2 * self.launch.blocks, 512), &args)
    }
}
