//! Which rows of a pass belong together.

use std::cmp::Reverse;

use super::Outbox;
use crate::{
    error::Result,
    runtime::{Address, Gpu, Stream, kernels::sequences::Item},
};

/// The queries in an item of short sequences, which are those of one warpgroup.
pub(super) const SHORT_ITEM_QUERIES: usize = 64;
/// The warpgroups of a larger item share each tile of keys.
const LONG_ITEM_QUERIES: usize = 256;
/// The mean length from which that is faster.
const LONG_ROWS_MIN: usize = 1024;

pub struct Sequences {
    items: Outbox,
    rows_max: usize,
    rows: usize,
    item_count: usize,
    item_queries: usize,
}

impl Sequences {
    /// For passes of up to `rows_max` rows, in up to `count_max` sequences.
    pub fn new(gpu: &Gpu, rows_max: usize, count_max: usize) -> Result<Self> {
        let items =
            Outbox::new(gpu, (rows_max / SHORT_ITEM_QUERIES + count_max) * size_of::<Item>())?;
        Ok(Self { items, rows_max, rows: 0, item_count: 0, item_queries: 0 })
    }

    /// Makes sequences of these `lengths` the ones that later launches on `stream` see.
    pub fn send(&mut self, stream: &Stream, lengths: &[usize]) -> Result<()> {
        self.rows = lengths.iter().sum();
        assert!(self.rows <= self.rows_max, "the pass has too many rows");
        let are_long = self.rows >= LONG_ROWS_MIN * lengths.len();
        self.item_queries = if are_long { LONG_ITEM_QUERIES } else { SHORT_ITEM_QUERIES };
        let items = items(lengths, self.item_queries);
        self.item_count = items.len();
        self.items.send(stream, &items)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Where attention's items are, how many there are, and the most queries in each.
    pub(super) fn items(&self) -> (Address, usize, usize) {
        (self.items.address(), self.item_count, self.item_queries)
    }
}

/// Those of the longest sequences come first, so that all multiprocessors end together.
fn items(lengths: &[usize], queries: usize) -> Vec<Item> {
    let (mut items, mut first_row) = (Vec::new(), 0);
    for rows in lengths.iter().map(|&rows| rows as u32) {
        let item = |first_query| Item { first_row, rows, first_query, unused: 0 };
        items.extend((0..rows).step_by(queries).map(item));
        first_row += rows;
    }
    items.sort_by_key(|item| Reverse(item.rows));
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_cover_each_sequence_and_start_with_the_longest() {
        let got =
            items(&[3, 130, 64], 64).into_iter().map(|x| [x.first_row, x.rows, x.first_query]);
        let want = [[3, 130, 0], [3, 130, 64], [3, 130, 128], [133, 64, 0], [0, 3, 0]];
        assert_eq!(Vec::from_iter(got), want);
    }
}
