//! One gateway's workers, and a record of what it has sent them.

use std::collections::{BTreeMap, HashSet};
use std::mem;
use std::time::Duration;

use baton_core::{AdapterDigest, Request};

use crate::choice::{self, PageNames};
use crate::retry::CLEARING_TOKENS;
use crate::ticket::{Stage, Ticket};
use crate::{
    ALONE_WAIT_MAX, AffinityKey, Profile, REMOTE_PREFILL_MIN_TOKENS_DEFAULT, Report, Retries, Role,
    Worker, WorkerId, WorkerState, handoff,
};

/// A request that needs a worker.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub request: &'a Request,
    pub model: &'a str,
    /// The request's tokens mean nothing to a worker with another one.
    pub fingerprint: &'a str,
    /// What the request's images were prepared with, if it has any.
    pub image_processor: &'a str,
    /// The context that the request was checked against.
    pub max_model_len: u32,
    pub class: Class<'a>,
    pub affinity: Option<AffinityKey>,
    /// The worker that has another answer to the same prompt.
    pub sibling: Option<WorkerId>,
    pub retries: &'a Retries,
}

/// Only within its numerics class is a stream sure to go on as it would have.
#[derive(Clone, Copy, Debug)]
pub enum Class<'a> {
    Any,
    /// Another will do when no worker of this one is ready.
    Preferred(&'a str),
    Required(&'a str),
}

/// `T` is what the owner attaches to each worker.
#[derive(Debug)]
pub struct Router<T> {
    workers: BTreeMap<WorkerId, Worker<T>>,
    salt: AffinityKey,
    links: u64,
    placements: u64,
    /// The uncached tokens from which a prompt goes to a prefill worker.
    pub remote_prefill_min_tokens: u32,
}

impl<T> Router<T> {
    /// Gateways need different `salt`s, or they all pick the same one of equal workers.
    pub fn new(salt: u64) -> Self {
        Self {
            workers: BTreeMap::new(),
            salt: AffinityKey(salt),
            links: 0,
            placements: 0,
            remote_prefill_min_tokens: REMOTE_PREFILL_MIN_TOKENS_DEFAULT,
        }
    }

    pub fn add(&mut self, profile: Profile, attached: T) -> WorkerId {
        self.add_as(profile, Role::Both, attached)
    }

    pub fn add_as(&mut self, profile: Profile, role: Role, attached: T) -> WorkerId {
        self.links += 1;
        let id = WorkerId(self.links);
        self.workers.insert(id, Worker::new(id, profile, role, attached));
        id
    }

    /// Its tickets may still be handed in.
    pub fn remove(&mut self, id: WorkerId) {
        self.workers.remove(&id);
    }

    pub fn get(&self, id: WorkerId) -> Option<&Worker<T>> {
        self.workers.get(&id)
    }

    pub fn workers(&self) -> impl Iterator<Item = &Worker<T>> + Clone {
        self.workers.values()
    }

    /// Those that take requests, which prefill workers do not.
    pub fn serving_workers(&self) -> impl Iterator<Item = &Worker<T>> + Clone {
        self.workers().filter(|worker| worker.role != Role::Prefill)
    }

    /// Takes in a worker's report, and returns what is attached to it.
    pub fn report(&mut self, id: WorkerId, report: Report) -> Option<&mut T> {
        let worker = self.workers.get_mut(&id)?;
        worker.apply(report);
        Some(&mut worker.attached)
    }

    /// Gives all the adapters that a worker has.
    pub fn set_adapters(&mut self, id: WorkerId, all: HashSet<AdapterDigest>) {
        self.workers.entry(id).and_modify(|worker| worker.adapters = all);
    }

    pub fn attached_mut(&mut self, id: WorkerId) -> Option<&mut T> {
        Some(&mut self.workers.get_mut(&id)?.attached)
    }

    /// The worker that `key` belongs to among those that `suit`, whatever its load; a ready one if
    /// there is any.
    pub fn home(&self, key: AffinityKey, suit: impl Fn(&Worker<T>) -> bool) -> Option<&Worker<T>> {
        let suitable = self.serving_workers().filter(|worker| suit(worker));
        suitable.max_by_key(|worker| (worker.state == WorkerState::Ready, key.score(worker.key)))
    }

    /// Chooses a worker, and counts the request against it from now on. `None` if no worker suits.
    pub fn place(&mut self, query: Query<'_>) -> Option<Ticket> {
        let mut ticket = self.choose(query)?;
        let (taker, min_tokens) = (&self.workers[&ticket.worker], self.remote_prefill_min_tokens);
        let prefill = handoff::choose(self.workers(), taker, query, min_tokens, self.salt);
        ticket.prefill = prefill.map(Box::new);
        self.placements += 1;
        self.reserve(&mut ticket);
        Some(ticket)
    }

    fn reserve(&mut self, ticket: &mut Ticket) {
        let worker = self.workers.get_mut(&ticket.worker).expect("it was just chosen");
        worker.tickets += 1;
        match ticket.stage {
            Stage::Held => worker.suspects += 1,
            Stage::Unanswered => worker.unanswered = worker.unanswered.with(ticket.len),
            Stage::Answered => {}
        }
        worker.expect(&ticket.pages);
        if ticket.prefill_tokens > ticket.len as u64 / 2 {
            worker.last_miss = self.placements;
        }
        if let Some(prefill) = &mut ticket.prefill {
            ticket.prefill_tokens = 0;
            self.reserve(prefill);
        } else {
            worker.prefill_tokens += ticket.prefill_tokens;
        }
    }

    fn choose(&self, query: Query<'_>) -> Option<Ticket> {
        let Query { request, retries, .. } = query;
        let (len, suspect) = (request.tokens.len(), retries.is_suspect());
        let ticket = |worker: &Worker<T>, prefill_tokens: usize, pages| Ticket {
            stage: if suspect { Stage::Held } else { Stage::Unanswered },
            prefill_tokens: prefill_tokens as u64,
            pages,
            suspect,
            ..Ticket::new(worker.id, len)
        };
        let mut workers = self.candidates(query);
        let &first = workers.first()?;
        if self.workers.len() == 1 {
            // With nothing to compare, the prompt is not hashed.
            return Some(ticket(first, len, Vec::new()));
        }
        // Even a full worker is asked if all are, since it may have room for this tenant.
        prefer(&mut workers, |worker| worker.check_room(request).is_ok());
        let mut pages = PageNames::new(request);
        let beside_sibling = query.sibling.and_then(|id| choice::beside_sibling(&workers, id));
        let chosen = match query.affinity {
            _ if suspect => choice::emptiest(&workers),
            _ if beside_sibling.is_some() => beside_sibling,
            Some(key) => choice::by_key(&workers, key),
            None => choice::by_cost(&workers, &mut pages, self.salt),
        };
        let chosen = chosen?;
        Some(ticket(chosen, pages.uncached(chosen), pages.on(chosen).to_vec()))
    }

    fn candidates(&self, query: Query<'_>) -> Vec<&Worker<T>> {
        let final_len = query.request.final_len(query.max_model_len);
        let serves = |worker: &&Worker<T>| {
            let Profile { model, fingerprint, limits, .. } = &worker.profile;
            let finishes = worker.state == WorkerState::Finishing && query.retries.is_under_way();
            (worker.state == WorkerState::Ready || finishes)
                && fingerprint == query.fingerprint
                && model == query.model
                && limits.max_model_len >= final_len
                && worker.profile.takes_images(query.request, query.image_processor)
                && worker.has_adapter_of(query.request)
        };
        let mut workers: Vec<_> = self.serving_workers().filter(serves).collect();
        match query.class {
            Class::Any => {}
            Class::Preferred(class) => {
                prefer(&mut workers, |worker| worker.profile.numerics_class == class);
            }
            Class::Required(class) => {
                workers.retain(|worker| worker.profile.numerics_class == class);
            }
        }
        workers.retain(|worker| !query.retries.avoid().contains(&worker.id));
        prefer(&mut workers, |worker| worker.state == WorkerState::Ready);
        prefer(&mut workers, |worker| worker.suspects == 0);
        workers
    }

    /// Whether the request is to be sent now; ask until it is. A suspect waits for its worker to
    /// empty, but not for ever, since other gateways may keep that worker busy.
    pub fn may_send(&mut self, ticket: &mut Ticket, waited: Duration) -> bool {
        let Some(worker) = self.workers.get_mut(&ticket.worker) else { return true };
        if ticket.stage == Stage::Held {
            ticket.sent_alone = worker.requests() == 0;
            if !ticket.sent_alone && waited < ALONE_WAIT_MAX {
                return false;
            }
            ticket.stage = Stage::Unanswered;
            worker.unanswered = worker.unanswered.with(ticket.len);
        }
        true
    }

    /// The worker has answered, so its reports count the request from here on.
    pub fn answered(&mut self, ticket: &mut Ticket) {
        if let Some(worker) = self.workers.get_mut(&ticket.worker)
            && mem::replace(&mut ticket.stage, Stage::Answered) == Stage::Unanswered
        {
            worker.unanswered.requests -= 1;
            worker.unanswered.tokens -= ticket.len as u64;
        }
    }

    /// To be called when [`Ticket::count_tokens`] says so.
    pub fn progressed(&mut self, ticket: &mut Ticket) {
        if let Some(prefill) = ticket.prefill.take() {
            self.release(*prefill);
        }
        let Some(worker) = self.workers.get_mut(&ticket.worker) else { return };
        // With the first token, the worker has also reported the prompt's pages.
        worker.prefill_tokens -= mem::take(&mut ticket.prefill_tokens);
        worker.stop_expecting(&mem::take(&mut ticket.pages));
        if ticket.tokens_generated >= CLEARING_TOKENS {
            worker.suspects -= u32::from(mem::take(&mut ticket.suspect));
        }
    }

    /// The attempt has ended, at whatever stage.
    pub fn release(&mut self, mut ticket: Ticket) {
        self.answered(&mut ticket);
        self.progressed(&mut ticket);
        if let Some(worker) = self.workers.get_mut(&ticket.worker) {
            worker.tickets -= 1;
            worker.suspects -= u32::from(ticket.suspect);
        }
    }
}

/// Keeps the workers that are `better`, unless there are none. True if there are.
fn prefer<T>(workers: &mut Vec<&Worker<T>>, better: impl Fn(&Worker<T>) -> bool) -> bool {
    let any = workers.iter().any(|worker| better(worker));
    if any {
        workers.retain(|worker| better(worker));
    }
    any
}
