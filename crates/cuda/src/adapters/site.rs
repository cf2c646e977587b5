//! Launches `lora_shrink.cu` and `lora_expand.cu`, which add the adapters' updates to one matmul.

use std::{
    array,
    sync::{Arc, OnceLock},
};

use baton_core::AdapterLimits;
use baton_model::{Linear, Origin};

use super::{
    Sites, SlotMemory, Tiles,
    image::{CHUNK_RANKS, Target},
    tiles::{self, TILE_ROWS},
};
use crate::{
    error::Result,
    linear::Output,
    runtime::{
        Address, Kernel, Launch, Loader, Region, Scratch, Source, Stream,
        kernels::{
            activation::{Activation, Gate},
            lora::LoraSite,
            lora_expand, lora_shrink,
        },
    },
};

const THREADS: usize = 256;
const PARTS_MAX: usize = 4;
/// Blocks share a sum over the inputs, so that even a few adapters keep many multiprocessors busy.
const SPLITS_MAX: usize = 4;
const SPLIT_INPUTS_MIN: usize = 1024;
const STRIP_COLUMNS: usize = 64;
/// A span has up to this many strips for each warp, so that blocks end at about the same time.
const SPAN_RUNS_MAX: usize = 4;
/// Blocks for each multiprocessor, by the size of tile. With small tiles they share it with a matmul's.
const SHRINK_BLOCKS_EACH: [usize; 2] = [1, 3];
const EXPAND_BLOCKS_EACH: usize = 2;

fn shrink_source(tile_rows: usize) -> Source {
    Source::new(lora_shrink::FILE).with("GROUPS", tile_rows / 8)
}

fn expand_source(tile_rows: usize, output: Output) -> Source {
    Source::new(lora_expand::FILE)
        .with("GROUPS", tile_rows / 8)
        .with("SPLITS_MAX", SPLITS_MAX)
        .with_flag("IN_F32", output == Output::F32)
        .with_flag("ACTIVATES", output == Output::Activated)
}

/// Every variant of the adapters' kernels.
#[cfg(test)]
pub fn sources() -> Vec<Source> {
    let outputs = [Output::Bf16, Output::F32, Output::Activated];
    let expands = outputs.into_iter().flat_map(|it| TILE_ROWS.map(|rows| expand_source(rows, it)));
    let sort = Source::new(crate::runtime::kernels::lora_sort::FILE);
    expands.chain(TILE_ROWS.map(shrink_source)).chain([sort]).collect()
}

/// The matrices of one matmul.
pub struct Copies {
    /// The parts of each copy, end to end.
    targets: Vec<Target>,
    parts: usize,
    /// How many of the copies each row is multiplied by.
    heads: usize,
}

impl Copies {
    /// One matrix, joined from these parts.
    pub fn one(parts: &[&Linear]) -> Self {
        Self::of_experts(&[parts.to_vec()])
    }

    pub fn of_experts(all: &[Vec<&Linear>]) -> Self {
        let targets = all.iter().flatten().map(|&part| part.into()).collect();
        Self { targets, parts: all[0].len(), heads: 1 }
    }

    /// A matrix for each head, or with `are_transposed` its transpose.
    pub fn of_heads(heads: impl Iterator<Item = Linear>, are_transposed: bool) -> Self {
        let target = |head: Linear| match are_transposed {
            true => Target {
                origin: head.origin.as_ref().map(Origin::transposed),
                inputs: head.outputs(),
                outputs: head.inputs(),
            },
            false => Target::from(&head),
        };
        let targets = Vec::from_iter(heads.map(target));
        Self { heads: targets.len(), parts: 1, targets }
    }
}

/// Rows in memory. The strides count values.
#[derive(Clone, Copy)]
pub struct Strided {
    pub first: Address,
    pub row_stride: usize,
    pub head_stride: usize,
}

impl Strided {
    pub fn rows(first: Address, row_stride: usize) -> Self {
        Self { first, row_stride, head_stride: 0 }
    }
}

/// One matmul that adapters may change.
pub struct Site {
    limits: AdapterLimits,
    chunks_max: usize,
    memory: Arc<OnceLock<SlotMemory>>,
    lists: [Region; 2],
    reduced: Region,
    first_matrix: usize,
    heads: usize,
    inputs: usize,
    /// Of each part.
    outputs: Vec<usize>,
    output: Output,
    /// For each size of tile.
    shrink: [Kernel; 2],
    expand: [Kernel; 2],
}

impl Sites {
    /// For a matmul of up to `rows_max`. With [`Output::Activated`], that leaves the activation to the site.
    pub fn add(
        &mut self,
        loader: &Loader,
        scratch: &mut Scratch,
        Copies { targets, parts, heads }: Copies,
        output: Output,
        rows_max: usize,
    ) -> Site {
        let (inputs, chunks_max) = (targets[0].inputs, self.layout.chunks_max);
        let outputs = Vec::from_iter(targets[..parts].iter().map(|target| target.outputs));
        let is_aligned = output == Output::F32 || outputs.iter().all(|n| n.is_multiple_of(8));
        assert!(is_aligned && parts <= PARTS_MAX, "a matmul has the parts {outputs:?}");
        let sums = rows_max * heads * parts * splits(inputs) * chunks_max * CHUNK_RANKS;
        let first_matrix = self.layout.targets.len();
        self.layout.targets.extend(targets);
        Site {
            limits: self.limits,
            chunks_max,
            memory: self.memory.clone(),
            lists: self.lists.clone(),
            reduced: scratch.activations("adapter sums", sums * size_of::<f32>()),
            first_matrix,
            heads,
            inputs,
            outputs,
            output,
            shrink: TILE_ROWS.map(|rows| loader.overlapping(shrink_source(rows))),
            expand: TILE_ROWS.map(|rows| loader.overlapping(expand_source(rows, output))),
        }
    }
}

