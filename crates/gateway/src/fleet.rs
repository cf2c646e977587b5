//! The workers that a gateway has links to, and the models that they add up to.
//! Invariant: the lock is never held across an await, and a token does not take it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use baton_net::Channel;
use baton_proto::v1;
use baton_router::{
    AffinityKey, Profile, Quarantine, Report, Role, Router, Worker, WorkerId, WorkerState,
};
use tokio::sync::watch;

use crate::link::Link;
use crate::metrics::Metrics;
use crate::model::Model;
use crate::{Error, ModelCard};

/// Names of models that are remembered after their last worker has gone.
const MODEL_NAMES_MAX: usize = 1024;

pub struct Member {
    pub model: Arc<Model>,
    pub link: Link,
    /// For calls beside the link.
    pub channel: Channel,
    pub load: v1::WorkerLoad,
    pub role: Role,
}

/// A worker as this gateway sees it.
#[derive(Clone, Debug)]
pub struct WorkerStatus {
    pub name: String,
    pub model: ModelCard,
    pub numerics_class: String,
    pub state: WorkerState,
    /// As last reported, from all gateways.
    pub load: v1::WorkerLoad,
    /// Of this gateway.
    pub requests: u32,
    pub cached_pages: usize,
}

/// What a request asks of its model.
#[derive(Clone, Copy, Default)]
pub struct ModelQuery<'a> {
    /// Optional where one model is served.
    pub name: Option<&'a str>,
    pub fingerprint: Option<&'a str>,
    pub tokenizer_fingerprint: Option<&'a str>,
    pub affinity: Option<AffinityKey>,
    /// A fingerprint that will not do.
    pub except: Option<&'a str>,
}

pub struct RouterState {
    pub router: Router<Member>,
    pub quarantine: Quarantine,
    model_names: BTreeSet<String>,
    /// The workers that were registered when the gateway started, until each has been tried once.
    /// Any of them may have a model that is not known yet.
    untried: BTreeSet<String>,
}

pub struct Fleet {
    state: Mutex<RouterState>,
    pub ready: watch::Sender<bool>,
    pub metrics: Metrics,
    epoch: Instant,
}

impl Fleet {
    pub fn new(metrics: Metrics) -> Self {
        let state = RouterState {
            router: Router::new(rand::random()),
            quarantine: Quarantine::default(),
            model_names: BTreeSet::new(),
            untried: BTreeSet::new(),
        };
        let ready = watch::Sender::new(false);
        Self { state: Mutex::new(state), ready, metrics, epoch: Instant::now() }
    }

    /// Destructors take it too, and must not panic in their turn, so poison is ignored.
    pub fn state(&self) -> MutexGuard<'_, RouterState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The time as the router's policies count it.
    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// The worker gets requests until the result is dropped.
    pub fn join(&self, profile: Profile, member: Member) -> Membership<'_> {
        let mut state = self.state();
        state.remember_models([profile.model.clone()]);
        state.remember_models(member.model.card.aliases.iter().cloned());
        state.untried.remove(&profile.name);
        let id = state.router.add_as(profile, member.role, member);
        self.publish(&state);
        Membership { fleet: self, id }
    }

    /// Keeps the gateway unready until each of these workers has joined or [`Self::tried`].
    pub fn wait_for(&self, workers: BTreeSet<String>) {
        let mut state = self.state();
        state.untried = workers;
        self.publish(&state);
    }

    /// An attempt to link to the worker has ended.
    pub fn tried(&self, worker: &str) {
        let mut state = self.state();
        if state.untried.remove(worker) {
            self.publish(&state);
        }
    }

    fn publish(&self, state: &RouterState) {
        for (role, gauge) in &self.metrics.workers {
            gauge
                .set(state.router.workers().filter(|worker| worker.role() == *role).count() as i64);
        }
        let ready =
            state.router.serving_workers().any(|worker| worker.state() == WorkerState::Ready);
        let ready = ready && state.untried.is_empty();
        self.ready.send_if_modified(|was| std::mem::replace(was, ready) != ready);
    }
}

impl RouterState {
    pub fn remember_models(&mut self, names: impl IntoIterator<Item = String>) {
        for name in names {
            if self.model_names.len() < MODEL_NAMES_MAX {
                self.model_names.insert(name);
            }
        }
    }

    /// The `--max-queued-tokens` of each ready worker that has this version of a model.
    pub fn queue_limits(&self, card: &ModelCard) -> Vec<u64> {
        let ready = self.router.serving_workers().filter(|it| it.state() == WorkerState::Ready);
        ready
            .map(Worker::profile)
            .filter(|it| it.model == card.name && it.fingerprint == card.fingerprint)
            .map(|it| it.limits.max_queued_tokens)
            .collect()
    }

    /// One for each name, in order: the card of the version that most workers have.
    pub fn cards(&self) -> Vec<ModelCard> {
        let mut versions = BTreeMap::<_, (usize, &ModelCard)>::new();
        for card in self.router.serving_workers().map(|worker| &worker.attached.model.card) {
            let (workers, least) =
                versions.entry((&card.name, &card.fingerprint)).or_insert((0, card));
            *workers += 1;
            *least = std::cmp::min_by_key(*least, card, |card| card.max_model_len);
        }
        let mut versions: Vec<_> = versions.into_values().collect();
        versions.sort_by_key(|&(workers, card)| (&card.name, std::cmp::Reverse(workers)));
        versions.dedup_by_key(|(_, card)| &card.name);
        let mut cards: Vec<_> = versions.into_iter().map(|(_, card)| card.clone()).collect();
        for card in cards.clone() {
            for alias in &card.aliases {
                if cards.iter().all(|listed| listed.name != *alias) {
                    cards.push(ModelCard { name: alias.clone(), ..card.clone() });
                }
            }
        }
        cards
    }

