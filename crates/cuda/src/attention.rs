//! Cuts a step's attention into items that keep the GPU full, and launches the kernel.
//! How it is cut changes no bit of the result; `attention.cuh` says why.

use std::{cmp::Reverse, iter};

use baton_core::PAGE_TOKENS;
use bytemuck::{Pod, Zeroable};

use crate::{
    driver::{Address, Buffer, Kernel, Launch, Stream},
    error::Result,
    kernels::{Family, Loader, Shape},
    slots::Slots,
    strands::Strand,
};

pub const TILE_KEYS: usize = 128;
/// The least that one block does of a query's keys. It is part of the arithmetic.
pub const SEGMENT_KEYS: usize = 1024;
/// Room for the per-segment sums of split items, counted in queries of one KV head.
const PARTIALS_MAX: usize = 49_152;
/// An item with this many segments is split sooner, since its fold then costs next to nothing.
const LONG_SEGMENTS: usize = 4;
/// What starting and finishing an item costs, in tiles.
const ITEM_COST: usize = 1;
/// Items with more queries than this are bound by the tensor cores, and their sums are dear to share.
const NARROW_QUERIES_MAX: u32 = 32;
/// A round of whole items that keeps the blocks this busy beats splitting them.
const GOOD_ROUND_PERCENT: usize = 70;
const NO_FORK: u32 = u32::MAX;

/// As many tiles as fit in a multiprocessor beside the parked outputs.
pub fn ring_stages(shape: Shape) -> usize {
    if shape.padded_dim() == 64 { 8 } else { 5 }
}

/// The twin of `AttentionItem` in `step.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    row: u32,
    slot: u32,
    first_token: u32,
    first_query: u32,
    queries: u32,
    segment: u16,
    segments: u16,
    first_partial: u32,
    fork: u32,
}

#[derive(Clone, Copy)]
pub struct Planner {
    /// Query heads for each KV head.
    group: usize,
    kv_heads: usize,
    item_queries: usize,
    blocks: usize,
}

impl Planner {
    pub fn new(shape: Shape, family: Family, multiprocessors: usize) -> Self {
        let (item_queries, blocks) = match family {
            Family::Hopper => (128, multiprocessors),
            Family::Portable => (64, 2 * multiprocessors),
        };
        Self { group: shape.heads / shape.kv_heads, kv_heads: shape.kv_heads, item_queries, blocks }
    }

    pub fn items_max(&self, strands: usize, tokens: usize) -> usize {
        strands + tokens * self.group / self.item_queries + PARTIALS_MAX
    }

    /// Items, longest first. One that would outlast a block's fair share is split by segment.
    pub fn plan(&self, strands: &[Strand]) -> Vec<Item> {
        let whole = self.whole_items(strands);
        let total: usize = whole.iter().map(|&(keys, _)| cost(keys)).sum();
        let fair_share = total * self.kv_heads / self.blocks;

        let is_wide = |item: &Item| item.queries > NARROW_QUERIES_MAX;
        let wide = whole.iter().filter(|(_, item)| is_wide(item)).map(|&(keys, _)| cost(keys));
        let mut to_keep = self.in_good_rounds(wide);

        let (mut items, mut partials) = (Vec::with_capacity(whole.len()), 0);
        for (keys, item) in whole {
            if to_keep > 0 && is_wide(&item) {
                to_keep -= 1;
                items.push((keys, item));
                continue;
            }
            let segments = keys.div_ceil(SEGMENT_KEYS);
            let needed = segments * item.queries as usize;
            let share = if segments < LONG_SEGMENTS { fair_share } else { fair_share / 4 };
            if segments == 1 || cost(keys) <= share || partials + needed > PARTIALS_MAX {
                items.push((keys, item));
                continue;
            }
            items.extend((0..segments).map(|segment| {
                let keys = SEGMENT_KEYS.min(keys - segment * SEGMENT_KEYS);
                let (segment, segments) = (segment as u16, segments as u16);
                (keys, Item { segment, segments, first_partial: partials as u32, ..item })
            }));
            partials += needed;
        }
        // Items that read one segment run together, so that it comes from memory once.
        items.sort_by_key(|&(keys, item)| (Reverse(keys), item.row, item.segment));
        items.into_iter().map(|(_, item)| item).collect()
    }

