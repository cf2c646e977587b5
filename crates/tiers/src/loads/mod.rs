//! The order of one tier's loads, and their race against computing. Time is an argument.
//!
//! Loads take turns, a piece each, so a short one never waits for the end of a long one.
//!
//! The tier has some *slack*. Waiting for it uses that up, and each block that it delivers earns the
//! time that computing would have taken. With none left, it is slower than the model or has hung, and
//! its loads are given up. That is safe because a thread must claim a piece before it writes the pool.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use baton_core::{BlockPages, PageId};

/// So it is also the longest that a request waits for a tier that has hung.
pub(crate) const SLACK_MAX: Duration = Duration::from_secs(10);
const SLACK_AT_FIRST: Duration = Duration::from_millis(500);
/// What an idle tier keeps, so that a short load does not wait long if it has hung since.
const SLACK_KEPT_MAX: Duration = Duration::from_secs(1);
/// A load that finds the tier idle may take this long to get going, or else this part of the time
/// that it would save.
const LATENCY: Duration = Duration::from_millis(10);
const LATENCY_PARTS: u32 = 4;

struct Job {
    blocks: VecDeque<BlockPages>,
    earns_per_page: Duration,
}

/// Blocks that one thread loads together.
pub(crate) struct Piece {
    pub blocks: Vec<BlockPages>,
    earns: Duration,
    epoch: u64,
}

pub(crate) struct Loads {
    jobs: VecDeque<Job>,
    /// The first page of each block that is queued, or in a piece that has not been claimed.
    unclaimed: BTreeSet<PageId>,
    /// Counts the times that loads were given up.
    epoch: u64,
    slack: Duration,
    charged_until: Instant,
}

impl Loads {
    pub fn new(now: Instant) -> Self {
        let (jobs, unclaimed) = Default::default();
        Self { jobs, unclaimed, epoch: 0, slack: SLACK_AT_FIRST, charged_until: now }
    }

    /// `saves` is the time that computing `blocks` would take.
    pub fn push(&mut self, blocks: Vec<BlockPages>, saves: Duration, now: Instant) {
        self.charge(now);
        if self.unclaimed.is_empty() {
            let kept = (self.slack + LATENCY).min(SLACK_KEPT_MAX);
            self.slack = kept.max(saves / LATENCY_PARTS).min(SLACK_MAX);
        }
        self.unclaimed.extend(blocks.iter().map(|block| block.pages[0]));
        let pages: usize = blocks.iter().map(|block| block.pages.len()).sum();
        self.jobs.push_back(Job { blocks: blocks.into(), earns_per_page: saves / pages as u32 });
    }

    /// Takes blocks of one load until they have `pages_min`.
    pub fn next(&mut self, pages_min: usize) -> Option<Piece> {
        let (mut job, mut blocks, mut pages) = (self.jobs.pop_front()?, Vec::new(), 0);
        while pages < pages_min
            && let Some(block) = job.blocks.pop_front()
        {
            pages += block.pages.len();
            blocks.push(block);
        }
        let earns = job.earns_per_page * pages as u32;
        self.jobs.extend((!job.blocks.is_empty()).then_some(job));
        Some(Piece { blocks, earns, epoch: self.epoch })
    }

    /// If this is true, the caller may write the piece's pages, and must answer for its blocks.
    /// Otherwise they have been given up, and the pages may be another request's by now.
    pub fn claim(&mut self, piece: &Piece, now: Instant) -> bool {
        if piece.epoch != self.epoch {
            return false;
        }
        self.charge(now);
        if !self.slack.is_zero() {
            self.slack = (self.slack + piece.earns).min(SLACK_MAX);
        }
        piece.blocks.iter().for_each(|block| _ = self.unclaimed.remove(&block.pages[0]));
        true
    }

    /// Returns the first pages of the blocks that it gives up.
    pub fn give_up_if_late(&mut self, now: Instant) -> BTreeSet<PageId> {
        self.charge(now);
        if !self.slack.is_zero() || self.unclaimed.is_empty() {
            return BTreeSet::new();
        }
        mem::replace(self, Self { epoch: self.epoch + 1, ..Self::new(now) }).unclaimed
    }

    fn charge(&mut self, now: Instant) {
        let since = mem::replace(&mut self.charged_until, now);
        if !self.unclaimed.is_empty() {
            self.slack = self.slack.saturating_sub(now - since);
        }
    }
}

#[cfg(test)]
mod tests;
