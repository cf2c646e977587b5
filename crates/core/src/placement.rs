//! A rank's place in its data-parallel group.

use std::ops::Range;

/// Every rank talks to every other, so a group stays small.
pub const RANKS_MAX: u32 = 64;

/// Fixed when an executor is built, since it decides which weights are loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Below `size`.
    pub rank: u32,
    /// One for a worker that is in no group.
    pub size: u32,
    pub expert_parallel: bool,
}

impl Default for Placement {
    fn default() -> Self {
        Self { rank: 0, size: 1, expert_parallel: false }
    }
}

impl Placement {
    pub fn is_grouped(self) -> bool {
        self.size > 1
    }

    /// Whether rows travel to the ranks that hold their experts.
    pub fn shares_experts(self) -> bool {
        self.expert_parallel && self.is_grouped()
    }

    /// The ranks other than this one.
    pub fn peers(self) -> impl Iterator<Item = u32> {
        (0..self.size).filter(move |&rank| rank != self.rank)
    }

    /// The experts that this rank holds, of a layer's `count`.
    pub fn experts(self, count: usize) -> Range<usize> {
        self.experts_of(self.rank, count)
    }

    /// Shares follow each other in rank order and differ by at most one expert, so some are empty
    /// when there are more ranks than experts.
    pub fn experts_of(self, rank: u32, count: usize) -> Range<usize> {
        if !self.shares_experts() {
            return 0..count;
        }
        let start = |rank: u32| (rank as usize * count).div_ceil(self.size as usize);
        start(rank)..start(rank + 1)
    }
}