fn splits(inputs: usize) -> usize {
    (inputs / SPLIT_INPUTS_MIN).clamp(1, SPLITS_MAX)
}

impl Site {
    /// Those of a pass of `rows`, which are all of its tokens, or only those that logits follow.
    pub fn tiles(&self, rows: usize, is_narrowed: bool) -> Tiles {
        Tiles {
            list: self.lists[usize::from(is_narrowed)].address(),
            count_max: tiles::count_max(rows, self.limits),
            size_class: tiles::size_class(rows),
            sources: None,
        }
    }

    /// The rows of a matmul's input, with nothing between them.
    pub fn input(&self, x: Address) -> Strided {
        Strided::rows(x, self.inputs)
    }

    /// The same of its output.
    pub fn output(&self, y: Address) -> Strided {
        Strided::rows(y, self.outputs.iter().sum())
    }

    /// Follows the matmul, which took the same rows as `x` has in bf16. With `follows_gemm`, that is one of
    /// our own, and this runs beside it.
    pub fn shrink(
        &self,
        stream: &Stream,
        tiles: Tiles,
        x: Strided,
        follows_gemm: bool,
    ) -> Result<()> {
        let args = lora_shrink::Args {
            site: self.argument(tiles),
            x: x.first,
            sources: tiles.sources,
            row_stride: x.row_stride as u32,
            head_stride: x.head_stride as u32,
            x_is_ready: follows_gemm,
        };
        let each = self.heads * self.outputs.len() * splits(self.inputs) * self.chunks_max;
        let resident = SHRINK_BLOCKS_EACH[tiles.size_class];
        let blocks = (tiles.count_max * each).min(resident * stream.gpu().multiprocessors);
        self.shrink[tiles.size_class].launch(stream, Launch::new(blocks, THREADS), &args)
    }

    /// Follows [`Self::shrink`], and adds the updates to the matmul's output.
    pub fn expand(&self, stream: &Stream, tiles: Tiles, y: Strided) -> Result<()> {
        assert_ne!(self.output, Output::Activated);
        self.launch_expand(stream, tiles, self.expand_args(tiles, y))
    }

    /// In place of [`Self::expand`]. It writes the activation of `gate_up`, its updates and any `bias`.
    pub fn activate(
        &self,
        stream: &Stream,
        tiles: Tiles,
        (gate_up, bias): (Address, Option<Address>),
        activation: Activation,
        out: Address,
    ) -> Result<()> {
        assert_eq!(self.output, Output::Activated);
        let plain = self.expand_args(tiles, self.output(gate_up));
        let args = lora_expand::Args { bias, activated: Some(out), activation, ..plain };
        self.launch_expand(stream, tiles, args)
    }

    fn expand_args(&self, tiles: Tiles, y: Strided) -> lora_expand::Args {
        let parts =
            if self.output == Output::Activated { &self.outputs[..1] } else { &self.outputs };
        let strips: usize = parts.iter().map(|outputs| outputs.div_ceil(STRIP_COLUMNS)).sum();
        let runs = strips.div_ceil(THREADS / 32);
        lora_expand::Args {
            site: self.argument(tiles),
            y: y.first,
            bias: None,
            activated: None,
            activation: Activation { gate: Gate::Silu, limit: f32::INFINITY },
            row_stride: y.row_stride as u32,
            head_stride: y.head_stride as u32,
            runs: runs as u32,
            spans_min: [1, runs.div_ceil(SPAN_RUNS_MAX)][tiles.size_class] as u32,
        }
    }

    fn launch_expand(&self, stream: &Stream, tiles: Tiles, args: lora_expand::Args) -> Result<()> {
        let items_max = tiles.count_max * self.heads * args.runs as usize;
        let blocks = items_max.min(EXPAND_BLOCKS_EACH * stream.gpu().multiprocessors);
        let values = self.chunks_max * self.outputs.len() * TILE_ROWS[tiles.size_class];
        let launch =
            Launch { shared_bytes: 2 * CHUNK_RANKS * values, ..Launch::new(blocks, THREADS) };
        self.expand[tiles.size_class].launch(stream, launch, &args)
    }

    fn argument(&self, tiles: Tiles) -> LoraSite {
        let memory = self.memory.get().expect("the slots are allocated before the first step");
        LoraSite {
            tiles: tiles.list,
            slots: memory.buffer.address(),
            slot_bytes: memory.slot_bytes as u64,
            reduced: self.reduced.address(),
            first_matrix: self.first_matrix as u32,
            heads: self.heads as u32,
            parts: self.outputs.len() as u32,
            inputs: self.inputs as u32,
            splits: splits(self.inputs) as u32,
            chunks_max: self.chunks_max as u32,
            outputs: array::from_fn(|part| self.outputs.get(part).map_or(0, |&n| n as u32)),
        }
    }
}
