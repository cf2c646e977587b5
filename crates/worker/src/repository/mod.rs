//! A model repository behind gRPC.

mod convert;
mod metrics;

use std::sync::Arc;
use std::time::Duration;

use baton_proto::inference::{ModelStatisticsRequest, ModelStatisticsResponse};
use baton_proto::link::MESSAGE_BYTES_MAX;
use baton_proto::v1::repository_server::{self, RepositoryServer};
use baton_proto::v1::tensor_failure::Kind;
use baton_proto::v1::tensor_response::Outcome;
use baton_proto::v1::{self, TensorFailure};
use baton_repository::{Model, Repository};
use baton_telemetry::Span;
use futures::StreamExt;
use futures::stream::BoxStream;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_stream::wrappers::IntervalStream;
use tonic::{Request, Response, Status};

/// Between reports to a gateway, and between looks at whether a drain is over.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Serving,
    Draining,
    Stopped,
}

/// A handle; the models' processes end when the last one is dropped.
#[derive(Clone)]
pub struct RepositoryWorker {
    repository: Arc<Repository>,
    incarnation: u64,
    phase: watch::Sender<Phase>,
}

impl RepositoryWorker {
    pub fn new(repository: Repository, registry: &mut Registry) -> Self {
        let repository = Arc::new(repository);
        registry.register_collector(Box::new(metrics::Metrics(Arc::downgrade(&repository))));
        Self { repository, incarnation: rand::random(), phase: watch::Sender::new(Phase::Serving) }
    }

    pub fn service(&self) -> RepositoryServer<Self> {
        RepositoryServer::new(self.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    /// Each once, in order.
    pub fn model_names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.repository.models().iter().map(|it| it.name().into()));
        names.dedup();
        names
    }

    /// From now on it takes only the further requests of its live sequences.
    pub fn start_drain(&self) {
        self.phase.send_modify(|phase| *phase = Phase::Draining.max(*phase));
    }

    pub fn is_draining(&self) -> bool {
        *self.phase.borrow() >= Phase::Draining
    }

    /// Resolves once a drain has begun.
    pub async fn draining(&self) {
        self.reached(Phase::Draining).await;
    }

    /// Resolves once a drain has begun, and every request and sequence has ended.
    pub async fn drained(&self) {
        self.draining().await;
        while self.loads().iter().any(|load| load.requests + load.sequences > 0) {
            sleep(REPORT_INTERVAL).await;
        }
    }

    /// Fails the requests that wait, removes the unpacked packages and ends every gateway's watch.
    pub fn stop(&self) {
        self.repository.close();
        self.phase.send_replace(Phase::Stopped);
    }

    async fn reached(&self, phase: Phase) {
        let mut phases = self.phase.subscribe();
        phases.wait_for(|&now| now >= phase).await.expect("the sender is in `self`");
    }

    fn loads(&self) -> Vec<v1::TensorModelLoad> {
        self.repository.models().iter().map(convert::load).collect()
    }

    fn report(&self, is_first: bool) -> v1::RepositoryReport {
        let described = self.repository.models().iter().filter(|_| is_first);
        v1::RepositoryReport {
            incarnation: self.incarnation,
            models: described.map(convert::description).collect(),
            loads: self.loads(),
            draining: self.is_draining(),
        }
    }

    async fn run(
        &self,
        request: v1::TensorRequest,
        span: &Span,
    ) -> Result<v1::TensorOutputs, TensorFailure> {
        if self.is_draining() && request.sequence.as_ref().is_none_or(|step| step.start) {
            let message = "the worker is draining; send the request again".into();
            return Err(TensorFailure { kind: Kind::Draining.into(), message });
        }
        let model = self.repository.model(&request.model, request.version);
        let model = model.map_err(convert::failure)?;
        let response = model.infer(convert::request(request)?).await.map_err(convert::failure)?;
        span.set("baton.queue_seconds", response.queued.as_secs_f64());
        span.set("baton.compute_seconds", response.computed.as_secs_f64());
        span.set("baton.batch_size", response.batch_size as i64);
        Ok(convert::outputs(model.version(), response))
    }
}

#[tonic::async_trait]
impl repository_server::Repository for RepositoryWorker {
    type WatchStream = BoxStream<'static, Result<v1::RepositoryReport, Status>>;

    async fn watch(
        &self,
        _: Request<v1::WatchRepositoryRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let mut ticks = interval(REPORT_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (worker, stopping) = (self.clone(), self.clone());
        let reports = IntervalStream::new(ticks)
            .enumerate()
            .map(move |(index, _)| Ok(worker.report(index == 0)))
            .take_until(async move { stopping.reached(Phase::Stopped).await });
        Ok(Response::new(reports.boxed()))
    }

    async fn infer(
        &self,
        call: Request<v1::TensorRequest>,
    ) -> Result<Response<v1::TensorResponse>, Status> {
        let span = Span::remote("run", &call.get_ref().traceparent);
        let outcome = self.run(call.into_inner(), &span).await;
        let outcome = outcome.inspect_err(|_| span.fail("unfinished"));
        let outcome = outcome.map_or_else(Outcome::Failure, Outcome::Outputs);
        Ok(Response::new(v1::TensorResponse { outcome: Some(outcome) }))
    }

    async fn statistics(
        &self,
        call: Request<ModelStatisticsRequest>,
    ) -> Result<Response<ModelStatisticsResponse>, Status> {
        let ModelStatisticsRequest { name, version } = call.into_inner();
        let is_asked = |model: &&Model| {
            (name.is_empty() || name == model.name())
                && (version.is_empty() || version == model.version().to_string())
        };
        let models = self.repository.models().iter().filter(is_asked);
        let model_stats = models.map(convert::statistics).collect();
        Ok(Response::new(ModelStatisticsResponse { model_stats }))
    }
}
