//! Which rows of a pass belong together.

use std::cmp::Reverse;

use super::Outbox;
use crate::{
    error::Result,
    runtime::{Address, Gpu, Stream, kernels::sequences::Item},
};

/// The queries of one warpgroup.
const WARPGROUP_QUERIES: usize = 64;
/// From this mean length, a block of attention has two warpgroups. They share each tile of keys,
/// but the second is often idle in short sequences.
const LONG_ROWS_MIN: usize = 256;

pub struct Sequences {
    items: Outbox,
    rows_max: usize,
    rows: usize,
    item_count: usize,
    warpgroups: usize,
}

impl Sequences {
    /// For passes of up to `rows_max` rows, in up to `count_max` sequences.
    pub fn new(gpu: &Gpu, rows_max: usize, count_max: usize) -> Result<Self> {
        let items =
            Outbox::new(gpu, (rows_max / WARPGROUP_QUERIES + count_max) * size_of::<Item>())?;
        Ok(Self { items, rows_max, rows: 0, item_count: 0, warpgroups: 1 })
    }

    /// Makes sequences of these `lengths` the ones that later launches on `stream` see.
    pub fn send(&mut self, stream: &Stream, lengths: &[usize]) -> Result<()> {
        self.rows = lengths.iter().sum();
        assert!(self.rows <= self.rows_max, "the pass has too many rows");
        self.warpgroups = if self.rows >= LONG_ROWS_MIN * lengths.len() { 2 } else { 1 };
        let items = items(lengths, self.warpgroups * WARPGROUP_QUERIES);
        self.item_count = items.len();
        self.items.send(stream, &items)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Where attention's items are, how many there are, and the warpgroups that each takes.
    pub(super) fn items(&self) -> (Address, usize, usize) {
        (self.items.address(), self.item_count, self.warpgroups)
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
