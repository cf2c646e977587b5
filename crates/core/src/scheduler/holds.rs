//! Pages that are held for a hand-off, outside any sequence.
//!
//! Both directions go through the prefix cache. An export pins its request's pages as they enter
//! the cache. An import fills fresh pages and enters them there, for its request to find.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::DecodeFirstScheduler;
use super::pages::pages_for;
use super::queue::Turn;
use crate::cache::KvPool;
use crate::{PAGE_TOKENS, PageHash, PageId, RequestId};

/// The next pages of an export. They are computed, and stay as they are until its hold is released.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PinnedPages {
    pub id: RequestId,
    pub pages: Vec<PageId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    Export,
    Import,
    /// The scheduler has been cleared since, but a copy may still be under way.
    Orphan,
}

#[derive(Debug)]
struct Hold {
    purpose: Purpose,
    names: Vec<PageHash>,
    /// For a prefix of `names`.
    pages: Vec<PageId>,
}

#[derive(Debug, Default)]
pub(super) struct Holds {
    by_request: BTreeMap<RequestId, Hold>,
    unreported: Vec<PinnedPages>,
    /// The pages of all orphans, once each, until the last of them is released.
    orphaned: BTreeSet<PageId>,
    /// The request that was last turned away while nothing ran, and the pages available then.
    turned_away: Option<(Turn, usize)>,
}

impl Holds {
    pub fn pages(&self) -> impl Iterator<Item = &PageId> {
        self.by_request.values().flat_map(|hold| &hold.pages).chain(&self.orphaned)
    }

    pub fn has_news(&self) -> bool {
        !self.unreported.is_empty()
    }

    /// Must follow each commit before anything is allocated, since the pages of a request that has
    /// ended are evictable by then.
    pub fn pin_exports(&mut self, pool: &mut KvPool) {
        let holds = self.by_request.iter_mut();
        for (&id, hold) in holds.filter(|(_, hold)| hold.purpose == Purpose::Export) {
            let pages = cached(pool, &hold.names[hold.pages.len()..]);
            if !pages.is_empty() {
                pages.iter().for_each(|&page| pool.share(page));
                hold.pages.extend(&pages);
                self.unreported.push(PinnedPages { id, pages });
            }
        }
    }

    /// Carries the held pages over into a new `pool`, where nothing may use them and none is cached.
    pub fn into_orphans(mut self, pool: &mut KvPool) -> Self {
        for hold in self.by_request.values_mut() {
            hold.purpose = Purpose::Orphan;
            self.orphaned.extend(hold.pages.drain(..));
        }
        pool.claim(&self.orphaned);
        Self { unreported: Vec::new(), turned_away: None, ..self }
    }
}

fn cached(pool: &KvPool, names: &[PageHash]) -> Vec<PageId> {
    names.iter().map_while(|name| pool.find(name)).collect()
}

/// A hold is known by the id of its request, which may be submitted before it or after. `names` are
/// those of the request's full pages. Every hold lasts until [`Self::release_hold`].
impl DecodeFirstScheduler {
    /// [`Self::take_pinned`] reports the pages in order, from the first.
    pub fn begin_export(&mut self, id: RequestId, names: Vec<PageHash>) {
        self.hold(id, Hold { purpose: Purpose::Export, names, pages: Vec::new() });
        self.holds.pin_exports(&mut self.pool);
    }

    /// Returns the pages to fill, one for each name after the cached ones, or `None` if they would
    /// come out of what running and waiting requests need. No step touches them.
    pub fn begin_import(&mut self, id: RequestId, names: Vec<PageHash>) -> Option<Vec<PageId>> {
        let mut pages = cached(&self.pool, &names);
        let at_no_cost = pages.iter().filter(|&&page| self.pool.is_held(page)).count();
        let backlog = self.queue.backlog();
        let waiting = backlog.tokens as usize / PAGE_TOKENS + backlog.requests as usize;
        let kept = if self.config.reserve_kv {
            self.promised() + pages_for(self.config.max_model_len).saturating_sub(names.len())
        } else {
            // The request's next token needs a page beyond its full ones.
            self.slots.growing() + 1
        };
        if names.len() - at_no_cost + waiting + kept > self.pool.available() {
            return None;
        }
        pages.iter().for_each(|&page| self.pool.share(page));
        let allocate = |_| self.pool.allocate().expect("the pool has the pages that it counted");
        let fresh: Vec<_> = (pages.len()..names.len()).map(allocate).collect();
        pages.extend(&fresh);
        self.hold(id, Hold { purpose: Purpose::Import, names, pages });
        Some(fresh)
    }

    fn hold(&mut self, id: RequestId, hold: Hold) {
        assert!(self.holds.by_request.insert(id, hold).is_none(), "{id:?} has a hold");
    }

    /// Enters the first `count` of an import's pages, cached ones included, into the cache. Nothing
    /// may write them from now on.
    pub fn land(&mut self, id: RequestId, count: usize) {
        let Some(Hold { purpose: Purpose::Import, names, pages }) = self.holds.by_request.get(&id)
        else {
            return;
        };
        pages
            .iter()
            .zip(names)
            .take(count)
            .for_each(|(&page, &name)| self.pool.publish(page, name));
    }

    /// No copy may touch the hold's pages any more.
    pub fn release_hold(&mut self, id: RequestId) {
        let Self { holds, pool, .. } = self;
        let Some(hold) = holds.by_request.remove(&id) else { return };
        hold.pages.into_iter().rev().for_each(|page| pool.release(page));
        holds.unreported.retain(|pinned| pinned.id != id);
        if holds.by_request.values().all(|hold| hold.purpose != Purpose::Orphan) {
            mem::take(&mut holds.orphaned).into_iter().for_each(|page| pool.release(page));
        }
    }

    /// What exports have pinned since the last call.
    pub fn take_pinned(&mut self) -> Vec<PinnedPages> {
        mem::take(&mut self.holds.unreported)
    }

    /// What the running sequences may yet take. It is less than their shares of the pool, or a prompt
    /// could wait for ever for the pages that its own export pins.
    fn promised(&self) -> usize {
        self.slots.iter().map(|(_, sequence)| sequence.pages_to_come()).sum()
    }

    /// Under `reserve_kv`, the pages that admitting `turn` must leave. Without holds, the slots'
    /// shares of the pool see to that.
    pub(super) fn kept_beside_holds(&mut self, turn: Turn) -> usize {
        if self.holds.by_request.is_empty() {
            return 0;
        }
        let newcomer = self.queue.get_mut(turn);
        let later = newcomer.pages_to_come().saturating_sub(pages_for(newcomer.prefill_left()));
        self.promised() + later
    }

    pub(super) fn note_turned_away(&mut self, turn: Turn) {
        let nothing_runs = self.slots.order().is_empty();
        self.holds.turned_away = nothing_runs.then(|| (turn, self.pool.available()));
    }

    /// Whether nothing runs, and the next request in turn lacks pages that holds have.
    pub(super) fn waits_for_holds(&self) -> bool {
        let now = || self.queue.first().map(|turn| (turn, self.pool.available()));
        !self.holds.by_request.is_empty()
            && self.slots.order().is_empty()
            && self.holds.turned_away.is_some_and(|then| Some(then) == now())
    }
}
