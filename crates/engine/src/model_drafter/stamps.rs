//! What each page of the drafter's pool holds. Only the drafter writes there, so a stamp stays true
//! whoever has the page since.

use baton_core::{PageHash, PageId};

/// For each page that is full, with every token at its real position, the name of those tokens.
#[derive(Default)]
pub(super) struct Stamps(Vec<Option<PageHash>>);

impl Stamps {
    pub fn get(&self, page: PageId) -> Option<PageHash> {
        self.0.get(page.0 as usize).copied().flatten()
    }

    pub fn set(&mut self, page: PageId, stamp: Option<PageHash>) {
        let index = page.0 as usize;
        self.0.resize(self.0.len().max(index + 1), None);
        self.0[index] = stamp;
    }
}
