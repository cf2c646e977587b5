//! Cuts a step's attention into items that keep the GPU full.
//! How it is cut changes no bit of the result; `attention.cuh` says why.

use std::{cmp::Reverse, iter, ops::Range};

use bytemuck::Zeroable;

use super::{
    HeadShape,
    kernel::Grid,
    shape::{SEGMENT_KEYS, TILE_KEYS},
};
use crate::{
    runtime::{
        KernelSet,
        kernels::{NONE, step::AttentionItem as Item},
    },
    step::{ItemPlanner, Strand},
};

/// An item with this many segments is split sooner, since its fold then costs next to nothing.
const LONG_SEGMENTS: usize = 4;
/// An item with no more keys than this is never split by segment. One segment usually holds all of
/// so short a window, and the fold would come on top of the same work.
const UNSPLIT_KEYS_MAX: usize = SEGMENT_KEYS / 4;
/// What starting and finishing an item costs, in tiles.
const ITEM_COST: usize = 1;
/// Items with more queries than this are bound by the tensor cores, and their sums are dear to share.
const FEW_QUERIES_MAX: u16 = 32;
/// A round of whole items that keeps the blocks this busy beats splitting them.
const GOOD_ROUND_PERCENT: usize = 70;
/// A wide head's item is split by tile only if even a segment of it is this many fair shares. About
/// half of the blocks can already read as fast as memory delivers.
const TILE_SPLIT_SHARES_MIN: f64 = 2.5;
/// One block reads fewer bytes than this in about the time that a fold takes.
const TILE_SPLIT_BYTES_MIN: usize = 256 << 10;
/// One block folds all of an item's sums, so with more queries or tiles the fold outlasts the gain.
const TILE_SPLIT_QUERIES_MAX: u16 = 16;
const TILE_SPLIT_TILES_MAX: usize = 64;

/// An item before any split.
struct Whole {
    item: Item,
    /// The positions that it sees if its row starts as late as it can.
    keys: Range<usize>,
}

impl Whole {
    /// The most parts that its keys can touch. If the row starts earlier, there are no more keys and
    /// they end no later, but a window's may lie across one more boundary.
    fn parts(&self, part_keys: usize) -> usize {
        self.keys.end.div_ceil(part_keys).min((self.keys.len() - 1).div_ceil(part_keys) + 1)
    }

    /// One item for each part, with its number of keys.
    fn split(&self, part_keys: usize, first_partial: usize) -> impl Iterator<Item = (usize, Item)> {
        let parts = self.parts(part_keys);
        (0..parts).map(move |part| {
            let start = (self.keys.start / part_keys + part) * part_keys;
            let keys = start.max(self.keys.start)..self.keys.end.min(start + part_keys);
            let item = Item {
                part_tiles: (part_keys / TILE_KEYS) as u16,
                part: part as u16,
                parts: parts as u16,
                first_partial: first_partial as u32,
                ..self.item
            };
            (keys.len(), item)
        })
    }
}

/// Plans for all layers that have one shape and one window.
#[derive(Clone, Copy, PartialEq)]
pub struct Planner {
    shape: HeadShape,
    window: Option<u32>,
    grid: Grid,
}

impl Planner {
    pub fn new(
        shape: HeadShape,
        window: Option<u32>,
        kernel_set: KernelSet,
        multiprocessors: usize,
    ) -> Self {
        Self { shape, window, grid: Grid::new(shape, kernel_set, multiprocessors) }
    }
}

impl ItemPlanner for Planner {
    fn items_max(&self, strands: usize, tokens: usize) -> usize {
        strands + tokens * self.group() / self.grid.item_queries + self.shape.partials_max()
    }