    /// How many of the first items make good rounds, in which each block takes one for one KV head.
    /// Their `costs` descend.
    fn in_good_rounds(&self, costs: impl Iterator<Item = usize>) -> usize {
        let units: Vec<_> = costs.flat_map(|cost| iter::repeat_n(cost, self.kv_heads)).collect();
        let is_good = |round: &&[usize]| {
            100 * round.iter().sum::<usize>() >= GOOD_ROUND_PERCENT * self.blocks * round[0]
        };
        units.chunks(self.blocks).take_while(is_good).map(<[_]>::len).sum::<usize>() / self.kv_heads
    }

    /// Each item with an upper bound on its keys, most keys first.
    fn whole_items(&self, strands: &[Strand]) -> Vec<(usize, Item)> {
        let mut items = Vec::with_capacity(strands.len());
        for strand in strands {
            let (start, depth) = (strand.row_start_max as usize, strand.depth as usize);
            let end_query = (depth + strand.tokens as usize) * self.group;
            for first_query in (depth * self.group..end_query).step_by(self.item_queries) {
                let queries = self.item_queries.min(end_query - first_query);
                let item = Item {
                    row: strand.row,
                    slot: strand.slot,
                    first_token: strand.first_token - strand.depth,
                    fork: strand.first_fork_page.unwrap_or(NO_FORK),
                    first_query: first_query as u32,
                    queries: queries as u32,
                    ..Item::default()
                };
                items.push((start + (first_query + queries).div_ceil(self.group), item));
            }
        }
        items.sort_by_key(|&(keys, _)| Reverse(keys));
        items
    }
}

fn cost(keys: usize) -> usize {
    keys.div_ceil(TILE_KEYS) + ITEM_COST
}

/// What one layer's attention reads and writes.
pub struct Operands {
    pub queries: Address,
    pub pool: Address,
    /// Counted from `pool`.
    pub first_fork_page: u32,
    pub out: Address,
    pub window: Option<u32>,
    pub scale: f32,
    /// Whether only the tokens that logits follow need an output.
    pub for_logits: bool,
}

#[repr(C)]
struct Args {
    step: Address,
    page_tables: Address,
    queries: Address,
    pool: Address,
    out: Address,
    partials: Address,
    arrivals: Address,
    table_pages: u32,
    first_fork_page: u32,
    window: i32,
    scale: f32,
    for_logits: u32,
}

pub struct Attention {
    pub planner: Planner,
    kernel: Kernel,
    launch: Launch,
    partials: Buffer,
    arrivals: Buffer,
}

impl Attention {
    pub fn new(loader: Loader, stream: &Stream, shape: Shape) -> Result<Self> {
        let planner = Planner::new(shape, loader.family, loader.gpu.multiprocessors);
        let tile_bytes = TILE_KEYS * shape.padded_dim() * 2;
        let parked_bytes = planner.item_queries * shape.padded_dim() * 4;
        let (threads, shared_bytes) = match loader.family {
            Family::Hopper => (384, parked_bytes + 1024 + ring_stages(shape) * tile_bytes),
            Family::Portable => (128, parked_bytes + 2 * tile_bytes),
        };
        let partials = PARTIALS_MAX * shape.kv_heads;
        Ok(Self {
            planner,
            kernel: loader.overlapping(shape.attention(loader.family))?,
            launch: Launch { shared_bytes, ..Launch::new(planner.blocks, threads) },
            partials: Buffer::new(loader.gpu, partials * (shape.padded_dim() + 4) * 4)?,
            arrivals: Buffer::zeroed(stream, partials * 4)?,
        })
    }

