//! Cuts a step's latent attention into items that keep the GPU full.
//! How it is cut changes no bit of the result; `latent_work.cuh` says why.

use std::{cmp::Reverse, collections::BinaryHeap};

use baton_core::PAGE_TOKENS;
use bytemuck::Zeroable;

use super::shape::{BLOCK_QUERIES, LatentShape, SEGMENT_KEYS, TILE_KEYS};
use crate::{
    runtime::kernels::{NONE, step::AttentionItem as Item},
    step::{ItemPlan, ItemPlanner, Limits, Prefixes, Strand, words_of},
};

/// Room for the parts of split items, and for their queries' sums.
const PARTS_MAX: usize = 4096;
const PARTIALS_MAX: usize = 1 << 17;
/// Costs count tiles. This is that of starting and finishing an item.
const ITEM_COST: usize = 1;
/// Writing and folding the sums of this many queries costs as much as a tile.
const PARTIALS_A_TILE: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub struct Planner {
    pub shape: LatentShape,
    /// How many items run at a time.
    pub seats: usize,
    pub partials_max: usize,
}

/// An item, and how many keys it reads if its row starts as late as it can.
#[derive(Clone, Copy)]
struct Task {
    item: Item,
    keys: usize,
}

impl Planner {
    pub fn new(shape: LatentShape, limits: &Limits, multiprocessors: usize) -> Self {
        let segments = shape.keys_at(limits.table_pages * PAGE_TOKENS - 1).div_ceil(SEGMENT_KEYS);
        let partials_max = PARTIALS_MAX.min(limits.tokens * shape.heads * segments);
        Self { shape, seats: multiprocessors / shape.item_blocks(), partials_max }
    }

    fn item_queries(&self) -> usize {
        self.shape.item_blocks() * BLOCK_QUERIES
    }

    fn cost(&self, Task { item, keys }: &Task) -> usize {
        let partials = usize::from(item.parts.min(1) * item.queries) / self.shape.item_blocks();
        keys.div_ceil(TILE_KEYS) + ITEM_COST + partials / PARTIALS_A_TILE
    }

    /// Those with most keys first.
    fn whole_items(&self, strands: &[Strand]) -> Vec<Task> {
        let (heads, mut wholes) = (self.shape.heads, Vec::with_capacity(strands.len()));
        for strand in strands {
            let (depth, tokens) = (strand.depth as usize, strand.tokens as usize);
            // In sparse attention, each token has keys of its own.
            let run = heads * if self.shape.top_k.is_some() { 1 } else { tokens };
            for start in (depth * heads..(depth + tokens) * heads).step_by(run) {
                for first in (start..start + run).step_by(self.item_queries()) {
                    let queries = self.item_queries().min(start + run - first);
                    let item = Item {
                        // The device replaces the row's index by its first position.
                        start: strand.row,
                        slot: strand.slot,
                        first_token: strand.first_token - strand.depth,
                        first_query: first as u32,
                        queries: queries as u16,
                        ..Item::zeroed()
                    };
                    let last = strand.row_start_max as usize + (first + queries - 1) / heads;
                    wholes.push(Task { item, keys: self.shape.keys_at(last) });
                }
            }
        }
        wholes.sort_by_key(|whole| Reverse(whole.keys));
        wholes
    }
}

impl ItemPlanner for Planner {
    fn words_max(&self, strands: usize, tokens: usize) -> usize {
        let wholes = match self.shape.top_k {
            Some(_) => tokens * self.shape.heads.div_ceil(self.item_queries()),
            None => strands + tokens * self.shape.heads / self.item_queries(),
        };
        (wholes + PARTS_MAX) * (words_of::<Item>() + 1)
    }

    /// An item stays whole if it then ends about when it would in parts. Parts come last.
    fn plan(&self, strands: &[Strand], _: &Prefixes) -> ItemPlan {
        let wholes = self.whole_items(strands);
        let fair_share = wholes.iter().map(|whole| self.cost(whole)).sum::<usize>() / self.seats;
        let (mut dealer, mut parts, mut partials) = (Dealer::new(self.seats), Vec::new(), 0);
        for whole in wholes {
            let (cost, segments) = (self.cost(&whole), whole.keys.div_ceil(SEGMENT_KEYS));
            let split = || (0..segments).map(|segment| whole.part(segment, segments, partials));
            let split_cost: usize = split().map(|part| self.cost(&part)).sum();
            let split_end = fair_share * split_cost / cost + SEGMENT_KEYS / TILE_KEYS / 2;
            let needed = segments * usize::from(whole.item.queries);
            let fits =
                parts.len() + segments <= PARTS_MAX && partials + needed <= self.partials_max;
            if segments > 1 && fits && dealer.first_free() + cost > split_end {
                parts.extend(split());
                partials += needed;
            } else {
                dealer.deal(whole.item, cost);
            }
        }
        // Items that read one segment run together, so that it comes from memory once.
        parts.sort_by_key(|Task { item, keys }| (Reverse(*keys), item.start, item.part));
        parts.iter().for_each(|part| dealer.deal(part.item, self.cost(part)));
        dealer.plan
    }
}

