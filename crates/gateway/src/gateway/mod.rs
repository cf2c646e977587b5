//! What fronts call.

pub(crate) mod waiting_room;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use baton_cluster::etcd::Etcd;
use baton_cluster::placements::Placements;
use baton_core::TokenId;
use baton_media::Fetcher;
use baton_net::Channel;
use baton_proto::v1;
use baton_proto::v1::debug_client::DebugClient;
use baton_router::{AffinityKey, Retries};
use futures::Stream;
use prometheus_client::registry::Registry;
use tokio_stream::wrappers::WatchStream;

use self::waiting_room::{Visitor, WaitingRoom};
use crate::active::{ActiveRequests, Entry};
use crate::batch::Batch;
use crate::connection::{self, Peer};
use crate::dial::{Dialer, Target};
use crate::dispatcher::Dispatcher;
use crate::fleet::{Fleet, ModelQuery};
use crate::metrics::{Metrics, ModelMetrics};
use crate::model::Model;
use crate::observation::Observation;
use crate::prepare::{prepare, request_id};
use crate::siblings::Siblings;
use crate::tenant::{ConcurrencyLimits, Tenant};
use crate::text::Texts;
use crate::{
    Error, GenerateRequest, Generation, LinkError, ModelCard, Prompt, RequestStatus, Tokenized,
    WorkerStatus, tensors,
};

/// A worker describes itself without waiting for a step.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(10);
/// Tokens that a text may have if it is only to be tokenized.
const TOKENIZED_MAX: u32 = 1 << 20;

/// Clones share one set of workers.
#[derive(Clone)]
pub struct Gateway {
    pub(crate) fleet: Arc<Fleet>,
    texts: Arc<Texts>,
    dialer: Arc<Dialer>,
    pub(crate) active: Arc<ActiveRequests>,
    pub(crate) limits: Arc<ConcurrencyLimits>,
    waiting_room: Arc<WaitingRoom>,
    /// Set in a cluster.
    pub(crate) placements: Arc<OnceLock<Placements>>,
    pub(crate) tenant: Arc<Tenant>,
    pub(crate) fetcher: Arc<OnceLock<Fetcher>>,
    batch: Option<Arc<Batch>>,
}

impl Gateway {
    /// A gateway that refuses every request until it has a worker.
    pub fn new(registry: &mut Registry) -> Self {
        Self::with_dialer(registry, baton_net::Dialer::default())
    }

    /// Like [`Gateway::new`], for workers that ask for a token or TLS.
    pub fn with_dialer(registry: &mut Registry, dialer: baton_net::Dialer) -> Self {
        let fleet = Arc::new(Fleet::new(Metrics::register(registry)));
        let texts = Arc::new(Texts::new());
        let dialer = Arc::new(Dialer::new(fleet.clone(), texts.clone(), dialer));
        let active = fleet.active.clone();
        let (limits, waiting_room, placements, tenant, fetcher) = Default::default();
        Self {
            fleet,
            texts,
            dialer,
            active,
            limits,
            waiting_room,
            placements,
            tenant,
            fetcher,
            batch: None,
        }
    }

    /// The uncached tokens from which a generation worker leaves a prompt to a prefill worker.
    pub fn set_remote_prefill_min_tokens(&self, tokens: u32) {
        self.fleet.state().router.remote_prefill_min_tokens = tokens;
    }

    /// The same gateway, on which requests are those of `tenant` and not the default one's.
    pub fn for_tenant(&self, tenant: Arc<Tenant>) -> Self {
        Self { tenant, ..self.clone() }
    }

    /// The same gateway, for the `answers` of one request that fails if any of them is refused.
    pub fn for_batch(&self, answers: usize) -> Result<Self, Error> {
        let batch = Batch::new(answers, &self.tenant)?;
        Ok(Self { batch: Some(Arc::new(batch)), ..self.clone() })
    }

    pub fn tenant(&self) -> &Tenant {
        &self.tenant
    }

