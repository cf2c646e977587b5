//! Which page holds each position of a sequence, in one cache group.

use std::ops::Range;

use baton_core::{CacheKind, PAGE_TOKENS, PageId};

#[derive(Clone, Default)]
pub(crate) struct PageTable {
    /// The index of `pages[0]`. A window group may never be given the entries before its window.
    first: usize,
    pages: Vec<PageId>,
}

impl PageTable {
    /// Replaces the entries from `first` on. If that leaves a gap, those before it are forgotten.
    pub fn update(&mut self, first: u32, pages: &[PageId]) {
        let first = first as usize;
        match first.checked_sub(self.first).filter(|&kept| kept <= self.pages.len()) {
            Some(kept) => self.pages.truncate(kept),
            None => *self = Self { first, pages: Vec::new() },
        }
        self.pages.extend(pages);
    }

    /// Checks that it has every page that a row at `positions` writes or attends to.
    pub fn check_covers(&self, kind: CacheKind, positions: Range<u32>) -> Result<(), &'static str> {
        let first_visible = match kind {
            CacheKind::Full => 0,
            CacheKind::Window(window) => (positions.start + 1).saturating_sub(window),
        };
        if self.first > first_visible as usize / PAGE_TOKENS {
            return Err("would have a gap in its page table");
        }
        if positions.end as usize > (self.first + self.pages.len()) * PAGE_TOKENS {
            return Err("has too few pages for its row");
        }
        Ok(())
    }

    pub fn page_of(&self, position: usize) -> PageId {
        self.pages[position / PAGE_TOKENS - self.first]
    }

    pub fn entries(&self, indices: Range<usize>) -> &[PageId] {
        &self.pages[indices.start - self.first..indices.end - self.first]
    }
}
