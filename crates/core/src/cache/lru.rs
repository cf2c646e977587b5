//! Pages in order of last use, with constant-time removal from anywhere.

use crate::PageId;

#[derive(Clone, Copy, Debug)]
struct Link {
    older: u32,
    newer: u32,
}

/// A ring threaded through an array with one link for each page, and a last one that joins the ends.
#[derive(Debug)]
pub(crate) struct Lru {
    links: Vec<Link>,
    ends: u32,
}

impl Lru {
    pub fn new(pages: u32) -> Self {
        let unlinked = Link { older: pages, newer: pages };
        Self { links: vec![unlinked; pages as usize + 1], ends: pages }
    }

    /// `page` must not be in the list.
    pub fn push_newest(&mut self, page: PageId) {
        self.join(self.links[self.ends as usize].older, page.0);
        self.join(page.0, self.ends);
    }

    /// `page` must be in the list.
    pub fn remove(&mut self, page: PageId) {
        let Link { older, newer } = self.links[page.0 as usize];
        self.join(older, newer);
    }

    pub fn oldest_first(&self) -> impl Iterator<Item = PageId> {
        let newer = |&at: &u32| Some(self.links[at as usize].newer);
        let ring = std::iter::successors(newer(&self.ends), newer);
        ring.take_while(|&at| at != self.ends).map(PageId)
    }

    fn join(&mut self, older: u32, newer: u32) {
        self.links[older as usize].newer = newer;
        self.links[newer as usize].older = older;
    }
}