    /// Links to a worker in this process and sends it requests for as long as the future runs; the
    /// output says why that ended. `name` must not be in use.
    pub async fn use_worker(&self, name: &str, channel: impl Into<Channel>) -> LinkError {
        let channel = channel.into();
        connection::run(Peer { name, channel, is_remote: false }, &self.fleet, &self.texts).await
    }

    /// Gives the whole list of the cluster's workers, each as the `host:port` that is also its name.
    /// Those on it are dialled until they answer. One that has left it is kept while its link lives.
    /// The gateway is not ready until it has tried each worker of the first list.
    pub fn set_workers(&self, addresses: impl IntoIterator<Item = String>) {
        self.set_workers_and_repositories(addresses, []);
    }

    /// Like [`Gateway::set_workers`], with the workers that have a model repository.
    pub fn set_workers_and_repositories(
        &self,
        with_language_model: impl IntoIterator<Item = String>,
        with_repository: impl IntoIterator<Item = String>,
    ) {
        let models = with_language_model.into_iter().map(Target::LanguageModel);
        let repositories = with_repository.into_iter().map(Target::Repository);
        self.dialer.set_targets(models.chain(repositories).collect());
    }

    /// Keeps the gateway unready until these workers and this repository of its process are in use.
    pub fn wait_for(&self, workers: impl IntoIterator<Item = String>, repository: &str) {
        self.fleet.wait_for(workers.into_iter().chain([tensors::link_name(repository)]));
    }

    /// Records in `etcd` which worker holds each sequence, so that all gateways agree on it.
    pub fn share_sequences(&self, etcd: Etcd) {
        self.placements.get_or_init(|| Placements(etcd));
    }

    /// Like [`Gateway::set_models`], for the models of the cluster's repositories.
    pub fn set_tensor_models(&self, names: impl IntoIterator<Item = String>) {
        self.fleet.update(|state| state.catalog.tensor_models = names.into_iter().collect());
    }

    /// Gives the whole list of the cluster's models, each with its aliases. A request for one that
    /// has no worker is told to try again, and not that there is no such model.
    pub fn set_models(&self, models: impl IntoIterator<Item = (String, Vec<String>)>) {
        self.fleet.update(|state| state.catalog.set(models));
    }

    /// Names models that are known whatever the cluster lists.
    pub fn expect_models(&self, names: impl IntoIterator<Item = String>) {
        self.fleet.update(|state| state.catalog.expected.extend(names));
    }

    /// Starts a request. It resolves once a worker has queued it, so every refusal is known before
    /// a front has to send anything. Dropping the future cancels the request.
    pub async fn generate(&self, request: GenerateRequest) -> Result<Generation, Error> {
        self.generate_among(Arc::default(), request).await
    }

    /// Like [`Gateway::generate`], for one of several answers to a prompt.
    pub(crate) async fn generate_among(
        &self,
        siblings: Arc<Siblings>,
        mut request: GenerateRequest,
    ) -> Result<Generation, Error> {
        let mut observation = self.observe(siblings, &mut request);
        match self.start_or_wait(request, &mut observation).await {
            Ok(generation) => Ok(generation.observed_by(observation)),
            Err(error) => {
                observation.refused(&error);
                Err(error)
            }
        }
    }

    pub(crate) fn observe(
        &self,
        siblings: Arc<Siblings>,
        request: &mut GenerateRequest,
    ) -> Observation {
        let is_chat = matches!(request.prompt, Prompt::Chat(_));
        let operation = if is_chat { "chat" } else { "text_completion" };
        let model = self.metrics_of(request.model.as_deref());
        Observation::begin(operation, model, siblings, &mut request.request_id, &request.trace)
    }

    /// The unknown model's, unless a request with this name means a known one.
    pub(crate) fn metrics_of(&self, name: Option<&str>) -> Arc<ModelMetrics> {
        let models = &self.fleet.metrics.models;
        let model = self.fleet.state().model_name(name).map(|it| models.get(it));
        model.unwrap_or_else(|_| models.unknown.clone())
    }

