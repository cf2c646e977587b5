//! LoRA adapters: the slots that hold them, the rows that have each, and what they add to a matmul.
//!
//! Each row's update is summed by itself, in an order that only the matmul's inputs decide. So its bits
//! depend neither on the other rows nor on which outputs a shard has. Nothing here outlasts a sleep.

mod image;
mod site;
mod slots;
mod tiles;

use std::sync::{Arc, OnceLock};

use baton_core::AdapterLimits;

use self::image::Layout;
#[cfg(test)]
pub use self::site::sources;
pub use self::{
    image::slot_bytes,
    site::{Copies, Site, Strided},
    slots::Adapters,
    tiles::{ExpertTiles, Tiles},
};
use crate::{
    runtime::{Buffer, Region, Scratch},
    step::Limits,
};

/// The memory of all slots, which is allocated once every site is known.
struct SlotMemory {
    buffer: Buffer,
    slot_bytes: usize,
}

/// Collects the matmuls that adapters may change, while a network is built.
pub struct Sites {
    limits: AdapterLimits,
    layout: Layout,
    memory: Arc<OnceLock<SlotMemory>>,
    /// The tiles of all of a step's tokens, and of those that logits follow.
    lists: [Region; 2],
}

impl Sites {
    pub fn new(limits: AdapterLimits, step: &Limits, scratch: &mut Scratch) -> Self {
        let mut list = |name, rows| scratch.activations(name, tiles::list_bytes(rows, limits));
        let lists = [list("adapter tiles", step.tokens), list("narrowed tiles", step.logits)];
        Self { limits, layout: Layout::new(limits.max_rank), memory: Arc::default(), lists }
    }
}
