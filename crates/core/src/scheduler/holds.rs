//! Pages that are held for a hand-off, outside any sequence.
//!
//! Both directions go through the prefix cache. An export pins its request's pages as they enter
//! the cache. An import fills fresh pages and enters them there, for its request to find.
//! Only what the request reads when it resumes is held: the blocks of full groups, the last window
//! of the others, and a state. Pages are counted in the order of their positions, and then of their
//! groups, with the state last.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::DecodeFirstScheduler;
use super::sequence::Turn;
use crate::cache::{KvPool, NamedBlock, Reuse};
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
    wanted: Vec<NamedBlock>,
    /// For a prefix of `wanted`.
    blocks: Vec<PageId>,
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
    pub fn blocks(&self) -> impl Iterator<Item = PageId> {
        self.by_request.values().flat_map(|hold| &hold.blocks).chain(&self.orphaned).copied()
    }

    pub fn orphaned(&self) -> &BTreeSet<PageId> {
        &self.orphaned
    }

    pub fn has_news(&self) -> bool {
        !self.unreported.is_empty()
    }

    /// Must follow each commit before anything is allocated, since the pages of a request that has
    /// ended are evictable by then.
    pub fn pin_exports(&mut self, pool: &mut KvPool) {
        let holds = self.by_request.iter_mut();
        for (&id, hold) in holds.filter(|(_, hold)| hold.purpose == Purpose::Export) {
            let blocks = cached(pool, &hold.wanted[hold.blocks.len()..]);
            if !blocks.is_empty() {
                blocks.iter().for_each(|&block| pool.share(block));
                hold.blocks.extend(&blocks);
                self.unreported.push(PinnedPages { id, pages: pages_of(pool, &blocks) });
            }
        }
    }

    /// Outlives `pool`. The next pool must claim the orphaned pages, so that nothing uses them.
    pub fn into_orphans(mut self, pool: &KvPool) -> Self {
        for hold in self.by_request.values_mut() {
            hold.purpose = Purpose::Orphan;
            self.orphaned.extend(pages_of(pool, &mem::take(&mut hold.blocks)));
        }
        Self { unreported: Vec::new(), turned_away: None, ..self }
    }
}

fn cached(pool: &KvPool, wanted: &[NamedBlock]) -> Vec<PageId> {
    wanted.iter().map_while(|block| pool.find(&block.name)).collect()
}

fn pages_of(pool: &KvPool, blocks: &[PageId]) -> Vec<PageId> {
    blocks.iter().flat_map(|&block| pool.pages(block)).collect()
}

/// A hold is known by the id of its request, which may be submitted before it or after. `names` are
/// those of its [blocks that are handed off](crate::CacheGroups::blocks_handed_off). Every hold
/// lasts until [`Self::release_hold`].
impl DecodeFirstScheduler {
    /// [`Self::take_pinned`] reports the pages in order, from the first.
    pub fn begin_export(&mut self, id: RequestId, names: &[PageHash]) {
        let wanted = self.groups.blocks_to_resume(names);
        self.hold(id, Hold { purpose: Purpose::Export, wanted, blocks: Vec::new() });
        self.holds.pin_exports(&mut self.pool);
    }

    /// Returns the pages to fill, which are all from the first that is not cached, or `None` if they
    /// would come out of what running and waiting requests need. No step touches them.
    pub fn begin_import(&mut self, id: RequestId, names: &[PageHash]) -> Option<Vec<PageId>> {
        let wanted = self.groups.blocks_to_resume(names);
        let mut blocks = cached(&self.pool, &wanted);
        let is_free =
            |&(&block, named): &(_, &NamedBlock)| !named.slides && self.pool.is_held(block);
        let free = blocks.iter().zip(&wanted).filter(is_free);
        let at_no_cost: usize = free.map(|(_, named)| named.width).sum();
        let needed = if self.config.reserve_kv {
            let context = (self.config.max_model_len as usize).max(names.len() * PAGE_TOKENS);
            self.promised() + self.groups.pages_needed(context)
        } else {
            // The request's next token needs a block beyond its full ones.
            let own = self.groups.pages_needed(names.len() * PAGE_TOKENS + 1);
            self.slots.growing() * self.groups.count() + own
        };
        if needed + self.pages_awaited() > self.pool.available() + at_no_cost {
            return None;
        }
        blocks.iter().for_each(|&block| self.pool.share(block));
        let allocate = |named: &NamedBlock| self.pool.allocate(named.width);
        let fresh = wanted[blocks.len()..].iter().map(allocate).collect::<Option<Vec<_>>>();
        let fresh = fresh.expect("the pool has the pages that it counted");
        blocks.extend(&fresh);
        self.hold(id, Hold { purpose: Purpose::Import, wanted, blocks });
        Some(pages_of(&self.pool, &fresh))
    }

    /// The most pages that the waiting requests take when they are admitted.
    fn pages_awaited(&self) -> usize {
        let backlog = self.queue.backlog();
        let requests = backlog.requests as usize;
        let blocks = backlog.tokens as usize / PAGE_TOKENS + requests;
        let sets = self.groups.sets().iter();
        let in_groups = sets.map(|set| set.width * blocks.min(requests * set.held_of(blocks)));
        in_groups.sum::<usize>() + requests * self.groups.state_pages()
    }

    fn hold(&mut self, id: RequestId, hold: Hold) {
        assert!(self.holds.by_request.insert(id, hold).is_none(), "{id:?} has a hold");
    }

    /// Enters the whole blocks among the first `count` of an import's pages, cached ones included,
    /// into the cache. Nothing may write them from now on.
    pub fn land(&mut self, id: RequestId, mut count: usize) {
        let Some(Hold { purpose: Purpose::Import, wanted, blocks }) =
            self.holds.by_request.get(&id)
        else {
            return;
        };
        for (&block, named) in blocks.iter().zip(wanted) {
            let Some(left) = count.checked_sub(named.width) else { break };
            count = left;
            self.pool.publish(block, named.name, Reuse::Likely);
        }
    }

    /// No copy may touch the hold's pages any more.
    pub fn release_hold(&mut self, id: RequestId) {
        let Self { holds, pool, .. } = self;
        let Some(hold) = holds.by_request.remove(&id) else { return };
        let mut release = |block| pool.release(block, Reuse::Likely);
        hold.blocks.into_iter().rev().for_each(&mut release);
        holds.unreported.retain(|pinned| pinned.id != id);
        if holds.by_request.values().all(|hold| hold.purpose != Purpose::Orphan) {
            mem::take(&mut holds.orphaned).into_iter().for_each(release);
        }
    }

    /// What exports have pinned since the last call.
    pub fn take_pinned(&mut self) -> Vec<PinnedPages> {
        mem::take(&mut self.holds.unreported)
    }

    /// What the running sequences may yet take. It is less than their shares of the pool, or a prompt
    /// could wait for ever for the pages that its own export pins.
    pub(super) fn promised(&self) -> usize {
        self.slots.iter().map(|(_, sequence)| sequence.pages_to_come()).sum()
    }

    /// Under `reserve_kv`, the pages that admitting `turn` must leave. Without holds, the slots'
    /// shares of the pool see to that.
    pub(super) fn kept_beside_holds(&mut self, turn: Turn) -> usize {
        if self.holds.by_request.is_empty() {
            return 0;
        }
        let newcomer = self.queue.get_mut(turn);
        let at_once = self.groups.kv_pages_needed(newcomer.prefill_left() as usize);
        let later = newcomer.pages_to_come().saturating_sub(at_once);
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
