//! What a model's cache groups make a sequence keep, and where it can resume from the cache.
//!
//! Groups of one kind gain and lose their pages together. So above the executor they count as one
//! set, and their pages for the same 16 positions count as one *block*. A recurrent state is a
//! block too.

use super::bisect::largest_below;
use super::snapshots::prompt_snapshot_blocks;
use crate::{BlockKind, CacheKind, PAGE_TOKENS, PageHash};

/// Beside its window, a prompt can count on a chunk as long as that window, up to this many blocks.
const CHUNK_BLOCKS_MAX: usize = 32;
/// A sequence holds the state that it writes, and for a while the snapshot that it reads.
const STATES_HELD_MAX: usize = 2;

/// All the groups of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GroupSet {
    pub kind: CacheKind,
    /// The number of groups, and so of pages in a block.
    pub width: usize,
    /// Whether a running sequence gives up the blocks that leave its window.
    pub slides: bool,
    /// The blocks of the longest run of tokens that no chunk may split.
    pub uncut_blocks: usize,
}

impl GroupSet {
    /// How many earlier blocks the first position of a block attends to; `None` for all of them.
    pub fn reach(self) -> Option<usize> {
        match self.kind {
            CacheKind::Full => None,
            CacheKind::Window(tokens) => Some((tokens.max(2) as usize - 1).div_ceil(PAGE_TOKENS)),
        }
    }

    /// The first block that any position from block `index` on attends to.
    pub fn first_read(self, index: usize) -> usize {
        self.reach().map_or(0, |reach| index.saturating_sub(reach))
    }

    /// The first block that a sequence holds once it has computed all those before `index`.
    pub fn first_held(self, index: usize) -> usize {
        if self.slides { self.first_read(index) } else { 0 }
    }

    /// How many of `blocks` in a row a sequence holds at once. Only a step in flight may hold more.
    pub fn held_of(self, blocks: usize) -> usize {
        match self.reach().filter(|_| self.slides) {
            Some(reach) => {
                blocks.min(reach + 1 + reach.min(CHUNK_BLOCKS_MAX).max(self.uncut_blocks))
            }
            None => blocks,
        }
    }
}

/// A block as the prefix cache knows it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NamedBlock {
    pub name: PageHash,
    pub width: usize,
    /// Whether a running sequence gives it up when it leaves a window.
    pub slides: bool,
}

/// The cache groups of a model. The default is one full group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheGroups {
    sets: Vec<GroupSet>,
    state_pages: usize,
}

impl Default for CacheGroups {
    fn default() -> Self {
        Self::new(&[CacheKind::Full])
    }
}

impl CacheGroups {
    /// `groups` are in the order of [`CacheLayout::groups`](crate::CacheLayout::groups).
    pub fn new(groups: &[CacheKind]) -> Self {
        assert!(!groups.is_empty() && groups.is_sorted(), "{groups:?} are not a layout's groups");
        let set = |same: &[CacheKind]| {
            let kind = same[0];
            GroupSet { kind, width: same.len(), slides: kind != CacheKind::Full, uncut_blocks: 0 }
        };
        Self { sets: groups.chunk_by(|a, b| a == b).map(set).collect(), state_pages: 0 }
    }

    /// Beside its groups, each sequence has a recurrent state of so many `pages`.
    pub fn with_state(self, pages: usize) -> Self {
        Self { state_pages: pages, ..self }
    }

    /// Zero if the model has no recurrent state.
    pub fn state_pages(&self) -> usize {
        self.state_pages
    }

    /// A drafter's model keeps all positions, under the page ids of the first group. So that group
    /// keeps all its pages, even if it has a window.
    pub fn with_drafter(mut self) -> Self {
        self.sets[0].slides = false;
        self
    }

    /// Beside its window, a sequence then has room for a chunk of so many `tokens`.
    pub fn with_uncut_chunks(mut self, tokens: u32) -> Self {
        for set in &mut self.sets {
            set.uncut_blocks = (tokens as usize).div_ceil(PAGE_TOKENS);
        }
        self
    }

    /// Whether no chunk and no cache hit may end inside an image.
    pub(crate) fn keeps_images_whole(&self) -> bool {
        self.sets[0].uncut_blocks > 0
    }

    pub(crate) fn sets(&self) -> &[GroupSet] {
        &self.sets
    }

