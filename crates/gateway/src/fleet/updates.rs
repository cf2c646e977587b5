//! Which workers lack the weights of their model's latest update.
//!
//! A worker that restarts has the weights that it was started with, and one that was out of reach
//! has missed an update. Neither may answer beside the others, nor silently in their place. Gateways
//! and workers tell each other of the update, so it is known for as long as any that heard of it runs.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use baton_proto::v1::LinkWeightsUpdate;
use baton_proto::v1::admin_client::AdminClient;
use baton_router::{Profile, Worker};
use tokio::time::timeout;

use super::{Member, Membership, RouterState};

const NOTE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a worker's hello says of updates.
#[derive(Clone)]
pub struct KnownUpdate {
    pub latest: LinkWeightsUpdate,
    pub first_fingerprint: String,
}

/// By model.
#[derive(Default)]
pub struct Updates(HashMap<String, Lineage>);

#[derive(Default)]
struct Lineage {
    latest: LinkWeightsUpdate,
    /// Those that its workers would have again after a restart.
    first_fingerprints: HashSet<String>,
}

impl Updates {
    /// Takes in the hello of a worker.
    pub fn note(&mut self, worker: &Profile, known: Option<&KnownUpdate>) {
        if let Some(KnownUpdate { latest, first_fingerprint }) = known {
            let lineage = self.0.entry(worker.model.clone()).or_default();
            lineage.first_fingerprints.insert(first_fingerprint.clone());
            if latest.version > lineage.latest.version {
                lineage.latest = latest.clone();
            }
        } else if let Some(lineage) = self.0.get_mut(&worker.model)
            && has_weights(worker, &lineage.latest)
        {
            lineage.first_fingerprints.insert(worker.fingerprint.clone());
        }
    }

    /// Zero if the model has had no update.
    pub fn version(&self, model: &str) -> u64 {
        self.0.get(model).map_or(0, |lineage| lineage.latest.version)
    }

    /// The update that has replaced the weights of `worker`, if there is one.
    fn missed_by(&self, worker: &Worker<Member>) -> Option<&LinkWeightsUpdate> {
        let own = worker.profile();
        let Lineage { latest, first_fingerprints } = self.0.get(&own.model)?;
        let belongs =
            worker.attached.update.is_some() || first_fingerprints.contains(&own.fingerprint);
        (belongs && !has_weights(own, latest)).then_some(latest)
    }
}

impl RouterState {
    /// A worker that was started on weights which no update has replaced is a new deployment, and
    /// takes over once the updated workers have gone.
    pub fn is_outdated(&self, worker: &Worker<Member>) -> bool {
        let own = worker.profile();
        let Some(Lineage { latest, .. }) = self.updates.0.get(&own.model) else { return false };
        let mut peers = self.router.serving_workers().map(Worker::profile);
        self.updates.missed_by(worker).is_some()
            || !has_weights(own, latest)
                && peers.any(|peer| peer.model == own.model && has_weights(peer, latest))
    }
}

impl Membership<'_> {
    /// Tells the worker in the background, unless it has missed no update or knows of it already.
    pub fn tell_of_missed_update(&self) {
        let state = self.fleet.state();
        let Some(worker) = state.router.get(self.id) else { return };
        let missed = state.updates.missed_by(worker);
        if let Some(update) = missed.filter(|it| it.version > worker.attached.version()).cloned() {
            let mut client = AdminClient::new(worker.attached.channel.clone());
            let call = async move { client.note_missed_update(update).await };
            tokio::spawn(timeout(NOTE_TIMEOUT, call));
        }
    }
}

impl Member {
    /// Of the latest update that the worker knew of when its link opened.
    pub fn version(&self) -> u64 {
        self.update.as_ref().map_or(0, |known| known.latest.version)
    }
}

fn has_weights(worker: &Profile, update: &LinkWeightsUpdate) -> bool {
    let same_tower = |own: &str| update.image_processor.is_empty() || update.image_processor == own;
    worker.fingerprint == update.fingerprint
        && worker.images.as_ref().is_none_or(|images| same_tower(&images.processor))
}