    /// For a request that prefers no worker.
    pub(crate) fn dispatcher(
        &self,
        model: &Arc<Model>,
        deadline: Option<Instant>,
        traceparent: String,
    ) -> Dispatcher {
        Dispatcher {
            fleet: self.fleet.clone(),
            model: model.clone(),
            affinity: None,
            siblings: None,
            deadline,
            in_cluster: self.dialer.is_in_use(),
            retries: Retries::default(),
            numerics_class: None,
            traceparent,
        }
    }

    /// While a model is being updated, one version may be full or lose its last worker. The request
    /// is then prepared afresh for another.
    async fn start(
        &self,
        request: GenerateRequest,
        observation: &mut Observation,
    ) -> Result<Generation, Error> {
        let query = ModelQuery {
            name: request.model.as_deref(),
            fingerprint: request.fingerprint.as_deref().map(crate::fingerprint::of_model),
            tokenizer_fingerprint: request.tokenizer_fingerprint.as_deref(),
            affinity: request.affinity_key.as_deref().map(AffinityKey::new),
            except: None,
            images: request.prompt.images().count(),
            tower: request.fingerprint.as_deref().and_then(crate::fingerprint::of_tower),
        };
        let (affinity, model) = (query.affinity, self.fleet.state().model(query)?);
        let except = Some(model.base().fingerprint.as_str());
        let other = self.fleet.state().model(ModelQuery { except, ..query });
        let Ok(other) = other else {
            return self.start_on(model, request, affinity, observation).await;
        };
        match self.start_on(model, request.clone(), affinity, observation).await {
            Err(error) if error.is_rejection() => {
                self.start_on(other, request, affinity, observation).await
            }
            outcome => outcome,
        }
    }

    async fn start_on(
        &self,
        model: Arc<Model>,
        mut request: GenerateRequest,
        affinity: Option<AffinityKey>,
        observation: &mut Observation,
    ) -> Result<Generation, Error> {
        let (request_id, deadline) = (request_id(request.request_id.take())?, request.deadline);
        observation.set_model(self.fleet.metrics.models.get(&model.base().name));
        let permit = self.limits.acquire(&self.tenant)?;
        let preparing = observation.span.child("prepare");
        let answer = prepare(&model, request, &self.tenant).await?;
        drop(preparing);
        observation.prepared(answer.request(), model.card.max_model_len);

        let (name, prompt_tokens) = (model.base().name.clone(), answer.request().prompt_len);
        let entry = Arc::new(Entry::new(request_id, observation.arrived, name, prompt_tokens));
        let dispatcher = Dispatcher {
            affinity,
            siblings: self.batch.as_ref().map(|_| observation.siblings.clone()),
            retries: if self.continues_batch() { Retries::under_way() } else { Retries::default() },
            ..self.dispatcher(&model, deadline, observation.span.traceparent())
        };
        let guard = self.active.insert(entry.clone(), permit);
        let started = Generation::start(dispatcher, answer, entry, guard);
        let Some(batch) = &self.batch else { return started.await };
        batch.add(prompt_tokens);
        let queue_limits = || self.fleet.state().queue_limits(model.base());
        let started = started.await.inspect(|_| batch.begin());
        started.map_err(|error| batch.explain(error, prompt_tokens, &queue_limits()))
    }

    /// Whether another answer to the same request has begun.
    fn continues_batch(&self) -> bool {
        self.batch.as_ref().is_some_and(|batch| batch.has_begun())
    }

