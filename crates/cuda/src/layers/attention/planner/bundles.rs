//! Finds the items that see the same pages, and bundles them so that those pages are read once.
//! `step.cuh` says what a bundle is. Only layers without a window have them.

use super::{
    Item, Planner, SEGMENT_KEYS, TILE_KEYS,
    whole::{Task, Whole},
};
use crate::{runtime::kernels::NONE, step::Prefixes};

const SEGMENT_TILES: usize = SEGMENT_KEYS / TILE_KEYS;
/// However little a step has to do, a bundle may read this many tiles: two sharers' own after all
/// the others of their segment.
const BUNDLE_TILES_MIN: usize = SEGMENT_TILES + 1;
/// One block reads all the sharers' own tiles, so a bundle is held to one of these numbers of fair shares.
/// With more, the shared tiles are read fewer times, but the blocks may not end together.
const BUNDLE_SHARES: [f64; 2] = [1.0, 1.4];

/// Items for which the first `tiles` of a segment are the same pages.
#[derive(PartialEq)]
pub struct Bundle {
    pub segment: usize,
    tiles: usize,
    /// Indices of wholes.
    pub sharers: Vec<usize>,
    /// The whole through whose page table those are read. Bundles that read the same have the same.
    lead: usize,
}

impl Bundle {
    /// The tiles that are read less than if each sharer read its own.
    pub fn saved_tiles(&self) -> usize {
        (self.sharers.len() - 1) * self.tiles
    }

    /// What is left of the segment for a sharer. That is nothing for all, or something for each.
    fn own_tiles(&self, sharer: &Whole) -> usize {
        let end = sharer.keys.end.div_ceil(TILE_KEYS) - self.segment * SEGMENT_TILES;
        end.min(SEGMENT_TILES) - self.tiles
    }

    /// Cuts it into bundles of no more queries and tiles than given. A sharer that is left alone drops out.
    fn cut(&self, wholes: &[Whole], queries_max: usize, tiles_max: usize) -> Vec<Self> {
        let (mut pieces, mut rest) = (Vec::new(), &self.sharers[..]);
        while !rest.is_empty() {
            let (mut queries, mut tiles) = (0, self.tiles);
            let fitting = rest.iter().take_while(|&&sharer| {
                queries += wholes[sharer].queries();
                tiles += self.own_tiles(&wholes[sharer]);
                queries <= queries_max && tiles <= tiles_max
            });
            let (sharers, others) = rest.split_at(fitting.count().max(1));
            pieces.extend((sharers.len() > 1).then(|| Self { sharers: sharers.to_vec(), ..*self }));
            rest = others;
        }
        pieces
    }

    /// Appends its sharers to `listed`, and returns the bundle that points to them.
    pub fn task(
        &self,
        wholes: &[Whole],
        first_partials: &[usize],
        group: usize,
        listed: &mut Vec<Item>,
    ) -> Task {
        let own_tiles = self.sharers.iter().map(|&sharer| self.own_tiles(&wholes[sharer]));
        let own_tiles: usize = own_tiles.sum();
        let (first_sharer, mut tiles_after, mut seat) = (listed.len(), own_tiles, 0);
        for &index in &self.sharers {
            let whole = &wholes[index];
            let (tiles, tokens) = (self.own_tiles(whole), whole.queries() / group);
            let part = whole.part(self.segment, SEGMENT_KEYS, first_partials[index]).item;
            tiles_after -= tiles;
            let sharer = Item {
                first_tile: part.first_tile + self.tiles as u32,
                tiles: tiles as u32,
                sharer: (listed.len() + tokens) as u32,
                tiles_after: tiles_after as u16,
                seat,
                ..part
            };
            listed.resize(listed.len() + tokens, sharer);
            seat += sharer.queries;
        }
        let item = Item {
            first_query: 0,
            queries: seat,
            fork: NONE,
            tiles: self.tiles as u32,
            sharer: first_sharer as u32,
            tiles_after: own_tiles as u16,
            ..wholes[self.lead].part(self.segment, SEGMENT_KEYS, 0).item
        };
        Task { item, keys: (self.tiles + own_tiles) * TILE_KEYS }
    }
}

