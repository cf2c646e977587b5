//! An item with all its keys, and the parts into which it can be split.

use std::{iter, ops::Range};

use super::{Item, TILE_KEYS};
use crate::{runtime::kernels::NONE, step::Strand};

/// What starting and finishing an item costs, in tiles.
const ITEM_COST: usize = 1;
/// Items with more queries than this are bound by the tensor cores, and their sums are dear to share.
pub const FEW_QUERIES_MAX: u16 = 32;
/// The queries that `attention_fold.cu` takes together. An item that is split by tile must not have
/// more, since its first query decides where its parts start.
pub const FOLD_QUERIES: u16 = 16;

pub fn cost(keys: usize) -> usize {
    keys.div_ceil(TILE_KEYS) + ITEM_COST
}

/// An item that a block takes.
pub struct Task {
    pub item: Item,
    /// How many it reads.
    pub keys: usize,
}

impl Task {
    /// About how long a block takes over it, in tenths of a tile for which both its warpgroups have queries.
    pub fn time(&self) -> usize {
        let (tile, item) = match self.item.queries {
            ..=8 if self.item.sharer == NONE => (8, 8),
            ..=64 => (8, 20),
            _ if self.item.parts == 0 => (10, 30),
            // Both warpgroups stop to write their sums.
            _ => (10, 40),
        };
        self.keys.div_ceil(TILE_KEYS) * tile + item
    }

    /// The queries of a part, in the runs that are folded together.
    pub fn folds(&self) -> impl Iterator<Item = Item> {
        let item = self.item;
        (0..item.queries).step_by(FOLD_QUERIES.into()).map(move |first| Item {
            first_query: item.first_query + u32::from(first),
            queries: FOLD_QUERIES.min(item.queries - first),
            first_partial: item.first_partial + u32::from(first) * u32::from(item.parts),
            ..item
        })
    }
}

/// An item before any split.
pub struct Whole {
    pub strand: Strand,
    pub item: Item,
    /// The positions that it sees if its row starts as late as it can.
    pub keys: Range<usize>,
}

impl Whole {
    pub fn queries(&self) -> usize {
        self.item.queries.into()
    }

    /// The most parts that its keys can touch. If the row starts earlier, there are no more keys and
    /// they end no later, but a window's may lie across one more boundary.
    pub fn parts(&self, part_keys: usize) -> usize {
        self.keys.end.div_ceil(part_keys).min((self.keys.len() - 1).div_ceil(part_keys) + 1)
    }

    /// The room that the sums of those parts need.
    pub fn partials(&self, part_keys: usize) -> usize {
        self.parts(part_keys) * self.queries()
    }

    pub fn unsplit(&self) -> Task {
        Task { item: self.item, keys: self.keys.len() }
    }

    /// Its parts, of which the first has `lead` times the keys of the others. Only the first can have
    /// more, since they are folded in order.
    pub fn split(&self, part_keys: usize, lead: usize, first_partial: usize) -> Vec<Task> {
        let part = |part| self.part(part, part_keys, first_partial);
        let mut first = part(0);
        first.keys = (0..lead).map(|index| part(index).keys).sum();
        first.item.tiles *= lead as u32;
        let parts = (self.parts(part_keys) - lead + 1) as u16;
        let tasks = iter::once(first).chain((lead..self.parts(part_keys)).map(part));
        let number =
            |(task, part): (Task, u16)| Task { item: Item { part, parts, ..task.item }, ..task };
        tasks.zip(0..).map(number).collect()
    }

    pub fn part(&self, part: usize, part_keys: usize, first_partial: usize) -> Task {
        let start = (self.keys.start / part_keys + part) * part_keys;
        let keys = start.max(self.keys.start)..self.keys.end.min(start + part_keys);
        let tiles = part_keys / TILE_KEYS;
        let item = Item {
            part_tiles: tiles as u16,
            part: part as u16,
            parts: self.parts(part_keys) as u16,
            first_partial: first_partial as u32,
            first_tile: (part * tiles) as u32,
            tiles: tiles as u32,
            ..self.item
        };
        Task { item, keys: keys.len() }
    }
}