    /// The tokens that [`Gateway::generate`] would use, whether or not they fit the context.
    pub async fn tokenize(
        &self,
        model: Option<&str>,
        mut prompt: Prompt,
    ) -> Result<Tokenized, Error> {
        self.fetch_images(&mut prompt).await?;
        self.await_worker(Visitor::with_prompt(model, &prompt)).await?;
        let query =
            ModelQuery { name: model, images: prompt.images().count(), ..Default::default() };
        let model = self.fleet.state().model(query)?;
        let limit = TOKENIZED_MAX.max(model.card.max_model_len);
        Ok(Tokenized {
            tokens: model.encode_within(prompt, limit).await?,
            max_model_len: model.card.max_model_len,
        })
    }

    /// The text of `tokens`, special ones included.
    pub async fn detokenize(
        &self,
        model: Option<&str>,
        tokens: Vec<TokenId>,
    ) -> Result<String, Error> {
        self.await_worker(Visitor { model, bytes: size_of_val(&tokens[..]), deadline: None })
            .await?;
        self.model(model, None)?.decode(tokens).await
    }

    /// The model of that name, or the only one, in a version that has that tokenizer.
    pub(crate) fn model(
        &self,
        name: Option<&str>,
        tokenizer_fingerprint: Option<&str>,
    ) -> Result<Arc<Model>, Error> {
        self.fleet.state().model(ModelQuery {
            name,
            tokenizer_fingerprint,
            ..ModelQuery::default()
        })
    }

    /// The model that a request with this name would get.
    pub fn card(&self, name: Option<&str>) -> Result<ModelCard, Error> {
        Ok(self.model(name, None)?.card.clone())
    }

    /// The first name of the model that a request with this name means, even if it has no worker.
    /// An adapter's name means itself.
    pub fn model_name(&self, name: Option<&str>) -> Result<String, Error> {
        let state = self.fleet.state();
        let adapter = name.filter(|name| state.base_of(name).is_some());
        adapter.map_or_else(|| state.model_name(name), Ok).map(str::to_owned)
    }

    /// For a name as [`Gateway::model_name`] gives it.
    pub fn has_ready_worker(&self, name: &str) -> bool {
        self.fleet.state().has_ready_worker(name)
    }

    /// Ordered by name, and followed by a card for each alias and each adapter.
    pub fn models(&self) -> Vec<ModelCard> {
        self.fleet.state().cards()
    }

    /// Whether a request would be served, or held until it can be.
    pub fn is_ready(&self) -> bool {
        *self.fleet.ready.borrow()
    }

    /// [`Gateway::is_ready`] now, and again whenever it has changed.
    pub fn readiness(&self) -> impl Stream<Item = bool> + Send + use<> {
        WatchStream::new(self.fleet.ready.subscribe())
    }

    /// The workers that have a link, ordered by name.
    pub fn workers(&self) -> Vec<WorkerStatus> {
        self.fleet.state().statuses()
    }

    /// The unfinished requests, oldest first.
    pub fn requests(&self) -> Vec<RequestStatus> {
        self.active.statuses()
    }

    /// Ends every request with that id with [`Error::Cancelled`], and says how many there were.
    pub fn cancel(&self, request_id: &str) -> usize {
        self.active.cancel(request_id)
    }

    /// For calls to the worker of that name, or to the only one.
    pub fn worker_channel(&self, name: Option<&str>) -> Result<Channel, Error> {
        let state = self.fleet.state();
        let repository = name.and_then(|name| state.repositories.get(name)?.channel.clone());
        repository.map_or_else(|| Ok(state.member(name)?.channel.clone()), Ok)
    }

    /// Asks the worker of that name, or the only one, what it is doing.
    pub async fn describe_worker(
        &self,
        name: Option<&str>,
    ) -> Result<v1::DescribeWorkerResponse, Error> {
        let mut client = DebugClient::new(self.worker_channel(name)?);
        let call = client.describe_worker(v1::DescribeWorkerRequest::default());
        let silent = |_| Error::WorkerLost(format!("it gave no answer in {DESCRIBE_TIMEOUT:?}"));
        Ok(tokio::time::timeout(DESCRIBE_TIMEOUT, call).await.map_err(silent)??.into_inner())
    }
}
