//! Cuts a step's attention into items that keep the GPU full.
//! How it is cut changes no bit of the result; `attention.cuh` says why.

mod bundles;
mod deal;
mod whole;

use std::{cmp::Reverse, iter};

use bytemuck::Zeroable;

use self::{
    bundles::Bundle,
    deal::Deal,
    whole::{FEW_QUERIES_MAX, FOLD_QUERIES, Task, Whole, cost},
};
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
    step::{ItemPlan, ItemPlanner, Prefixes, Strand, words_of},
};

/// An item with this many segments is split sooner, since its fold then costs next to nothing.
const LONG_SEGMENTS: usize = 4;
/// An item with no more keys than this is never split by segment. One segment usually holds all of
/// so short a window, and the fold would come on top of the same work.
const UNSPLIT_KEYS_MAX: usize = SEGMENT_KEYS / 4;
/// A round of whole items that keeps the blocks this busy beats splitting them.
const GOOD_ROUND_PERCENT: usize = 70;
/// The length of a full item's first part. It is above one since a share leaves out what the other parts add.
const LEAD_SHARES: f64 = 1.25;
/// A wide head's item is split by tile only if even a segment of it is this many fair shares. About
/// half of the blocks can already read as fast as memory delivers.
const TILE_SPLIT_SHARES_MIN: f64 = 2.5;
/// One block reads fewer bytes than this in about the time that a fold takes.
const TILE_SPLIT_BYTES_MIN: usize = 256 << 10;
/// One block folds all of an item's sums, so with more queries or tiles the fold outlasts the gain.
const TILE_SPLIT_QUERIES_MAX: u16 = FOLD_QUERIES;
const TILE_SPLIT_TILES_MAX: usize = 64;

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
    fn words_max(&self, strands: usize, tokens: usize) -> usize {
        // Each part and each sharer has a partial at least, and a bundle has two sharers.
        let split = self.shape.partials_max() * 3 / 2;
        let wholes = strands + tokens * self.group() / self.grid.item_queries;
        let folds = wholes + tokens * self.group() / usize::from(FOLD_QUERIES);
        let items = wholes + split + folds;
        items * (words_of::<Item>() + self.shape.kv_heads) + self.grid.blocks
    }

    fn plan(&self, strands: &[Strand], prefixes: &Prefixes) -> ItemPlan {
        let wholes = self.whole_items(strands);
        let total = wholes.iter().map(|whole| cost(whole.keys.len())).sum();
        let deal = |bundles: Vec<Bundle>| {
            let split = self.split(&wholes, &bundles, total);
            (Deal::new(&split.tasks, self.shape.kv_heads, self.grid.blocks), split)
        };
        let deals = self.bundlings(&wholes, total, prefixes).into_iter().map(deal);
        let quickest = deals.min_by_key(|(deal, _)| deal.time).expect("there is a bundling");

        let (Deal { first_units, next_units, .. }, Split { tasks, sharers, folds, .. }) = quickest;
        let mut items: Vec<_> = tasks.iter().map(|task| task.item).chain(sharers).collect();
        items.extend(&folds);
        for item in items.iter_mut().filter(|item| item.sharer != NONE) {
            item.sharer += tasks.len() as u32;
        }
        ItemPlan { items, folds: folds.len(), first_units, next_units }
    }
}

/// The tasks of a step so far.
#[derive(Default)]
struct Split {
    tasks: Vec<Task>,
    /// What the bundles among them point to.
    sharers: Vec<Item>,
    folds: Vec<Item>,
    /// How many their queries take.
    partials: usize,
}

impl Split {
    /// Adds the `parts` of one whole, but for those that are `bundled`.
    fn add_parts(&mut self, parts: Vec<Task>, bundled: &[usize]) {
        self.folds.extend(parts[0].folds());
        self.partials += parts.len() * usize::from(parts[0].item.queries);
        let is_own = |task: &Task| bundled.binary_search(&task.item.part.into()).is_err();
        self.tasks.extend(parts.into_iter().filter(is_own));
    }

