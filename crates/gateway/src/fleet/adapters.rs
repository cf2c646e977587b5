//! The LoRA adapters that the workers have, and which of them a request means.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_core::AdapterDigest;
use baton_proto::v1;
use baton_router::{Worker, WorkerId};

use super::{Member, Membership, RouterState};
use crate::ModelCard;

/// Of adapters whose workers have gone. One beyond them is known only while it has a worker.
const DEPARTED_MAX: usize = 4096;

/// What a worker last said of its adapters.
#[derive(Default)]
pub struct WorkerAdapters {
    pub revision: u64,
    named: BTreeMap<String, AdapterDigest>,
    /// They serve only requests that are tied to them.
    retired: Vec<(String, AdapterDigest)>,
}

/// The base of each adapter that a worker had when it left. While that base has no worker, a
/// request for the adapter fares as one for the base does.
#[derive(Default)]
pub struct DepartedAdapters(BTreeMap<String, String>);

impl From<v1::LinkAdapters> for WorkerAdapters {
    fn from(wire: v1::LinkAdapters) -> Self {
        let mut all = Self { revision: wire.revision, ..Self::default() };
        for v1::LinkAdapter { name, digest, is_retired } in wire.adapters {
            let Ok(digest) = digest.try_into().map(AdapterDigest) else { continue };
            if is_retired {
                all.retired.push((name, digest));
            } else {
                all.named.insert(name, digest);
            }
        }
        all
    }
}

impl WorkerAdapters {
    /// With a `pin`, only the weights that have that digest will do.
    pub fn find(&self, name: &str, pin: Option<&str>) -> Option<AdapterDigest> {
        let current = self.named.get(name).copied();
        let Some(pin) = pin else { return current };
        let retired = self.retired.iter().filter(|it| it.0 == name).map(|it| it.1);
        current.into_iter().chain(retired).find(|digest| digest.to_string() == pin)
    }
}

impl RouterState {
    /// Tells the router which adapters the worker has now.
    pub(super) fn index_adapters(&mut self, id: WorkerId) {
        let Some(worker) = self.router.get(id) else { return };
        let WorkerAdapters { named, retired, .. } = &worker.attached.adapters;
        for (name, _) in retired {
            self.departed_adapters.0.remove(name);
        }
        let digests = named.values().copied().chain(retired.iter().map(|it| it.1)).collect();
        self.router.set_adapters(id, digests);
    }

    /// Precedes the worker's removal.
    pub(super) fn remember_adapters(&mut self, id: WorkerId) {
        let Some(worker) = self.router.get(id) else { return };
        let room = DEPARTED_MAX - self.departed_adapters.0.len();
        for name in worker.attached.adapters.named.keys().take(room) {
            self.departed_adapters.0.insert(name.clone(), worker.profile().model.clone());
        }
    }

    /// The model of which `name` is an adapter, unless a model is called that. Of several, the first
    /// by name.
    pub fn base_of(&self, name: &str) -> Option<&str> {
        self.base_of_pinned(name, None)
    }

    /// The same for a request that may be tied to a digest, which outlasts an unload.
    pub(super) fn base_of_pinned(&self, name: &str, pin: Option<&str>) -> Option<&str> {
        let serving = || self.router.serving_workers();
        let held = |pin| {
            let holders = serving().filter(|it| it.attached.adapters.find(name, pin).is_some());
            holders.map(|it| it.profile().model.as_str()).min()
        };
        let departed = || {
            let base = self.departed_adapters.0.get(name)?.as_str();
            let is_away = serving().all(|it| it.profile().model != base);
            (is_away && self.catalog.resolve(base).is_some()).then_some(base)
        };
        let base = held(None).or_else(departed).or_else(|| held(Some(pin?)));
        base.filter(|_| !self.names_model(name))
    }

    /// Whether `name` is that of a model or of an alias.
    pub fn names_model(&self, name: &str) -> bool {
        let has_name = |worker: &Worker<Member>| {
            let card = &worker.attached.model.card;
            card.name == name || card.aliases.iter().any(|alias| alias == name)
        };
        self.catalog.has_language_model(name)
            || self.takes_tensors(name)
            || self.router.serving_workers().any(has_name)
    }

    /// One for each adapter of the models with these cards, in order of name.
    pub(super) fn adapter_cards(&self, bases: &[ModelCard]) -> Vec<ModelCard> {
        let mut cards = BTreeMap::new();
        for Member { model, adapters, .. } in self.router.serving_workers().map(|it| &it.attached) {
            let Some(base) = bases.iter().find(|it| it.name == model.card.name) else { continue };
            let is_usual = base.fingerprint == model.card.fingerprint;
            let card = if is_usual { base } else { &model.card };
            for (name, &digest) in &adapters.named {
                let is_first = !cards.contains_key(name);
                if (is_first || is_usual) && self.base_of(name) == Some(&base.name) {
                    cards.insert(name, card.adapted(name, digest));
                }
            }
        }
        cards.into_values().collect()
    }
}

impl Membership<'_> {
    pub fn set_adapters(&self, adapters: v1::LinkAdapters) {
        self.fleet.update(|state| {
            if let Some(member) = state.router.attached_mut(self.id) {
                member.adapters = adapters.into();
            }
            state.index_adapters(self.id);
        });
    }
}

impl ModelCard {
    fn adapted(&self, name: &str, digest: AdapterDigest) -> Self {
        Self {
            name: name.to_owned(),
            aliases: Vec::new(),
            parent: Some(self.name.clone()),
            fingerprint: crate::fingerprint::with_adapter(&self.fingerprint, digest),
            ..self.clone()
        }
    }
}

impl crate::model::Model {
    /// What requests for the adapter are prepared with.
    pub(super) fn adapted(self: &Arc<Self>, name: &str, digest: AdapterDigest) -> Self {
        let (card, adapter) = (self.card.adapted(name, digest), Some((digest, self.clone())));
        Self { card, adapter, ..Self::clone(self) }
    }
}
