//! What fronts call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_core::TokenId;
use baton_proto::v1;
use baton_proto::v1::debug_client::DebugClient;
use futures::Stream;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tonic::transport::Channel;

use crate::fleet::{Fleet, Member};
use crate::metrics::Metrics;
use crate::model::Model;
use crate::prepare::{prepare, request_id};
use crate::{
    Error, ErrorKind, GenerateRequest, Generation, LinkError, ModelCard, Prompt, Tokenized, link,
};

/// A worker describes itself without waiting for a step.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(10);

/// Clones share one set of workers.
#[derive(Clone)]
pub struct Gateway {
    fleet: watch::Sender<Fleet>,
    metrics: Arc<Metrics>,
}

impl Gateway {
    /// A gateway that refuses every request until it has a worker.
    pub fn new(registry: &mut Registry) -> Self {
        Self { fleet: watch::Sender::default(), metrics: Arc::new(Metrics::register(registry)) }
    }

    /// Links to the worker at `channel` and sends it requests for as long as the future runs; the
    /// output says why that ended. The worker's requests then fail. `name` must not be in use.
    pub async fn use_worker(&self, name: &str, channel: Channel) -> LinkError {
        let (model, link, pump) = match link::open(channel.clone(), &self.metrics).await {
            Ok(opened) => opened,
            Err(error) => return error,
        };
        let ModelCard { name: served, max_model_len, .. } = &model.card;
        tracing::info!(worker = name, model = served, max_model_len, "ready");
        let member = Member { model: Arc::new(model), link, channel, stalled: false };
        self.change_fleet(|fleet| drop(fleet.members.insert(name.to_owned(), member)));
        let _membership = Membership { gateway: self, name };

        pump.run(|stalled| {
            self.change_fleet(|fleet| {
                fleet.members.entry(name.to_owned()).and_modify(|member| member.stalled = stalled);
            });
        })
        .await
    }

    fn change_fleet(&self, change: impl FnOnce(&mut Fleet)) {
        self.fleet.send_modify(|fleet| {
            change(fleet);
            self.metrics.workers.set(fleet.members.len() as i64);
        });
    }

    /// Starts a request. It resolves once a worker has queued it, so every refusal is known before
    /// a front has to send anything. Dropping the future cancels the request.
    pub async fn generate(&self, request: GenerateRequest) -> Result<Generation, Error> {
        self.start(request).await.inspect_err(|error| {
            tracing::debug!(error = error.to_string(), "request refused");
            if matches!(error.kind(), ErrorKind::ResourceExhausted | ErrorKind::Unavailable) {
                self.metrics.rejections.inc();
            }
        })
    }

    async fn start(&self, mut request: GenerateRequest) -> Result<Generation, Error> {
        let first_token = (Instant::now(), self.metrics.time_to_first_token.clone());
        let request_id = request_id(request.request_id.take())?;
        let model = self.model(request.model.as_deref())?;
        let answer = prepare(&model, request).await?;
        let link = self.fleet.borrow().route(&model.card)?;
        let attempt = link.submit(answer.request().clone()).await?;
        Ok(Generation::new(request_id, model, answer, attempt, first_token))
    }

    /// The tokens that [`Gateway::generate`] would use, whether or not they fit the context.
    pub async fn tokenize(&self, model: Option<&str>, prompt: Prompt) -> Result<Tokenized, Error> {
        let model = self.model(model)?;
        Ok(Tokenized {
            tokens: model.encode(prompt).await?,
            max_model_len: model.card.max_model_len,
        })
    }

    /// The text of `tokens`, special ones included.
    pub async fn detokenize(
        &self,
        model: Option<&str>,
        tokens: Vec<TokenId>,
    ) -> Result<String, Error> {
        self.model(model)?.decode(tokens).await
    }

    fn model(&self, name: Option<&str>) -> Result<Arc<Model>, Error> {
        self.fleet.borrow().model(name)
    }

    /// Ordered by name.
    pub fn models(&self) -> Vec<ModelCard> {
        self.fleet.borrow().cards()
    }

    /// Whether a request would be served.
    pub fn is_ready(&self) -> bool {
        self.fleet.borrow().is_ready()
    }

    /// [`Gateway::is_ready`] now, and again whenever it may have changed.
    pub fn readiness(&self) -> impl Stream<Item = bool> + Send + use<> {
        futures::stream::unfold((self.fleet.subscribe(), true), |(mut fleet, first)| async move {
            if !first {
                fleet.changed().await.ok()?;
            }
            let ready = fleet.borrow_and_update().is_ready();
            Some((ready, (fleet, false)))
        })
    }

    /// Asks the worker of that name, or the only one, what it is doing.
    pub async fn describe_worker(
        &self,
        name: Option<&str>,
    ) -> Result<v1::DescribeWorkerResponse, Error> {
        let mut client = DebugClient::new(self.fleet.borrow().member(name)?.channel.clone());
        let call = client.describe_worker(v1::DescribeWorkerRequest::default());
        let silent = |_| Error::WorkerLost(format!("it gave no answer in {DESCRIBE_TIMEOUT:?}"));
        Ok(tokio::time::timeout(DESCRIBE_TIMEOUT, call).await.map_err(silent)??.into_inner())
    }
}

/// Takes a worker out of the fleet, also when the future that uses it is dropped.
struct Membership<'a> {
    gateway: &'a Gateway,
    name: &'a str,
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        self.gateway.change_fleet(|fleet| drop(fleet.members.remove(self.name)));
    }
}