    /// Adds the bundles, which come by segment, and their sharers' other parts. Returns the wholes
    /// that are in none.
    fn add_bundles<'a>(
        &mut self,
        wholes: &'a [Whole],
        bundles: &[Bundle],
        group: usize,
    ) -> Vec<&'a Whole> {
        let mut segments = vec![Vec::new(); wholes.len()];
        for bundle in bundles {
            bundle.sharers.iter().for_each(|&sharer| segments[sharer].push(bundle.segment));
        }
        let (mut first_partials, mut others) = (vec![0; wholes.len()], Vec::new());
        for ((whole, segments), first) in wholes.iter().zip(&segments).zip(&mut first_partials) {
            *first = self.partials;
            match segments.is_empty() {
                true => others.push(whole),
                false => self.add_parts(whole.split(SEGMENT_KEYS, 1, *first), segments),
            }
        }
        let task = |bundle: &Bundle| bundle.task(wholes, &first_partials, group, &mut self.sharers);
        self.tasks.extend(bundles.iter().map(task));
        others
    }
}

impl Planner {
    /// Query heads for each KV head.
    fn group(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    /// Of one block, if items cost this much in all.
    fn fair_share(&self, total: usize) -> f64 {
        (total * self.shape.kv_heads) as f64 / self.grid.blocks as f64
    }

    /// The longest tasks come first. `total` is the cost of all the `wholes`.
    fn split(&self, wholes: &[Whole], bundles: &[Bundle], total: usize) -> Split {
        let saved: usize = bundles.iter().map(Bundle::saved_tiles).sum();
        let mut split = Split::default();
        let others = split.add_bundles(wholes, bundles, self.group());
        self.add_others(&mut split, &others, self.fair_share(total - saved));
        // Items that read one part run together, so that it comes from memory once.
        split.tasks.sort_by_key(|task| {
            (Reverse((task.time(), task.keys)), task.item.start, task.item.part)
        });
        split
    }

    /// Adds items that share nothing. One that would outlast a block's fair share is split into parts.
    fn add_others(&self, split: &mut Split, wholes: &[&Whole], fair_share: f64) {
        let is_full = |whole: &Whole| whole.item.queries > FEW_QUERIES_MAX;
        let full = wholes.iter().filter(|whole| is_full(whole)).map(|whole| cost(whole.keys.len()));
        let mut to_keep = self.in_good_rounds(full);
        let (kept, rest): (Vec<&Whole>, Vec<_>) = wholes.iter().partition(|whole| {
            let is_kept = to_keep > 0 && is_full(whole);
            to_keep -= usize::from(is_kept);
            is_kept
        });
        split.tasks.extend(kept.iter().map(|whole| whole.unsplit()));

        // The parts of full items are dear, so each block may start with one that fills its share.
        let kept_share = self.fair_share(kept.iter().map(|whole| cost(whole.keys.len())).sum());
        let lead = (fair_share - kept_share) * LEAD_SHARES / (SEGMENT_KEYS / TILE_KEYS) as f64;
        let mut leads = iter::repeat_n(lead as usize, self.grid.blocks / self.shape.kv_heads);
        for whole in rest {
            let parts = self.part_keys(whole, fair_share).and_then(|keys| {
                let lead = if is_full(whole) { leads.next().unwrap_or(1).max(1) } else { 1 };
                (lead < whole.parts(keys)).then(|| whole.split(keys, lead, split.partials))
            });
            let room = self.shape.partials_max() - split.partials;
            match parts.filter(|parts| parts.len() * whole.queries() <= room) {
                Some(parts) => split.add_parts(parts, &[]),
                None => split.tasks.push(whole.unsplit()),
            }
        }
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
        for &strand in strands {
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
                    sharer: NONE,
                    ..Item::zeroed()
                };
                let first_key = self.first_key(start + first_query / group);
                let is_two_way = self.shape.two_way && strand.is_two_way;
                let seen = if is_two_way { end_query } else { first_query + queries };
                let end = start + seen.div_ceil(group);
                wholes.push(Whole { strand, item, keys: first_key..end });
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

#[cfg(test)]
mod tests;
