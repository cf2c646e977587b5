//! The copies between the pool and the [tiers](crate::Tier), which run beside the steps.

use crate::{PageHash, PageId, Tier};

/// A block's name in a tier, and its pages in the pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockPages {
    pub name: PageHash,
    pub pages: Vec<PageId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CopyJob {
    /// Deletes `evicted`, and then stores `blocks`. A tier has one save at a time, which is
    /// answered by [`CopyEvent::Exported`] and then by [`CopyEvent::Saved`].
    Save { tier: Tier, evicted: Vec<PageHash>, blocks: Vec<BlockPages> },
    /// Fills the pages of one sequence's `blocks`, so that it need not compute `tokens`. Each block is
    /// answered by [`CopyEvent::Loaded`].
    Load { tier: Tier, blocks: Vec<BlockPages>, tokens: u32 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CopyEvent {
    /// The save reads the pool no more. Steps may wait for this, so it must not wait for a disk.
    Exported(Tier),
    /// The first `blocks` of the save are stored, and no others. `is_full` says that the next one
    /// failed for want of space.
    Saved { tier: Tier, blocks: usize, is_full: bool },
    /// Nothing writes the block with this first page any more. Unless it is whole, it holds rubbish.
    Loaded { block: PageId, is_whole: bool },
    /// From now on the tier has room for `capacity` pages.
    Resized { tier: Tier, capacity: u64 },
    /// A paused tier is slower than computing, or has hung. It keeps its blocks, but is asked for
    /// none, and nothing waits for its [`Self::Saved`].
    Paused { tier: Tier, is_paused: bool },
}
