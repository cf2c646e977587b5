//! Launches the attention kernel for one shape of heads.

use std::f32::consts::LOG2_E;

use super::{
    HeadShape,
    shape::{ATOM_DIM, SEGMENT_KEYS, SLICE_DIM_MAX, TILE_KEYS},
};
use crate::{
    error::Result,
    runtime::{
        Address, Buffer, Kernel, KernelSet, Launch, Loader, Region, Scratch, Source, Stream,
        kernels::{attention_fold, attention_hopper, attention_portable, attention_work::Args},
    },
};

/// The blocks of a launch, which the planner must keep busy.
#[derive(Clone, Copy, PartialEq)]
pub struct Grid {
    pub blocks: usize,
    /// The most queries in one item.
    pub item_queries: usize,
}

impl Grid {
    pub fn new(shape: HeadShape, kernel_set: KernelSet, multiprocessors: usize) -> Self {
        match kernel_set {
            KernelSet::Hopper => {
                Self { blocks: multiprocessors, item_queries: 128 / shape.bands() }
            }
            KernelSet::Portable => {
                Self { blocks: 2 * multiprocessors / shape.bands(), item_queries: 64 }
            }
        }
    }
}

pub fn source(shape: HeadShape, kernel_set: KernelSet) -> Source {
    let source = match kernel_set {
        KernelSet::Hopper => {
            shape.source(attention_hopper::FILE).with_wgmma(&[ATOM_DIM, TILE_KEYS])
        }
        KernelSet::Portable => shape.source(attention_portable::FILE),
    };
    with_arithmetic(source, shape).with("RING_STAGES", shape.ring_stages())
}

pub fn fold_source(shape: HeadShape) -> Source {
    with_arithmetic(shape.source(attention_fold::FILE), shape)
}

fn with_arithmetic(source: Source, shape: HeadShape) -> Source {
    source
        .with("SEGMENT_KEYS", SEGMENT_KEYS)
        .with_flag("SINKS", shape.has_sinks)
        .with_flag("TWO_WAY", shape.two_way)
}

/// A layer's sinks on the device, in base 2 like the kernel's softmax.
pub struct Sinks(Buffer);

impl Sinks {
    pub fn new(stream: &Stream, logits: &[f32]) -> Result<Self> {
        let logits: Vec<_> = logits.iter().map(|logit| logit * LOG2_E).collect();
        Buffer::holding(stream, &logits).map(Self)
    }
}

/// What one layer's attention reads and writes.
pub struct Operands<'a> {
    pub step: Address,
    /// Which of the step's lists of items to do. It was planned for this shape and `window`.
    pub list: u32,
    /// Those of the layer's cache group, each of `table_pages` entries.
    pub page_tables: Address,
    pub table_pages: u32,
    pub queries: Address,
    /// The layer's part of page 0.
    pub pool: Address,
    /// The bytes from one page to the next.
    pub page_stride: usize,
    /// Counted from `pool`.
    pub first_fork_page: u32,
    pub out: Address,
    pub window: Option<u32>,
    /// Present if the shape has sinks.
    pub sinks: Option<&'a Sinks>,
    /// Of the products of queries and keys.
    pub scale: f32,
    /// Of the outputs, if keys and values are in FP8.
    pub out_scale: f32,
    /// Whether a second kernel folds the parts of split items, which pays if they have many queries.
    pub folds_apart: bool,
}

/// The kernel and its scratch memory, for all layers of one shape, whatever their windows.
pub struct AttentionKernel {
    kernel: Kernel,
    launch: Launch,
    fold: Kernel,
    partials: Region,
    arrivals: Region,
    /// Where wide heads' outputs wait between segments. Narrow ones wait in shared memory.
    parked: Option<Region>,
}

impl AttentionKernel {
    pub fn new(loader: &Loader, scratch: &mut Scratch, shape: HeadShape) -> Self {
        let Grid { blocks, item_queries } =
            Grid::new(shape, loader.kernel_set, loader.gpu.multiprocessors);
        let slice_bytes = TILE_KEYS * shape.padded_dim().min(SLICE_DIM_MAX) * 2;
        let query_bytes = item_queries * shape.padded_dim() * 2;
        let parked_bytes = item_queries * shape.padded_dim() * 4;
        // Hopper's kernel moves its memory up to a multiple of 1,024 bytes.
        let ring_bytes = 1024 + shape.ring_stages() * slice_bytes;
        let (threads, shared_bytes) = match (loader.kernel_set, shape.is_wide()) {
            (KernelSet::Hopper, false) => (384, ring_bytes + parked_bytes),
            (KernelSet::Hopper, true) => (384, ring_bytes + query_bytes),
            (KernelSet::Portable, false) => (128, 2 * slice_bytes + parked_bytes),
            (KernelSet::Portable, true) => (128 * shape.bands(), 2 * slice_bytes),
        };
        let partials = shape.partials_max() * shape.kv_heads;
        let parked =
            shape.is_wide().then(|| scratch.activations("parked outputs", blocks * parked_bytes));
        Self {
            kernel: loader.overlapping(source(shape, loader.kernel_set)),
            launch: Launch { shared_bytes, ..Launch::new(blocks, threads) },
            fold: loader.overlapping(fold_source(shape)),
            partials: scratch.activations("partial sums", partials * shape.partial_bytes()),
            arrivals: scratch.counters("arrivals", partials * 4),
            parked,
        }
    }

    pub fn run(&self, stream: &Stream, operands: Operands) -> Result<()> {
        let args = Args {
            step: operands.step,
            page_tables: operands.page_tables,
            queries: operands.queries,
            pool: operands.pool,
            out: operands.out,
            partials: self.partials.address(),
            arrivals: self.arrivals.address(),
            parked: self.parked.as_ref().map(Region::address),
            sinks: operands.sinks.map(|sinks| sinks.0.address()),
            page_stride: operands.page_stride as u64,
            table_pages: operands.table_pages,
            first_fork_page: operands.first_fork_page,
            window: operands.window.unwrap_or(u32::MAX).min(i32::MAX as u32),
            scale: operands.scale * LOG2_E,
            out_scale: operands.out_scale,
            list: operands.list,
            folds_apart: operands.folds_apart,
        };
        self.kernel.launch(stream, self.launch, &args)?;
        if operands.folds_apart {
            self.fold.launch(stream, Launch::new(2 * stream.gpu().multiprocessors, 128), &args)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rayon::prelude::*;

    use super::*;

    /// Spills show that the assembler no longer takes a warp to be converged, which costs a prefill 8%.
    #[test]
    fn heads_of_128_spill_nothing_on_hopper() {
        let log = source(HeadShape::plain(32, 8, 128), KernelSet::Hopper).compile(90).unwrap().log;
        assert!(log.contains(" 0 bytes spill stores"), "{log}");
    }

    /// These are not tuned, so they may spill.
    #[test]
    fn wide_heads_with_sinks_compile_in_fp8_and_for_ampere() {
        let variants = [(KernelSet::Hopper, 90, true), (KernelSet::Portable, 80, false)];
        variants.into_par_iter().for_each(|(kernel_set, capability, fp8_kv)| {
            let shape =
                HeadShape { fp8_kv, has_sinks: true, two_way: true, ..HeadShape::plain(6, 2, 400) };
            let log = source(shape, kernel_set).compile(capability).unwrap().log;
            assert!(!log.contains("warning") && !log.contains("Performance Loss"), "{log}");
        });
    }
}
