//! The cached rows that one token can see, and their products with its queries.

use std::iter;

use baton_core::{PAGE_TOKENS, PageId};

use crate::{
    batch::Batch,
    kv::KvCache,
    page_table::PageTable,
    simd::{Isa, LANES, Lanes, Rows, Sums},
};

/// Rows that are widened at a time. They stay in the second-level cache.
pub(super) const TILE_ROWS: usize = 48;

/// The positions up to a token's own. The nodes of a tree lie side by side in the cache, so a node
/// finds its ancestors at other places than their positions.
pub(super) struct Context<'a> {
    table: &'a PageTable,
    /// The positions before this one are stored at their own places.
    plain: usize,
    /// The place of each later position, counted from `plain`.
    path: Vec<u32>,
}

/// What [`Context::score`] keeps from call to call, only to save allocating it.
#[derive(Default)]
pub(super) struct ScoreScratch {
    /// For each sixteen heads, their values in each dimension.
    panels: Vec<Lanes<f32>>,
    rows: Vec<f32>,
    sums: Vec<Sums>,
}

impl<'a> Context<'a> {
    pub fn of_each_token(batch: &Batch<'a>) -> Vec<Self> {
        // Layers that all keep every page make one cache group.
        let mut contexts: Vec<_> = (batch.sequences.iter())
            .flat_map(|x| x.positions().map(|position| (&x.tables[0], position)))
            .map(|(table, position)| Self { table, plain: position + 1, path: Vec::new() })
            .collect();
        for fork in &batch.forks {
            let root = &batch.sequences[fork.runs.start];
            for (context, node) in contexts[root.tokens.start..].iter_mut().zip(0..fork.tree.len())
            {
                (context.plain, context.path) = (root.start, fork.tree.path_to(node as u32));
            }
        }
        contexts
    }

    /// The number of positions, of which the token's own is the last.
    pub fn len(&self) -> usize {
        self.plain + self.path.len()
    }

    fn locate(&self, position: usize) -> (PageId, usize) {
        let in_tree = position.checked_sub(self.plain);
        let place = in_tree.map_or(position, |depth| self.plain + self.path[depth] as usize);
        (self.table.page_of(place), place % PAGE_TOKENS)
    }

    /// Stores the token's own row.
    pub fn write(&self, kv: &mut KvCache, layer: usize, row: &[f32]) {
        kv.write_row(layer, self.locate(self.len() - 1), row);
    }

    /// Fills `row` with the start of the one at `position`.
    pub fn read(&self, kv: &KvCache, layer: usize, position: u32, row: &mut [f32]) {
        kv.read_row(layer, self.locate(position as usize), row);
    }

    /// Makes `scores` a row for each of `queries`, of its products with the rows at `positions`.
    pub fn score(
        &self,
        (isa, kv, layer): (Isa, &KvCache, usize),
        queries: Rows,
        positions: &[u32],
        ScoreScratch { panels, rows, sums }: &mut ScoreScratch,
        scores: &mut Vec<f32>,
    ) {
        let (width, heads) = (queries.stride, queries.values.len() / queries.stride);
        panels.clear();
        panels.resize(heads.next_multiple_of(2 * LANES) / LANES * width, [0.0; LANES]);
        for (head, query) in queries.values.chunks(width).enumerate() {
            for (lanes, &value) in panels[head / LANES * width..].iter_mut().zip(query) {
                lanes[head % LANES] = value;
            }
        }
        scores.resize(heads * positions.len(), 0.0);
        rows.resize(TILE_ROWS * width, 0.0);
        for (first, tile) in (0..).step_by(TILE_ROWS).zip(positions.chunks(TILE_ROWS)) {
            for (&position, row) in tile.iter().zip(rows.chunks_mut(width)) {
                self.read(kv, layer, position, row);
            }
            sums.resize(tile.len(), Sums::default());
            let of_each_pair = scores.chunks_mut(2 * LANES * positions.len());
            for (pair, scores) in panels.chunks(2 * width).zip(of_each_pair) {
                let pair = iter::once([&pair[..width], &pair[width..]]);
                isa.product(Rows { values: rows, stride: width }, pair, sums);
                for (lane, scores) in scores.chunks_mut(positions.len()).enumerate() {
                    for (score, sums) in scores[first..].iter_mut().zip(&*sums) {
                        *score = sums.as_flattened()[lane];
                    }
                }
            }
        }
    }
}
