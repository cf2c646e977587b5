//! The workers that a gateway has links to.
//! Invariant: the lock is never held across an await, and a token does not take it.

mod adapters;
mod catalog;
mod models;
mod repositories;
mod updates;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use baton_net::Channel;
use baton_proto::v1;
use baton_router::{Profile, Quarantine, Report, Role, Router, Worker, WorkerId, WorkerState};
use tokio::sync::watch;

use self::adapters::{DepartedAdapters, WorkerAdapters};
use self::catalog::Catalog;
pub use self::models::ModelQuery;
use self::repositories::Repositories;
pub use self::repositories::{Replica, RepositoryStatus};
pub use self::updates::KnownUpdate;
use self::updates::Updates;
use crate::active::ActiveRequests;
use crate::link::{Link, RepositoryLink};
use crate::metrics::{Metrics, ModelMetrics};
use crate::model::Model;
use crate::sync::lock;
use crate::{Error, ModelCard};

pub struct Member {
    pub model: Arc<Model>,
    pub adapters: WorkerAdapters,
    pub link: Link,
    /// For calls beside the link.
    pub channel: Channel,
    pub load: v1::WorkerLoad,
    pub role: Role,
    pub update: Option<KnownUpdate>,
}

/// A worker as this gateway sees it.
#[derive(Clone, Debug)]
pub struct WorkerStatus {
    pub name: String,
    pub model: ModelCard,
    pub numerics_class: String,
    pub state: WorkerState,
    /// Whether it lacks the weights of its model's latest update.
    pub is_outdated: bool,
    /// As last reported, from all gateways.
    pub load: v1::WorkerLoad,
    /// Of this gateway.
    pub requests: u32,
    pub cached_pages: usize,
}

pub struct RouterState {
    pub router: Router<Member>,
    pub repositories: Repositories,
    pub quarantine: Quarantine,
    pub catalog: Catalog,
    departed_adapters: DepartedAdapters,
    /// The model of each worker that the cluster lists, whether or not it has a link.
    pub registered: BTreeMap<String, String>,
    /// How long a request waits for a known model to get a worker.
    pub scale_from_zero_timeout: Duration,
    /// How long a request waits for a model that an admin has paused.
    pub max_pause_wait: Duration,
    /// Counts the times that a worker has begun or ended a pause.
    pub pause_changes: u64,
    pub updates: Updates,
    /// The workers that were registered when the gateway started, until each has been tried once.
    /// Any of them may have a model that is not known yet.
    untried: BTreeSet<String>,
}

pub struct Fleet {
    state: Mutex<RouterState>,
    pub ready: watch::Sender<bool>,
    /// Told whenever a worker comes, goes or changes its state.
    changes: watch::Sender<()>,
    pub metrics: Metrics,
    pub active: Arc<ActiveRequests>,
    epoch: Instant,
}

impl Fleet {
    pub fn new(metrics: Metrics) -> Self {
        let state = RouterState {
            router: Router::new(rand::random()),
            repositories: Repositories::default(),
            quarantine: Quarantine::default(),
            catalog: Catalog::default(),
            departed_adapters: DepartedAdapters::default(),
            registered: BTreeMap::new(),
            scale_from_zero_timeout: Duration::ZERO,
            max_pause_wait: Duration::ZERO,
            pause_changes: 0,
            updates: Updates::default(),
            untried: BTreeSet::new(),
        };
        let (ready, changes, active) = Default::default();
        Self { state: Mutex::new(state), ready, changes, metrics, active, epoch: Instant::now() }
    }

