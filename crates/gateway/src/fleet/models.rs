//! The models that the workers add up to, and which of them a request means.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use baton_router::{AffinityKey, Worker, WorkerState};

use super::{Member, RouterState, choose};
use crate::model::Model;
use crate::{Error, ModelCard, fingerprint};

/// In the error for a name that is not served.
const ADAPTERS_SUGGESTED_MAX: usize = 16;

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
    /// Workers that take so many images are preferred. Others would refuse the request.
    pub images: usize,
    /// The version of the vision tower, which counts only for a request with images.
    pub tower: Option<&'a str>,
}

impl RouterState {
    /// Whether `name` means a model that is known, and that no worker would take a request for.
    pub fn lacks_worker(&self, name: Option<&str>) -> bool {
        self.any_model_name(name).is_ok_and(|model| {
            self.ready_workers().all(|worker| worker.profile().model != model)
                && self.repositories.replicas_of(model, None).iter().all(|it| it.is_draining)
        })
    }

    /// Whether `name` means a model whose requests have to wait for the end of a pause.
    pub fn is_paused(&self, name: Option<&str>) -> bool {
        let pausing = || self.router.serving_workers().filter(|it| it.state().is_pausing());
        pausing().next().is_some()
            && self.model_name(name).is_ok_and(|model| {
                let is_its = |worker: &&Worker<Member>| worker.profile().model == model;
                pausing().any(|it| is_its(&it))
                    && self.ready_workers().filter(is_its).all(|it| it.state().is_pausing())
            })
    }

    /// Whether a worker would run a request now, for the model or the adapter of this name.
    pub fn has_ready_worker(&self, name: &str) -> bool {
        let base = self.base_of(name);
        self.router.serving_workers().any(|worker| {
            worker.profile().model == base.unwrap_or(name)
                && worker.state() == WorkerState::Ready
                && !self.is_outdated(worker)
                && base.is_none_or(|_| worker.attached.adapters.find(name, None).is_some())
        })
    }

    /// Like [`Self::model_name`], and a repository's model will do too.
    pub fn any_model_name<'a>(&'a self, asked: Option<&'a str>) -> Result<&'a str, Error> {
        asked.filter(|name| self.takes_tensors(name)).map_or_else(|| self.model_name(asked), Ok)
    }

    /// Whether `name` is a repository's model, and no language model has it too.
    pub fn takes_only_tensors(&self, name: &str) -> bool {
        self.takes_tensors(name) && !self.catalog.has_language_model(name)
    }

    /// For every known model. One that has become another's alias or adapter has that one's workers.
    pub(super) fn ready_workers_by_model(&self) -> BTreeMap<&str, i64> {
        let linked = self.router.workers().map(|worker| worker.profile().model.as_str());
        let models = self.catalog.models().into_iter().chain(linked);
        let models = models.chain(self.catalog.tensor_models.iter().map(String::as_str));
        let mut counts: BTreeMap<_, _> = models.map(|model| (model, 0)).collect();
        for Member { model, adapters, .. } in self.ready_workers().map(|it| &it.attached) {
            let names = model.card.aliases.iter().chain([&model.card.name]);
            let expected =
                self.catalog.expected.iter().filter(|it| adapters.find(it, None).is_some());
            for name in BTreeSet::from_iter(names.chain(expected)) {
                counts.entry(name.as_str()).and_modify(|count| *count += 1);
            }
        }
        for name in BTreeSet::from_iter(self.repositories.replicas().map(|it| &it.model.name)) {
            let replicas = self.repositories.replicas_of(name, None);
            *counts.entry(name).or_default() +=
                replicas.iter().filter(|it| it.is_ready()).count() as i64;
        }
        counts
    }

    /// The `--max-queued-tokens` of each ready worker that has this version of a model.
    pub fn queue_limits(&self, card: &ModelCard) -> Vec<u64> {
        self.ready_workers()
            .map(Worker::profile)
            .filter(|it| it.model == card.name && it.fingerprint == card.fingerprint)
            .map(|it| it.limits.max_queued_tokens)
            .collect()
    }

