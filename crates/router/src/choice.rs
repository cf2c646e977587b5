//! The choice among workers that could all take a request.

use baton_core::{PAGE_TOKENS, PageHash, Request, page_names};

use crate::{AffinityKey, Worker, WorkerId};

/// A key leaves its worker when that has this many times its share of the requests...
const LOAD_FACTOR: f64 = 1.25;
/// ...and this many more, so that chance does not scatter the keys of a quiet cluster.
const LOAD_SLACK: u32 = 8;
/// What each request on a worker costs a newcomer, in prompt tokens to compute.
const RUNNING_COST: u64 = 32;
/// The same, on top, for each request that it would have to queue behind.
const QUEUED_COST: u64 = 256;
/// A cached prefix counts from one part in this many of the prompt. Otherwise a common opening
/// would draw all prompts to the first worker that saw it, and leave the other caches empty.
const PREFIX_PARTS_MAX: usize = 8;

/// The names of a request's full pages, worked out once for each numerics class.
pub(crate) struct PageNames<'a> {
    request: &'a Request,
    by_class: Vec<(&'a str, Vec<u64>)>,
}

impl<'a> PageNames<'a> {
    pub fn new(request: &'a Request) -> Self {
        Self { request, by_class: Vec::new() }
    }

    /// None if the request will not read the worker's cache.
    pub fn on<T>(&mut self, worker: &'a Worker<T>) -> &[u64] {
        if self.request.prompt_logprobs || !worker.profile.limits.prefix_caching {
            return &[];
        }
        let class = worker.profile.numerics_class.as_str();
        let at = self.by_class.iter().position(|&(known, _)| known == class).unwrap_or_else(|| {
            let pages = page_names(class, self.request);
            self.by_class.push((class, pages.iter().map(PageHash::prefix).collect()));
            self.by_class.len() - 1
        });
        &self.by_class[at].1
    }

    /// The tokens that the worker would have to compute.
    pub fn uncached<T>(&mut self, worker: &'a Worker<T>) -> usize {
        let known = worker.pages_known(self.on(worker));
        self.uncached_after(known)
    }

    fn uncached_after(&self, known_pages: usize) -> usize {
        let (cached, tokens) = (known_pages * PAGE_TOKENS, self.request.tokens.len());
        if cached * PREFIX_PARTS_MAX < tokens { tokens } else { tokens - cached }
    }

    /// The prompt tokens that the worker would compute before this request's first token. Those that
    /// the request shares with others that are under way count for neither.
    fn prefill_before_first_token<T>(&mut self, worker: &'a Worker<T>) -> u64 {
        let pages = self.on(worker);
        let (known, mut others) = (worker.pages_known(pages), worker.prefill_tokens);
        if known > 0 && others > 0 {
            let shared = known.saturating_sub(worker.pages_cached(pages));
            others = others.saturating_sub((shared * PAGE_TOKENS) as u64);
        }
        self.uncached_after(known) as u64 + others
    }
}

/// The worker `id`, unless the request would have to queue there and not elsewhere.
pub(crate) fn beside_sibling<'a, T>(
    workers: &[&'a Worker<T>],
    id: WorkerId,
) -> Option<&'a Worker<T>> {
    let has_slot = |worker: &&Worker<T>| worker.requests() < worker.profile.limits.max_num_seqs;
    let sibling = workers.iter().copied().find(|worker| worker.id == id)?;
    (has_slot(&sibling) || !workers.iter().any(has_slot)).then_some(sibling)
}

/// The first worker in the key's own order that is not overloaded.
pub(crate) fn by_key<'a, T>(workers: &[&'a Worker<T>], key: AffinityKey) -> Option<&'a Worker<T>> {
    let slots = |worker: &Worker<T>| worker.profile.limits.max_num_seqs;
    let total = |of: &dyn Fn(&Worker<T>) -> u32| -> f64 {
        workers.iter().map(|worker| f64::from(of(worker))).sum()
    };
    let requests_per_slot = total(&Worker::requests) / total(&slots);
    let is_within_bound = |worker: &Worker<T>| {
        let share = requests_per_slot * f64::from(slots(worker));
        let slack = LOAD_SLACK.min(slots(worker));
        f64::from(worker.requests()) < LOAD_FACTOR * share + f64::from(slack)
    };
    workers.iter().copied().max_by_key(|worker| (is_within_bound(worker), key.score(worker.key)))
}

/// The worker with the least to do before the first token. Among equals, new prompts go round, so
/// that every cache gets its part of them; each gateway goes round in the order of its own `salt`.
pub(crate) fn by_cost<'a, T>(
    workers: &[&'a Worker<T>],
    pages: &mut PageNames<'a>,
    salt: AffinityKey,
) -> Option<&'a Worker<T>> {
    workers.iter().copied().min_by_key(|worker| {
        let requests = u64::from(worker.requests());
        let queued = (requests + 1).saturating_sub(worker.profile.limits.max_num_seqs.into());
        let load = requests * RUNNING_COST + queued * QUEUED_COST;
        (pages.prefill_before_first_token(worker) + load, worker.last_miss, salt.score(worker.key))
    })
}

/// For a request that is to be alone.
pub(crate) fn emptiest<'a, T>(workers: &[&'a Worker<T>]) -> Option<&'a Worker<T>> {
    workers.iter().copied().min_by_key(|worker| (worker.suspects, worker.requests()))
}
