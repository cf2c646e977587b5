//! The pages of one hand-off on the generation worker: which are asked for, and which have landed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use baton_core::PageId;
use baton_proto::v1;
use tokio::task::JoinSet;

use super::hold::Hold;
use super::transport::Transport;
use super::{Failure, Importer};

/// Pages are counted from the request's first. Dropping it stops the fetches, and frees the pages
/// once the last copy has ended.
pub(super) struct PageFetcher {
    importer: Arc<Importer>,
    transport: Arc<dyn Transport>,
    /// `None` for a request that needs no pages.
    hold: Option<Arc<Hold>>,
    /// For the request's pages from `first`; it has the others cached.
    pages: Vec<PageId>,
    first: usize,
    asked: usize,
    /// Every page before this one is here.
    landed: usize,
    /// Ranges that have landed beyond a gap.
    ahead: BTreeMap<usize, usize>,
    fetches: JoinSet<Result<Range<usize>, Failure>>,
    /// The start of the time with fetches under way that is not yet counted.
    since: Instant,
}

impl PageFetcher {
    /// `reserved` has pages for the last of the request's `total`.
    pub fn new(
        importer: Arc<Importer>,
        transport: Arc<dyn Transport>,
        reserved: Option<(Arc<Hold>, Vec<PageId>)>,
        total: usize,
    ) -> Self {
        let (hold, pages) = reserved.unzip();
        let pages = pages.unwrap_or_default();
        let first = total - pages.len();
        Self {
            importer,
            transport,
            hold,
            pages,
            first,
            asked: first,
            landed: first,
            ahead: BTreeMap::new(),
            fetches: JoinSet::new(),
            since: Instant::now(),
        }
    }

    pub fn pages_wanted(&self) -> usize {
        self.pages.len()
    }

    pub fn is_complete(&self) -> bool {
        self.landed == self.first + self.pages.len()
    }

    /// Fills the transport's lanes with pages below `ready`. Each fetch is a task, so that their
    /// decoding spreads over the threads.
    pub fn ask(&mut self, terms: v1::PrefillAccepted, ready: usize) {
        let Some(hold) = &self.hold else { return };
        if self.fetches.is_empty() {
            self.since = Instant::now();
        }
        while self.asked < ready && self.fetches.len() < self.transport.lanes() {
            let (first, transport) = (self.asked, self.transport.clone());
            let count = (ready - first).min(transport.pages_max(terms));
            let into = hold.lend(&self.pages[first - self.first..][..count]);
            let range = v1::PageRange {
                transfer: terms.transfer,
                first: first as u32,
                count: count as u32,
            };
            let fetch =
                async move { transport.fetch(range, into).await.map(|()| first..first + count) };
            self.fetches.spawn(fetch);
            self.asked += count;
        }
    }

    /// Waits for a fetch to end; `None` if there is none.
    pub async fn next(&mut self) -> Option<Result<(), Failure>> {
        let fetched = self.fetches.join_next().await?;
        let fetched = fetched.unwrap_or_else(|_| Err(Failure::Other("a fetch panicked".into())));
        Some(fetched.map(|range| self.take_in(range)))
    }

    fn take_in(&mut self, range: Range<usize>) {
        let bytes = range.len() * self.importer.local.store.layout().page_bytes();
        let seconds = std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64();
        self.importer.metrics.moved(self.transport.name(), bytes, seconds);
        self.ahead.insert(range.start, range.end);
        while let Some(end) = self.ahead.remove(&self.landed) {
            self.landed = end;
        }
    }

    /// Enters the pages up to the first gap into the cache.
    pub fn keep(&self) {
        self.hold.iter().for_each(|hold| hold.land(self.landed));
    }
}