    pub fn run(&self, stream: &Stream, slots: &Slots, operands: Operands) -> Result<()> {
        let Operands { queries, pool, first_fork_page, out, window, scale, for_logits } = operands;
        let args = Args {
            step: slots.step.address(),
            page_tables: slots.page_tables.address(),
            queries,
            pool,
            out,
            partials: self.partials.address(),
            arrivals: self.arrivals.address(),
            table_pages: slots.table_pages,
            first_fork_page,
            window: window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
            scale: scale * std::f32::consts::LOG2_E,
            for_logits: for_logits.into(),
        };
        self.kernel.launch(stream, self.launch, &args)
    }
}

const _: () =
    assert!(SEGMENT_KEYS.is_multiple_of(TILE_KEYS) && TILE_KEYS.is_multiple_of(PAGE_TOKENS));

#[cfg(test)]
mod tests {
    use baton_core::{Row, RowInput, SlotId};

    use super::*;
    use crate::strands::Strands;

    const PLANNER: Planner = Planner { group: 4, kv_heads: 8, item_queries: 128, blocks: 132 };

    /// Rows are (start, tokens).
    fn plan(rows: &[(u32, usize)]) -> Vec<Item> {
        let row = |(&(start, tokens), slot)| Row {
            slot: SlotId(slot),
            input: RowInput::Chunk { start, tokens: vec![0; tokens] },
            tables: Vec::new(),
            score: Vec::new(),
            sample: true,
        };
        PLANNER.plan(&Strands::of(&rows.iter().zip(0..).map(row).collect::<Vec<_>>()).strands)
    }

    /// Items are (row, first query, queries, segment, segments).
    #[track_caller]
    fn check(rows: &[(u32, usize)], want: &[(u32, u32, u32, u16, u16)]) {
        let brief = |i: &Item| (i.row, i.first_query, i.queries, i.segment, i.segments);
        assert_eq!(plan(rows).iter().map(brief).collect::<Vec<_>>(), want);
    }

    #[test]
    fn items_cover_the_queries_longest_first() {
        check(&[(5, 1), (900, 1)], &[(1, 0, 4, 0, 0), (0, 0, 4, 0, 0)]);
        check(&[(0, 40)], &[(0, 128, 32, 0, 0), (0, 0, 128, 0, 0)]);
        check(&[(1023, 1)], &[(0, 0, 4, 0, 0)]); // exactly one segment
        check(&[(1024, 1)], &[(0, 0, 4, 0, 2), (0, 0, 4, 1, 2)]);
    }

    #[test]
    fn only_what_would_leave_the_gpu_idle_is_split() {
        assert!(plan(&[(2000, 1); 128]).iter().all(|item| item.segments == 0));
        let one_long = [vec![(2000, 1); 127], vec![(100_000, 1)]].concat();
        assert!(plan(&one_long).iter().all(|item| (item.segments > 0) == (item.row == 127)));
    }

    #[test]
    fn a_chunk_is_split_only_past_its_last_good_round() {
        let whole = |rows| plan(rows).iter().filter(|item| item.segments == 0).count();
        assert_eq!(whole(&[(16_000, 512)]), 16);
        assert_eq!(whole(&[(32_000, 1), (16_000, 511)]), 16);
        assert_eq!(whole(&[(16_000, 576)]), 16);
        assert_eq!(whole(&[(16_000, 256)]), 0);
    }

    #[test]
    fn items_that_share_a_segment_are_neighbours() {
        let want = [(0, 128, 128, 0, 2), (0, 0, 128, 0, 2), (0, 128, 128, 1, 2), (0, 0, 128, 1, 2)];
        check(&[(1500, 64)], &want);
    }

    #[test]
    fn splits_stay_within_their_buffer() {
        let items = plan(&[(100_000, 192)]);
        assert!(items.len() <= PLANNER.items_max(1, 192));
        assert!(items.iter().any(|item| item.segments == 0));
        let end =
            |item: &Item| (item.first_partial + u32::from(item.segments) * item.queries) as usize;
        assert!(items.iter().all(|item| end(item) <= PARTIALS_MAX));
    }
}