    /// How many tokens of KV take as much memory as a state.
    pub(crate) fn state_tokens(&self) -> u64 {
        self.tokens_in(self.state_pages as u32)
    }

    /// The number of groups, and so of pages that 16 more positions take.
    pub fn count(&self) -> usize {
        self.sets.iter().map(|set| set.width).sum()
    }

    pub fn has_full(&self) -> bool {
        self.sets[0].kind == CacheKind::Full
    }

    pub fn has_window(&self) -> bool {
        self.sets.iter().any(|set| set.kind != CacheKind::Full)
    }

    /// Whether a sequence can resume after any blocks that the full groups have.
    pub fn resumes_anywhere(&self) -> bool {
        !self.has_window() && self.state_pages == 0
    }

    /// The tokens that a pool of `pages` holds while none has left a window.
    pub fn tokens_in(&self, pages: u32) -> u64 {
        (pages as usize / self.count() * PAGE_TOKENS) as u64
    }

    /// The pages with which a sequence is sure to reach a length of `positions`.
    pub fn pages_needed(&self, positions: usize) -> usize {
        self.kv_pages_needed(positions) + STATES_HELD_MAX * self.state_pages
    }

    /// Those of them that hold keys and values.
    pub(crate) fn kv_pages_needed(&self, positions: usize) -> usize {
        let blocks = positions.div_ceil(PAGE_TOKENS);
        self.sets.iter().map(|set| set.width * set.held_of(blocks)).sum()
    }

    /// The longest context, in whole pages, that `sequences` can all fill at once in a pool of `pages`.
    pub fn longest_context(&self, pages: u32, sequences: u32) -> u32 {
        let share = pages.checked_div(sequences).unwrap_or(0) as usize;
        let fits = |blocks| self.pages_needed(blocks * PAGE_TOKENS) <= share;
        (largest_below(u32::MAX as usize / PAGE_TOKENS + 1, fits) * PAGE_TOKENS) as u32
    }

    /// The most blocks, up to `limit`, after which every window group and the state can resume. The
    /// full groups must have all blocks below `limit`. `is_cached` is asked for a block by its index.
    pub fn longest_hit(
        &self,
        mut limit: usize,
        mut is_cached: impl FnMut(BlockKind, usize) -> bool,
    ) -> usize {
        loop {
            if self.state_pages > 0 {
                let snapshot = (0..limit).rfind(|&index| is_cached(BlockKind::State, index));
                limit = snapshot.map_or(0, |index| index + 1);
            }
            // A missing block rules out every length from there up to the limit.
            let missing = self.sets.iter().find_map(|set| {
                let first = limit.saturating_sub(set.reach()?);
                (first..limit).find(|&index| !is_cached(set.kind.into(), index))
            });
            let Some(missing) = missing else { return limit };
            limit = missing;
        }
    }

    /// The blocks of a prompt of `tokens` that a hand-off brings. A state moves as the prompt's
    /// snapshot, so that both workers have it for the next turn.
    pub fn blocks_handed_off(&self, tokens: usize) -> usize {
        if self.state_pages > 0 { prompt_snapshot_blocks(tokens) } else { tokens / PAGE_TOKENS }
    }

    /// How many pages a sequence reads when it resumes after `blocks` full blocks.
    pub fn pages_to_resume(&self, blocks: usize) -> usize {
        let in_groups = self.sets.iter().map(|set| set.width * (blocks - set.first_read(blocks)));
        in_groups.sum::<usize>() + if blocks > 0 { self.state_pages } else { 0 }
    }

    /// The blocks that have those pages, in the order in which they are computed.
    pub(crate) fn blocks_to_resume(&self, names: &[PageHash]) -> Vec<NamedBlock> {
        let blocks_at = |(index, name): (usize, &PageHash)| {
            let read = self.sets.iter().filter(move |set| index >= set.first_read(names.len()));
            let name = *name;
            read.map(move |&GroupSet { kind, width, slides, .. }| NamedBlock {
                name: name.in_kind(kind),
                width,
                slides,
            })
        };
        let state = names.last().filter(|_| self.state_pages > 0).map(|name| NamedBlock {
            name: name.in_kind(BlockKind::State),
            width: self.state_pages,
            slides: false,
        });
        names.iter().enumerate().flat_map(blocks_at).chain(state).collect()
    }
}