    /// Destructors take it too, and must not panic in their turn, so poison is ignored.
    pub fn state(&self) -> MutexGuard<'_, RouterState> {
        lock(&self.state)
    }

    /// The time as the router's policies count it.
    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// Resolves once `holds` is false. It is asked again after each change.
    pub async fn wait_while(&self, holds: impl Fn(&RouterState) -> bool) {
        let mut changes = self.changes.subscribe();
        while holds(&self.state()) {
            changes.changed().await.expect("the fleet has the sender");
        }
    }

    /// Changes the state in a way that readiness, the metrics or waiting requests may depend on.
    pub fn update(&self, change: impl FnOnce(&mut RouterState)) {
        let mut state = self.state();
        change(&mut state);
        self.publish(&state);
    }

    /// The worker gets requests until the result is dropped.
    pub fn join(&self, profile: Profile, member: Member) -> Membership<'_> {
        let mut state = self.state();
        let model = member.model.clone();
        state.catalog.add(&model.card.name, &model.card.aliases);
        state.untried.remove(&profile.name);
        state.updates.note(&profile, member.update.as_ref());
        let id = state.router.add_as(profile, member.role, member);
        if let Some(worker) = state.router.get(id).filter(|it| state.is_outdated(it)) {
            tracing::warn!(
                worker = worker.profile().name,
                "the worker lacks the weights of its model's latest update, and gets no requests; \
                 repeat the update"
            );
        }
        state.index_adapters(id);
        self.publish(&state);
        Membership { fleet: self, id, metrics: self.metrics.models.get(&model.card.name) }
    }

    /// The first report adds the repository.
    pub fn report_repository(&self, link: &Arc<RepositoryLink>, report: v1::RepositoryReport) {
        let mut state = self.state();
        if state.repositories.report(link, report) {
            self.publish(&state);
        }
    }

    /// Keeps the gateway unready until each of these workers has joined or [`Self::tried`].
    pub fn wait_for(&self, workers: impl IntoIterator<Item = String>) {
        self.update(|state| state.untried.extend(workers));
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
        let has_role = |name: &str| state.router.workers().any(|it| it.profile().name == name);
        let others = state.repositories.links().filter(|link| !has_role(&link.name));
        self.metrics.repositories.set(others.count() as i64);
        let outdated = state.router.workers().filter(|worker| state.is_outdated(worker));
        self.metrics.outdated_workers.set(outdated.count() as i64);
        let by_model = state.ready_workers_by_model();
        self.metrics.models.set(&by_model, |name| state.takes_only_tensors(name));
        // A gateway that holds requests has to be sent them, or no worker would ever be started.
        let would_hold =
            state.holds_requests() && state.catalog.is_listed() && !by_model.is_empty();
        // Nor could an admin reach it to resume a worker, or to update one.
        let ready = would_hold
            || state.router.serving_workers().any(is_in_service)
            || state.repositories.replicas().any(|it| it.is_ready());
        let ready = ready && !state.is_starting();
        self.ready.send_if_modified(|was| std::mem::replace(was, ready) != ready);
        self.changes.send_replace(());
    }
}

impl RouterState {
    pub fn holds_requests(&self) -> bool {
        !self.scale_from_zero_timeout.is_zero()
    }

    /// Whether a worker that was there at the gateway's start has yet to be tried.
    pub fn is_starting(&self) -> bool {
        !self.untried.is_empty()
    }

    /// Those that take new requests, or will when their pause is over.
    fn ready_workers(&self) -> impl Iterator<Item = &Worker<Member>> {
        self.router.serving_workers().filter(|it| is_in_service(it) && !self.is_outdated(it))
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
            is_outdated: self.is_outdated(worker),
            load: worker.attached.load,
            requests: worker.tickets(),
            cached_pages: worker.cached_pages(),
        };
        let mut statuses: Vec<_> = self.router.workers().map(status).collect();
        statuses.sort_by(|a, b| a.name.cmp(&b.name));
        statuses
    }
}

fn is_in_service(worker: &Worker<Member>) -> bool {
    worker.state() == WorkerState::Ready || worker.state().is_pausing()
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
    /// Those of the worker's model.
    pub metrics: Arc<ModelMetrics>,
}

impl Membership<'_> {
    /// Whether this gateway has an answer under way for the worker's model, on any worker.
    pub fn has_answers(&self) -> bool {
        let model = self.fleet.state().router.get(self.id).map(|it| it.profile().model.clone());
        model.is_some_and(|model| self.fleet.active.has_any_for(&model))
    }

    pub fn report(&self, report: Report, load: v1::WorkerLoad) {
        let mut state = self.fleet.state();
        let was = state.router.get(self.id).map_or(report.state, Worker::state);
        let changed = was != report.state;
        state.pause_changes += u64::from(was.is_pausing() != report.state.is_pausing());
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
        self.fleet.update(|state| {
            let was_pausing = state.router.get(self.id).is_some_and(|it| it.state().is_pausing());
            state.pause_changes += u64::from(was_pausing);
            state.remember_adapters(self.id);
            state.router.remove(self.id);
        });
    }
}