    /// Items, longest first. One that would outlast a block's fair share is split into parts.
    fn plan(&self, strands: &[Strand]) -> Vec<Item> {
        let wholes = self.whole_items(strands);
        let total: usize = wholes.iter().map(|whole| cost(whole.keys.len())).sum();
        let fair_share = (total * self.shape.kv_heads) as f64 / self.grid.blocks as f64;

        let is_full = |whole: &&Whole| whole.item.queries > FEW_QUERIES_MAX;
        let full = wholes.iter().filter(is_full).map(|whole| cost(whole.keys.len()));
        let mut to_keep = self.in_good_rounds(full);

        let (mut items, mut partials) = (Vec::with_capacity(wholes.len()), 0);
        for whole in &wholes {
            let is_kept = to_keep > 0 && is_full(&whole);
            to_keep -= usize::from(is_kept);
            let needed = |part_keys| whole.parts(part_keys) * usize::from(whole.item.queries);
            match self.part_keys(whole, fair_share) {
                Some(keys) if !is_kept && partials + needed(keys) <= self.shape.partials_max() => {
                    items.extend(whole.split(keys, partials));
                    partials += needed(keys);
                }
                _ => items.push((whole.keys.len(), whole.item)),
            }
        }
        // Items that read one part run together, so that it comes from memory once.
        items.sort_by_key(|&(keys, item)| (Reverse(keys), item.start, item.part));
        items.into_iter().map(|(_, item)| item).collect()
    }
}

impl Planner {
    /// Query heads for each KV head.
    fn group(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    /// The size of the parts into which an item is worth splitting, if it is.
    fn part_keys(&self, whole: &Whole, fair_share: f64) -> Option<usize> {
        let (keys, queries) = (whole.keys.len(), whole.item.queries);
        let shares = |keys| cost(keys) as f64 / fair_share;
        if self.shape.is_wide() {
            if keys * self.shape.padded_dim() * 4 > TILE_SPLIT_BYTES_MIN
                && queries <= TILE_SPLIT_QUERIES_MAX
                && whole.parts(TILE_KEYS) <= TILE_SPLIT_TILES_MAX
                && shares(keys.min(SEGMENT_KEYS)) > TILE_SPLIT_SHARES_MIN
            {
                return Some(TILE_KEYS);
            }
            // Sharing that many wide sums takes about as long as half a segment does.
            if queries > FEW_QUERIES_MAX && keys < SEGMENT_KEYS * 3 / 2 {
                return None;
            }
        }
        let segments = whole.parts(SEGMENT_KEYS);
        let shares_max = if segments < LONG_SEGMENTS { 1.0 } else { 0.25 };
        (segments > 1 && keys > UNSPLIT_KEYS_MAX && shares(keys) > shares_max)
            .then_some(SEGMENT_KEYS)
    }

    /// How many of the first items make good rounds, in which each block takes one for one KV head.
    /// Their `costs` descend.
    fn in_good_rounds(&self, costs: impl Iterator<Item = usize>) -> usize {
        let (kv_heads, blocks) = (self.shape.kv_heads, self.grid.blocks);
        let units: Vec<_> = costs.flat_map(|cost| iter::repeat_n(cost, kv_heads)).collect();
        let is_good = |round: &&[usize]| {
            100 * round.iter().sum::<usize>() >= GOOD_ROUND_PERCENT * blocks * round[0]
        };
        units.chunks(blocks).take_while(is_good).map(<[_]>::len).sum::<usize>() / kv_heads
    }

    /// Those with most keys first.
    fn whole_items(&self, strands: &[Strand]) -> Vec<Whole> {
        let (group, item_queries) = (self.group(), self.grid.item_queries);
        let mut wholes = Vec::with_capacity(strands.len());
        for strand in strands {
            let (start, depth) = (strand.row_start_max as usize, strand.depth as usize);
            let end_query = (depth + strand.tokens as usize) * group;
            for first_query in (depth * group..end_query).step_by(item_queries) {
                let queries = item_queries.min(end_query - first_query);
                let item = Item {
                    // The device replaces the row's index by its first position.
                    start: strand.row,
                    slot: strand.slot,
                    first_token: strand.first_token - strand.depth,
                    fork: strand.first_fork_page.unwrap_or(NONE),
                    first_query: first_query as u32,
                    queries: queries as u16,
                    ..Item::zeroed()
                };
                let first_key = self.first_key(start + first_query / group);
                let end = start + (first_query + queries).div_ceil(group);
                wholes.push(Whole { item, keys: first_key..end });
            }
        }
        wholes.sort_by_key(|whole| Reverse(whole.keys.len()));
        wholes
    }

    /// The first position that a query at `position` sees.
    fn first_key(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window as usize))
    }
}