/// An item that may have pages in common with others.
struct Candidate {
    whole: usize,
    /// The tiles that it has in common with the candidate before it.
    tiles: usize,
}

impl Planner {
    /// One or more ways to bundle the `wholes`, which cost `total`. The partials of the sharers fit in their buffer.
    pub(super) fn bundlings(
        &self,
        wholes: &[Whole],
        total: usize,
        prefixes: &Prefixes,
    ) -> Vec<Vec<Bundle>> {
        if self.window.is_some() {
            return vec![Vec::new()];
        }
        let cut = |bundles: &[Bundle], tiles_max| -> Vec<_> {
            let cut = |bundle: &Bundle| bundle.cut(wholes, self.grid.item_queries, tiles_max);
            bundles.iter().flat_map(cut).collect()
        };
        let unbounded = unbounded_bundles(&self.candidates(wholes, prefixes));
        let saved: usize = cut(&unbounded, usize::MAX).iter().map(Bundle::saved_tiles).sum();
        let fair_share = self.fair_share(total - saved);
        let held_to =
            |shares| cut(&unbounded, BUNDLE_TILES_MIN.max((shares * fair_share) as usize));
        let mut bundlings = Vec::from(BUNDLE_SHARES.map(held_to));
        bundlings.dedup();
        bundlings
    }

    /// In the order of their pages.
    fn candidates(&self, wholes: &[Whole], prefixes: &Prefixes) -> Vec<Candidate> {
        let can_share = |(_, whole): &(usize, &Whole)| {
            let has_whole_tokens = [whole.item.first_query as usize, whole.queries()]
                .iter()
                .all(|queries| queries.is_multiple_of(self.group()));
            has_whole_tokens
                && !whole.strand.is_two_way
                && whole.queries() <= self.grid.item_queries / 2
        };
        let mut sorted: Vec<_> = wholes.iter().enumerate().filter(can_share).collect();
        prefixes.sort(&mut sorted, |(_, whole)| &whole.strand);

        let mut candidates: Vec<Candidate> = Vec::with_capacity(sorted.len());
        let mut room = self.shape.partials_max();
        for (index, whole) in sorted {
            let with = |before: &Candidate| {
                let other = &wholes[before.whole];
                let tiles = prefixes.common_tokens(&other.strand, &whole.strand) / TILE_KEYS;
                // Sharers are split by segment, and each part costs about as much as a tile.
                let is_worth = [other, whole].iter().all(|each| tiles > each.parts(SEGMENT_KEYS));
                let starts_a_run = usize::from(before.tiles == 0);
                let needed =
                    whole.partials(SEGMENT_KEYS) + starts_a_run * other.partials(SEGMENT_KEYS);
                (is_worth && needed <= room).then(|| {
                    room -= needed;
                    tiles
                })
            };
            let tiles = candidates.last().and_then(with).unwrap_or(0);
            candidates.push(Candidate { whole: index, tiles });
        }
        candidates
    }
}

/// For each segment, the runs of neighbours that have most of it in common, whatever their size.
fn unbounded_bundles(candidates: &[Candidate]) -> Vec<Bundle> {
    let tiles_max = candidates.iter().map(|each| each.tiles).max().unwrap_or(0);
    let mut bundles = Vec::new();
    for segment in 0..tiles_max.div_ceil(SEGMENT_TILES) {
        let mut alone: Vec<_> = (0..candidates.len()).collect();
        for tiles in (1..=SEGMENT_TILES).rev() {
            let end = segment * SEGMENT_TILES + tiles;
            let mut still_alone = Vec::new();
            for run in alone.chunk_by(|&a, &b| a + 1 == b && candidates[b].tiles >= end) {
                if let [one] = run {
                    still_alone.push(*one);
                    continue;
                }
                let sharers: Vec<_> = run.iter().map(|&index| candidates[index].whole).collect();
                bundles.push(Bundle { segment, tiles, lead: sharers[0], sharers });
            }
            alone = still_alone;
        }
    }
    bundles
}