impl Task {
    fn part(&self, part: usize, parts: usize, first_partial: usize) -> Self {
        let keys = SEGMENT_KEYS.min(self.keys - part * SEGMENT_KEYS);
        let (part, parts, first_partial) = (part as u16, parts as u16, first_partial as u32);
        Self { item: Item { part, parts, first_partial, ..self.item }, keys }
    }
}

/// Gives each item in turn to the seat that is free first. Seat `i` starts with item `i`.
struct Dealer {
    plan: ItemPlan,
    /// When each seat is free, and its last item.
    seats: BinaryHeap<Reverse<(usize, u32)>>,
}

impl Dealer {
    fn new(seats: usize) -> Self {
        let plan = ItemPlan::default();
        Self { plan, seats: vec![Reverse((0, NONE)); seats].into() }
    }

    fn first_free(&self) -> usize {
        self.seats.peek().map_or(0, |Reverse((free_at, _))| *free_at)
    }

    fn deal(&mut self, item: Item, cost: usize) {
        let ItemPlan { items, next_units, .. } = &mut self.plan;
        let unit = items.len() as u32;
        let Reverse((free_at, last)) = self.seats.pop().expect("a grid has blocks");
        if last != NONE {
            next_units[last as usize] = unit;
        }
        self.seats.push(Reverse((free_at + cost, unit)));
        items.push(item);
        next_units.push(NONE);
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, iter};

    use super::*;
    use crate::step::{Strands, examples::row};

    const TOKENS_MAX: usize = 2048;

    /// Rows are (start, tokens). Checks what the kernels rely on, and returns how many items are parts
    /// and the most tiles of any block.
    fn plan(heads: usize, top_k: Option<usize>, rows: &[(usize, usize)]) -> (usize, usize) {
        let shape = LatentShape { heads, latent_dim: 512, rope_dim: 64, top_k };
        let planner = Planner::new(shape, &Limits::plain(256, TOKENS_MAX, 1 << 16, 256), 132);
        let chunks: Vec<_> =
            rows.iter().zip(0..).map(|(x, slot)| row(slot, x.0, x.1, [])).collect();
        let ItemPlan { items, next_units, .. } =
            planner.plan(&Strands::of(&chunks).strands, &Prefixes::new(0, 0));
        assert!(items.len() * (words_of::<Item>() + 1) <= planner.words_max(256, TOKENS_MAX));
        assert!(items.is_sorted_by_key(|item| item.parts > 0));

        let (mut done, mut partials, mut tiles_max) = (BTreeSet::new(), BTreeSet::new(), 0);
        for seat in 0..planner.seats.min(items.len()) {
            let next = |&unit: &usize| Some(next_units[unit] as usize).filter(|&x| x < items.len());
            let mut tiles = 0;
            for item in iter::successors(Some(seat), next).map(|unit| items[unit]) {
                let (first, queries) = (item.first_query as usize, usize::from(item.queries));
                let (part, last) = (usize::from(item.part), (first + queries - 1) / heads);
                assert!(top_k.is_none() || first / heads == last);
                let keys = shape.keys_at(rows[item.start as usize].0 + last);
                let end = if item.parts > 0 { keys.min((part + 1) * SEGMENT_KEYS) } else { keys };
                tiles += (end - part * SEGMENT_KEYS).div_ceil(TILE_KEYS);
                for query in 0..queries {
                    let segments = part..end.div_ceil(SEGMENT_KEYS);
                    segments.for_each(|x| assert!(done.insert((item.start, first + query, x))));
                    let partial = item.first_partial as usize + part * queries + query;
                    assert!(item.parts == 0 || partials.insert(partial));
                }
            }
            tiles_max = tiles_max.max(tiles);
        }
        assert!(partials.last().is_none_or(|&last| last < planner.partials_max));
        for (&(start, tokens), row) in rows.iter().zip(0..) {
            for query in 0..tokens * heads {
                let segments = shape.keys_at(start + query / heads).div_ceil(SEGMENT_KEYS);
                assert!((0..segments).all(|segment| done.contains(&(row, query, segment))));
            }
        }
        (items.iter().filter(|item| item.parts > 0).count(), tiles_max)
    }

    #[test]
    fn items_are_split_only_to_fill_the_gpu() {
        assert_eq!(plan(128, None, &[(7999, 1); 64]), (0, 125));
        assert_eq!(plan(16, None, &[(7999, 1); 64]), (512, 64));
        assert_eq!(plan(64, None, &[(7999, 1); 140]), (64, 141));
        assert_eq!(plan(128, None, &[(7999, 1)]), (8, 16));
        assert_eq!(plan(128, Some(2048), &[(7999, 1)]), (4, 16));
        assert_eq!(plan(16, None, &[(100, 1); 3]), (0, 2));
    }

    #[test]
    fn every_query_reads_each_of_its_segments_once() {
        let mixed = [(0, 70), (1020, 9), (5000, 1), (2040, 33), (30_000, 2)];
        for (heads, top_k) in [(128, None), (20, None), (3, None), (96, Some(2048)), (4, Some(40))]
        {
            plan(heads, top_k, &mixed);
        }
        // More parts than there is room for.
        assert!(plan(1, None, &[(1_000_000, 1); 6]).0 <= PARTS_MAX);
    }
}
