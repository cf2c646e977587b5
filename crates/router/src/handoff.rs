//! Whether a prompt goes to a prefill worker, and to which.

use baton_core::PAGE_TOKENS;

use crate::choice::{self, PageNames};
use crate::ticket::{Stage, Ticket};
use crate::{AffinityKey, Query, Worker, WorkerState};

/// A shorter prompt delays its neighbours by little more than a step of decoding does.
pub const REMOTE_PREFILL_MIN_TOKENS_DEFAULT: u32 = 512;
/// A prefill worker is backed up once this many of its full steps wait.
const BACKLOG_STEPS_MAX: u64 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Computes its requests' prompts itself.
    #[default]
    Both,
    /// Gets no request from a gateway, only prompts from generation workers.
    Prefill,
    /// Has long prompts computed by a prefill worker, when there is one.
    Generation,
}

/// The ticket for the prefill worker that is to compute the prompt for `taker`, if any is.
pub(crate) fn choose<'a, T>(
    workers: impl Iterator<Item = &'a Worker<T>>,
    taker: &'a Worker<T>,
    query: Query<'a>,
    min_tokens: u32,
    salt: AffinityKey,
) -> Option<Ticket> {
    let len = query.request.tokens.len();
    // A suspect would take two workers with it.
    if taker.role != Role::Generation || len < min_tokens as usize || query.retries.is_suspect() {
        return None;
    }
    let suits = |worker: &&Worker<T>| {
        let (profile, limits) = (&worker.profile, &worker.profile.limits);
        (worker.role, worker.state) == (Role::Prefill, WorkerState::Ready)
            && profile.numerics_class == taker.profile.numerics_class
            && profile.model == query.model
            && limits.max_model_len as usize > len
            && profile.takes_images(query.request, query.image_processor)
            && worker.has_adapter_of(query.request)
            && worker.tokens_ahead() < BACKLOG_STEPS_MAX * u64::from(limits.max_num_batched_tokens)
            && worker.check_room(query.request).is_ok()
    };
    let workers: Vec<_> = workers.filter(suits).collect();
    let mut pages = PageNames::new(query.request);
    let chosen = choice::by_cost(&workers, &mut pages, salt)?;
    // Pages that the taker only expects may be on their way still, and it would compute them.
    let uncached = len - taker.pages_cached(pages.on(taker)) * PAGE_TOKENS;
    (uncached >= min_tokens as usize).then(|| Ticket {
        stage: Stage::Answered,
        prefill_tokens: pages.uncached(chosen) as u64,
        pages: pages.on(chosen).to_vec(),
        ..Ticket::new(chosen.id, len)
    })
}