    /// One for each name, in order: the card of the version that most workers have.
    pub fn cards(&self) -> Vec<ModelCard> {
        let mut versions = BTreeMap::<_, (usize, &ModelCard)>::new();
        for worker in self.router.serving_workers() {
            let card = &worker.attached.model.card;
            let (workers, least) =
                versions.entry((&card.name, &card.fingerprint)).or_insert((0, card));
            *workers += usize::from(!self.is_outdated(worker));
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
        cards.extend(self.adapter_cards(&cards));
        cards
    }

    /// The version of a model to prepare a request for. While a name has several, requests are
    /// split as the workers are. Its context is the least of its workers', so any can take over.
    pub fn model(&self, query: ModelQuery<'_>) -> Result<Arc<Model>, Error> {
        let (pin, adapter_pin) = query.fingerprint.map(fingerprint::split_adapter).unzip();
        let base = query.name.and_then(|name| self.base_of_pinned(name, adapter_pin.flatten()));
        let (name, adapter) = (self.model_name(base.or(query.name))?, base.and(query.name));
        let digest_on = |worker: &Worker<Member>| {
            worker.attached.adapters.find(adapter?, adapter_pin.flatten())
        };
        // A fingerprint that names no adapter ties a request to the base's weights alone.
        let has_adapter = |worker: &Worker<Member>| match adapter {
            Some(_) => digest_on(worker).is_some(),
            None => adapter_pin.flatten().is_none(),
        };
        let fits = |pin: Option<&str>, value: &str| pin.is_none_or(|pin| pin == value);
        let has_tower = |worker: &Worker<Member>| {
            let own = worker.attached.model.vision.as_ref().map_or("", |it| &it.version);
            query.images == 0 || fits(query.tower, own)
        };
        let suits = |worker: &Worker<Member>| {
            let card = &worker.attached.model.card;
            card.name == name
                && (query.fingerprint.is_some() || !self.is_outdated(worker))
                && query.except != Some(&card.fingerprint)
                && fits(pin, &card.fingerprint)
                && has_adapter(worker)
                && fits(query.tokenizer_fingerprint, &card.tokenizer_fingerprint)
                && has_tower(worker)
        };
        let key = query.affinity.unwrap_or_else(|| AffinityKey(rand::random()));
        let takes_images = |worker: &Worker<Member>| {
            worker.profile().images.as_ref().map_or(0, |it| it.max_images) >= query.images
        };
        let home = self.router.home(key, |worker| suits(worker) && takes_images(worker));
        let Some(home) = home.or_else(|| self.router.home(key, suits)) else {
            let mut own = self.router.serving_workers().filter(|it| {
                it.profile().model == name && (query.fingerprint.is_some() || has_adapter(it))
            });
            return Err(match own.clone().next() {
                None => Error::NoWorker,
                Some(_) if own.all(|worker| self.is_outdated(worker)) => Error::Outdated,
                Some(_) => Error::VersionGone,
            });
        };
        let peers = self.router.serving_workers().filter(|worker| {
            let profile = worker.profile();
            profile.fingerprint == home.profile().fingerprint
                && profile.model == name
                && (query.images == 0 || profile.images == home.profile().images)
                && worker.state() == WorkerState::Ready
        });
        let least = peers.min_by_key(|worker| worker.profile().limits.max_model_len);
        let model = &least.unwrap_or(home).attached.model;
        let adapted = adapter.zip(digest_on(home)).map(|(name, it)| model.adapted(name, it));
        Ok(adapted.map_or_else(|| model.clone(), Arc::new))
    }

    /// Those of the catalog, without the expected names that have turned out to take tensors.
    fn language_models(&self) -> Vec<&str> {
        self.catalog.models().into_iter().filter(|name| !self.takes_only_tensors(name)).collect()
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

    /// The language model that a request means, whether or not it has a worker. For an adapter, its base.
    pub fn model_name(&self, asked: Option<&str>) -> Result<&str, Error> {
        if let Some(name) = asked.filter(|name| self.takes_only_tensors(name)) {
            let message = format!(
                "the model {name:?} takes tensors, not text; use KServe's protocol, as in POST \
                 /v2/models/{name}/infer"
            );
            return Err(Error::invalid("model", message));
        }
        let known = asked.and_then(|name| self.aliased(name).or_else(|| self.base_of(name)));
        let known = known.or_else(|| self.catalog.resolve(asked?));
        if let Some(name) = known {
            return Ok(name);
        }
        if self.is_starting() {
            return Err(Error::NoWorker);
        }
        let served = self.router.serving_workers().map(|worker| worker.profile().model.as_str());
        let mut names = BTreeSet::from_iter(served);
        let has_repository = self.repositories.links().len() > 0;
        if names.is_empty() && has_repository && self.language_models().is_empty() {
            return Err(Error::NoLanguageModel);
        }
        if names.is_empty() && asked.is_none() {
            return self.catalog.only_model().ok_or(Error::NoWorker);
        }
        // Where it is normal to have no worker, a mistyped name is still told apart.
        let would_hold = self.holds_requests() && self.catalog.is_listed();
        if asked.is_some() && (would_hold || (names.is_empty() && has_repository)) {
            names.extend(self.language_models());
        }
        let unknown = |name, mut served: Vec<_>| {
            let adapters = self.cards().into_iter().filter(|card| card.parent.is_some());
            served.extend(adapters.take(ADAPTERS_SUGGESTED_MAX).map(|card| card.name));
            Error::UnknownModel { name, served }
        };
        choose(names.into_iter().map(|name| (name, name)).collect(), "model", asked, unknown)
    }
}
