//! What one gateway knows of one worker.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use baton_core::{
    AdapterDigest, Backlog, BlockKind, CacheGroups, CacheKind, PageChanges, PageHash, QueueFull,
    Request, SchedulerConfig,
};

use crate::{AffinityKey, Role};

/// Names one link to a worker. A worker that comes back gets another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub(crate) u64);

/// What is fixed for as long as a link lives.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The same at every gateway, which is how they agree on where a key belongs.
    pub name: String,
    pub model: String,
    pub fingerprint: String,
    pub numerics_class: String,
    pub limits: SchedulerConfig,
    pub cache_groups: CacheGroups,
    /// Set if the worker takes images.
    pub images: Option<ImageProfile>,
}

/// How a worker takes images.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageProfile {
    /// Equal for workers to which an image means the same.
    pub processor: String,
    /// In one request.
    pub max_images: usize,
}

impl Profile {
    /// Whether it takes the images of `request`, which were prepared with `processor`.
    pub(crate) fn takes_images(&self, request: &Request, processor: &str) -> bool {
        let takes =
            |it: &ImageProfile| it.processor == processor && request.images.len() <= it.max_images;
        request.images.is_empty() || self.images.as_ref().is_some_and(takes)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WorkerState {
    #[default]
    Ready,
    /// It takes no requests, and wants to be rid of those that it has.
    Draining,
    /// Its step loop is stuck.
    Stalled,
    /// It is about to pause, and takes only answers that are under way.
    Finishing,
    /// An admin keeps it from taking requests for a while.
    Paused,
}

impl WorkerState {
    /// Whether new requests may wait for it.
    pub fn is_pausing(self) -> bool {
        matches!(self, Self::Finishing | Self::Paused)
    }
}

/// What a worker says of itself with each step.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub state: WorkerState,
    pub running: u32,
    pub waiting: Backlog,
    pub pages: PageChanges,
}

/// A worker, with whatever the router's owner attaches to it.
#[derive(Debug)]
pub struct Worker<T> {
    pub attached: T,
    pub(crate) id: WorkerId,
    pub(crate) profile: Profile,
    pub(crate) role: Role,
    pub(crate) key: AffinityKey,
    pub(crate) state: WorkerState,
    running: u32,
    waiting: Backlog,
    cached: HashSet<u64>,
    pub(crate) adapters: HashSet<AdapterDigest>,
    /// Tickets for this worker.
    pub(crate) tickets: u32,
    /// Those of them that its reports do not count yet.
    pub(crate) unanswered: Backlog,
    /// Uncached tokens of those that have had no token from it.
    pub(crate) prefill_tokens: u64,
    /// Their pages, which it is about to have, and how many tickets have each.
    expected: HashMap<u64, u32>,
    /// Tickets of requests that are to be alone.
    pub(crate) suspects: u32,
    /// The router's count of placements when it last sent this worker a prompt that it lacked.
    pub(crate) last_miss: u64,
}

impl<T> Worker<T> {
    pub(crate) fn new(id: WorkerId, profile: Profile, role: Role, attached: T) -> Self {
        Self {
            attached,
            id,
            key: AffinityKey::new(&profile.name),
            profile,
            role,
            state: WorkerState::Ready,
            running: 0,
            waiting: Backlog::default(),
            cached: HashSet::new(),
            adapters: HashSet::new(),
            tickets: 0,
            unanswered: Backlog::default(),
            prefill_tokens: 0,
            expected: HashMap::new(),
            suspects: 0,
            last_miss: 0,
        }
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn state(&self) -> WorkerState {
        self.state
    }

    /// Requests that this router has placed on it and not yet released.
    pub fn tickets(&self) -> u32 {
        self.tickets
    }

    pub fn cached_pages(&self) -> usize {
        self.cached.len()
    }

    pub(crate) fn apply(&mut self, report: Report) {
        (self.state, self.running, self.waiting) = (report.state, report.running, report.waiting);
        for page in &report.pages.lost {
            self.cached.remove(page);
        }
        self.cached.extend(report.pages.gained);
    }

    pub(crate) fn has_adapter_of(&self, request: &Request) -> bool {
        request.adapter.as_ref().is_none_or(|adapter| self.adapters.contains(&adapter.digest))
    }

    /// Of every gateway, those under way from this one included.
    pub(crate) fn requests(&self) -> u32 {
        self.running.saturating_add(self.waiting.requests).saturating_add(self.unanswered.requests)
    }

    /// Prompt tokens that it has yet to compute: those that it reports as waiting, or those that
    /// this router has placed, whichever are more.
    pub(crate) fn tokens_ahead(&self) -> u64 {
        self.waiting.tokens.max(self.prefill_tokens)
    }

    /// What the worker itself would say, as far as is known here.
    pub(crate) fn check_room(&self, request: &Request) -> Result<(), QueueFull> {
        let backlog = Backlog {
            requests: self.waiting.requests + self.unanswered.requests,
            tokens: self.waiting.tokens + self.unanswered.tokens,
        };
        self.profile.limits.check_room(backlog, request)
    }

    /// After how many of a sequence's pages it could resume, from what it has or is about to have.
    pub(crate) fn pages_known(&self, pages: &[u64]) -> usize {
        self.hit(pages, |kind, page| self.has(kind, page) || self.expected.contains_key(&page))
    }

    /// The same, from what it has already.
    pub(crate) fn pages_cached(&self, pages: &[u64]) -> usize {
        self.hit(pages, |kind, page| self.has(kind, page))
    }

    fn has(&self, kind: BlockKind, page: u64) -> bool {
        self.cached.contains(&PageHash::prefix_in_kind(page, kind))
    }

    /// A cache evicts a full group's page before those that lead to it, so such a group has a prefix.
    fn hit(&self, pages: &[u64], has: impl Fn(BlockKind, u64) -> bool) -> usize {
        let groups = &self.profile.cache_groups;
        let in_full_groups = |&page: &u64| !groups.has_full() || has(CacheKind::Full.into(), page);
        if !pages.first().is_some_and(in_full_groups) {
            return 0;
        }
        groups.longest_hit(pages.partition_point(in_full_groups), |kind, at| has(kind, pages[at]))
    }

    pub(crate) fn expect(&mut self, pages: &[u64]) {
        pages.iter().for_each(|&page| *self.expected.entry(page).or_default() += 1);
    }

    pub(crate) fn stop_expecting(&mut self, pages: &[u64]) {
        for &page in pages {
            if let Entry::Occupied(mut tickets) = self.expected.entry(page) {
                *tickets.get_mut() -= 1;
                if *tickets.get() == 0 {
                    tickets.remove();
                }
            }
        }
    }

    /// Whether every ticket has been released, and none has left a count behind.
    pub fn is_settled(&self) -> bool {
        (self.tickets, self.suspects, self.prefill_tokens) == (0, 0, 0)
            && self.unanswered == Backlog::default()
            && self.expected.is_empty()
    }
}
