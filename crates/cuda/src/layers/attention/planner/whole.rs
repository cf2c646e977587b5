//! An item with all its keys, and the parts into which it can be split.

use std::ops::Range;

use super::{Item, TILE_KEYS};
use crate::step::Strand;

/// What starting and finishing an item costs, in tiles.
const ITEM_COST: usize = 1;

pub fn cost(keys: usize) -> usize {
    keys.div_ceil(TILE_KEYS) + ITEM_COST
}

/// An item that a block takes.
pub struct Task {
    pub item: Item,
    /// How many it reads.
    pub keys: usize,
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
