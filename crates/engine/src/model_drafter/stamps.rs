//! What each page of the drafter's pool holds. Only the drafter writes there, so a stamp stays true
//! whoever has the page since.

use baton_core::{CacheKey, PAGE_TOKENS, PageHash, PageId, TokenId};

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

/// The names of one sequence's pages: the root, then as many as have been needed.
pub(super) struct Names(Vec<PageHash>);

impl Names {
    pub fn new(key: CacheKey) -> Self {
        Self(vec![PageHash::root("drafter", key)])
    }

    /// `tokens` must fill page `index`.
    pub fn get(&mut self, tokens: &[TokenId], index: usize) -> PageHash {
        let (pages, _) = tokens.as_chunks::<PAGE_TOKENS>();
        while self.0.len() <= index + 1 {
            let known = self.0.len() - 1;
            self.0.push(self.0[known].child(&pages[known]));
        }
        self.0[index + 1]
    }
}
