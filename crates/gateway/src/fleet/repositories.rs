//! The workers' model repositories that a gateway has links to, and which of them gets a request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use baton_proto::v1;
use baton_router::WorkerState;

use crate::link::RepositoryLink;

/// By the worker's name, each with its last report.
#[derive(Default)]
pub struct Repositories(BTreeMap<String, (Arc<RepositoryLink>, v1::RepositoryReport)>);

/// A worker's repository as this gateway sees it.
#[derive(Clone, Debug)]
pub struct RepositoryStatus {
    pub name: String,
    pub models: BTreeSet<String>,
    pub state: WorkerState,
    /// Of this gateway.
    pub requests: u32,
}

/// One version of a model on one worker.
#[derive(Clone, Copy)]
pub struct Replica<'a> {
    pub link: &'a Arc<RepositoryLink>,
    pub model: &'a Arc<v1::TensorModel>,
    pub load: &'a v1::TensorModelLoad,
    pub is_draining: bool,
}

impl Replica<'_> {
    pub fn is_ready(&self) -> bool {
        self.load.ready && !self.is_draining
    }
}

impl Repositories {
    /// Adds the link, or gives it a later report. Says whether more than the load has changed.
    pub fn report(&mut self, link: &Arc<RepositoryLink>, report: v1::RepositoryReport) -> bool {
        let state = |report: &v1::RepositoryReport| {
            (report.draining, Vec::from_iter(report.loads.iter().map(|load| load.ready)))
        };
        let now = state(&report);
        let was = self.0.insert(link.name.clone(), (link.clone(), report));
        was.is_none_or(|(_, was)| state(&was) != now)
    }

    pub fn remove(&mut self, worker: &str) {
        self.0.remove(worker);
    }

    pub fn get(&self, worker: &str) -> Option<&Arc<RepositoryLink>> {
        self.0.get(worker).map(|(link, _)| link)
    }

    pub fn links(&self) -> impl ExactSizeIterator<Item = &Arc<RepositoryLink>> {
        self.0.values().map(|(link, _)| link)
    }

    pub fn replicas(&self) -> impl Iterator<Item = Replica<'_>> {
        self.0.values().flat_map(|(link, report)| {
            let is_draining = report.draining;
            let models = link.models.iter().zip(&report.loads);
            models.map(move |(model, load)| Replica { link, model, load, is_draining })
        })
    }

    /// One for each worker that has the model. Without a `version`, it is that worker's highest.
    pub fn replicas_of(&self, name: &str, version: Option<u64>) -> Vec<Replica<'_>> {
        let fits = |it: &Replica| {
            it.model.name == name && version.is_none_or(|version| version == it.model.version)
        };
        let by_worker = self.replicas().filter(fits).map(|it| (&it.link.name, it));
        // A worker lists a model's versions in order, so the highest replaces the others.
        let mut last = BTreeMap::new();
        last.extend(by_worker);
        last.into_values().collect()
    }

    /// The worker with the least to do, apart from those in `tried`. One whose process is restarting
    /// comes last, since it can say why.
    pub fn choose(
        &mut self,
        request: &v1::TensorRequest,
        tried: &[String],
    ) -> Option<Arc<RepositoryLink>> {
        let mut replicas = self.replicas_of(&request.model, request.version);
        replicas.retain(|it| !it.is_draining && !tried.contains(&it.link.name));
        let burden = |it: &Replica| {
            let requests = it.link.requests.load(Ordering::Relaxed);
            (!it.load.ready, it.load.sequences + requests, rand::random::<u32>())
        };
        let Replica { link, model, .. } = replicas.into_iter().min_by_key(burden)?;
        let (link, index) = (link.clone(), link.models.element_offset(model)?);
        if request.sequence.is_some() {
            // Until the next report, so that a burst of sequences is spread.
            self.0.get_mut(&link.name)?.1.loads[index].sequences += 1;
        }
        Some(link)
    }

    /// Ordered by name.
    pub fn statuses(&self) -> Vec<RepositoryStatus> {
        let status =
            |(link, report): &(Arc<RepositoryLink>, v1::RepositoryReport)| RepositoryStatus {
                name: link.name.clone(),
                models: link.models.iter().map(|model| model.name.clone()).collect(),
                state: if report.draining { WorkerState::Draining } else { WorkerState::Ready },
                requests: link.requests.load(Ordering::Relaxed),
            };
        self.0.values().map(status).collect()
    }
}