fn cost(keys: usize) -> usize {
    keys.div_ceil(TILE_KEYS) + ITEM_COST
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planner(heads: usize, kv_heads: usize, head_dim: usize, window: Option<u32>) -> Planner {
        let shape = HeadShape { heads, kv_heads, head_dim, fp8_kv: false, has_sinks: false };
        Planner::new(shape, window, KernelSet::Hopper, 132)
    }

    fn llama() -> Planner {
        planner(32, 8, 128, None)
    }

    /// Rows are (start, tokens).
    fn plan(planner: Planner, rows: &[(u32, u32)]) -> Vec<Item> {
        let strand = |(&(row_start_max, tokens), row)| Strand {
            row,
            slot: row,
            row_start_max,
            depth: 0,
            first_token: 0,
            tokens,
            first_fork_page: None,
        };
        planner.plan(&rows.iter().zip(0..).map(strand).collect::<Vec<_>>())
    }

    /// Items are (row, first query, queries, part, parts).
    #[track_caller]
    fn check(rows: &[(u32, u32)], want: &[(u32, u32, u16, u16, u16)]) {
        let brief = |i: &Item| (i.start, i.first_query, i.queries, i.part, i.parts);
        assert_eq!(plan(llama(), rows).iter().map(brief).collect::<Vec<_>>(), want);
    }

    /// `want` is how many parts of how many tiles each of `rows` decodes at `position` has.
    #[track_caller]
    fn check_split(planner: Planner, rows: usize, position: u32, want: (u16, u16)) {
        let items = plan(planner, &vec![(position, 1); rows]);
        assert_eq!(items.len(), rows * usize::from(want.0.max(1)));
        assert!(items.iter().all(|item| (item.parts, item.part_tiles) == want), "{:?}", items[0]);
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
        check_split(llama(), 128, 2000, (0, 0));
        let one_long = plan(llama(), &[vec![(2000, 1); 127], vec![(100_000, 1)]].concat());
        assert!(one_long.iter().all(|item| (item.parts > 0) == (item.start == 127)));
    }

    #[test]
    fn wide_heads_are_split_by_tile_while_few_rows_are_short() {
        let (sliding, full) = (planner(16, 8, 256, Some(1024)), planner(16, 2, 512, None));
        check_split(sliding, 1, 100, (0, 0));
        check_split(sliding, 1, 1000, (8, 1));
        check_split(sliding, 128, 1000, (0, 0));
        check_split(full, 32, 1100, (2, 8));
        check_split(full, 8, 2000, (16, 1));
        check_split(full, 1, 32_000, (32, 8));
    }

    #[test]
    fn only_the_keys_in_a_window_count() {
        check_split(planner(16, 8, 256, Some(1024)), 1, 100_000, (9, 1));
        check_split(planner(32, 8, 128, Some(4096)), 1, 100_000, (5, 8));
    }

    #[test]
    fn a_short_window_is_not_split() {
        for position in [1030, 1500, 100_000] {
            check_split(planner(64, 8, 64, Some(128)), 1, position, (0, 0));
        }
    }

    #[test]
    fn a_wide_chunk_is_not_split_for_the_sake_of_one_window() {
        let items = plan(planner(16, 8, 256, Some(1024)), &[(16_000, 512)]);
        assert_eq!(items.iter().map(|item| item.parts).collect::<Vec<_>>(), [0; 8]);
    }

    #[test]
    fn parts_cover_a_window_wherever_below_its_bound_a_row_starts() {
        for (window, tokens) in [(300, 1), (1024, 1), (1025, 1), (1026, 1), (1024, 3)] {
            let planner = planner(16, 8, 256, Some(window));
            for bound in 1000..1300 {
                let item = plan(planner, &[(bound as u32, tokens as u32)])[0];
                let part_keys = usize::from(item.part_tiles) * TILE_KEYS;
                for start in 0..=bound {
                    let first_part = planner.first_key(start) / part_keys;
                    let end = (first_part + usize::from(item.parts)) * part_keys;
                    assert!(end >= start + tokens, "{window} keys at {start}, below {bound}");
                }
            }
        }
    }

    #[test]
    fn a_chunk_is_split_only_past_its_last_good_round() {
        let whole = |rows| plan(llama(), rows).iter().filter(|item| item.parts == 0).count();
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
        for planner in [llama(), planner(16, 2, 512, None)] {
            let items = plan(planner, &[(100_000, 192)]);
            assert!(items.len() <= planner.items_max(1, 192));
            assert!(items.iter().any(|item| item.parts == 0));
            let end = |i: &Item| i.first_partial as usize + usize::from(i.parts * i.queries);
            assert!(items.iter().all(|item| end(item) <= planner.shape.partials_max()));
        }
    }
}