    /// The version of a model to prepare a request for. While a name has several, requests are
    /// split as the workers are. Its context is the least of its workers', so any can take over.
    pub fn model(&self, query: ModelQuery<'_>) -> Result<Arc<Model>, Error> {
        let name = self.model_name(query.name)?;
        let fits = |pin: Option<&str>, value: &str| pin.is_none_or(|pin| pin == value);
        let suits = |worker: &Worker<Member>| {
            let card = &worker.attached.model.card;
            card.name == name
                && query.except != Some(&card.fingerprint)
                && fits(query.fingerprint, &card.fingerprint)
                && fits(query.tokenizer_fingerprint, &card.tokenizer_fingerprint)
        };
        let key = query.affinity.unwrap_or_else(|| AffinityKey(rand::random()));
        let Some(home) = self.router.home(key, suits) else {
            let served = self.router.serving_workers().any(|worker| worker.profile().model == name);
            return Err(if served { Error::VersionGone } else { Error::NoWorker });
        };
        let peers = self.router.serving_workers().filter(|worker| {
            let profile = worker.profile();
            profile.fingerprint == home.profile().fingerprint
                && profile.model == name
                && worker.state() == WorkerState::Ready
        });
        let least = peers.min_by_key(|worker| worker.profile().limits.max_model_len);
        Ok(least.unwrap_or(home).attached.model.clone())
    }

    /// The model that has `alias`, unless one is called that. Of several, the first by name.
    fn aliased(&self, alias: &str) -> Option<&str> {
        let cards = || self.router.serving_workers().map(|worker| &worker.attached.model.card);
        if cards().any(|card| card.name == alias) {
            return None;
        }
        let named = cards().filter(|card| card.aliases.iter().any(|name| name == alias));
        named.map(|card| card.name.as_str()).min()
    }

    fn model_name<'a>(&'a self, asked: Option<&'a str>) -> Result<&'a str, Error> {
        if let Some(name) = asked.and_then(|alias| self.aliased(alias)) {
            return Ok(name);
        }
        if let Some(name) = asked.filter(|&name| self.model_names.contains(name)) {
            return Ok(name);
        }
        if !self.untried.is_empty() {
            return Err(Error::NoWorker);
        }
        let names = self.router.serving_workers().map(|worker| worker.profile().model.as_str());
        let unknown = |name, served| Error::UnknownModel { name, served };
        choose(names.map(|name| (name, name)).collect(), "model", asked, unknown)
    }

    /// The worker of that name, or the only one.
    pub fn member(&self, name: Option<&str>) -> Result<&Member, Error> {
        let workers = self.router.workers();
        let members = workers.map(|worker| (worker.profile().name.as_str(), &worker.attached));
        let unknown = |name, known| Error::UnknownWorker { name, known };
        choose(members.collect(), "worker", name, unknown)
    }

    /// Ordered by name.
    pub fn statuses(&self) -> Vec<WorkerStatus> {
        let status = |worker: &Worker<Member>| WorkerStatus {
            name: worker.profile().name.clone(),
            model: worker.attached.model.card.clone(),
            numerics_class: worker.profile().numerics_class.clone(),
            state: worker.state(),
            load: worker.attached.load,
            requests: worker.tickets(),
            cached_pages: worker.cached_pages(),
        };
        let mut statuses: Vec<_> = self.router.workers().map(status).collect();
        statuses.sort_by(|a, b| a.name.cmp(&b.name));
        statuses
    }
}

fn choose<T: Copy>(
    choices: BTreeMap<&str, T>,
    field: &'static str,
    name: Option<&str>,
    unknown: impl FnOnce(String, Vec<String>) -> Error,
) -> Result<T, Error> {
    let names = || choices.keys().map(ToString::to_string).collect::<Vec<_>>();
    let &first = choices.values().next().ok_or(Error::NoWorker)?;
    match name {
        Some(name) => choices.get(name).copied().ok_or_else(|| unknown(name.into(), names())),
        None if choices.len() == 1 => Ok(first),
        None => Err(Error::invalid(field, format!("{field} is missing; use one of {:?}", names()))),
    }
}

/// Takes a worker out of the fleet, also when the future that uses it is dropped.
pub struct Membership<'a> {
    fleet: &'a Fleet,
    id: WorkerId,
}

impl Membership<'_> {
    pub fn report(&self, report: Report, load: v1::WorkerLoad) {
        let mut state = self.fleet.state();
        let changed = state.router.get(self.id).is_some_and(|was| was.state() != report.state);
        if let Some(member) = state.router.report(self.id, report) {
            member.load = load;
        }
        if changed {
            self.fleet.publish(&state);
        }
    }
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        let mut state = self.fleet.state();
        state.router.remove(self.id);
        self.fleet.publish(&state);
    }
}
