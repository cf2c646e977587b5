//! Calls to one worker's model repository.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use baton_net::Channel;
use baton_proto::inference::{ModelStatisticsRequest, ModelStatisticsResponse};
use baton_proto::v1;
use baton_proto::v1::repository_server::Repository;
use baton_proto::v1::tensor_response::Outcome;
use futures::stream::BoxStream;
use tokio::sync::SetOnce;
use tonic::{Request, Response, Status};

use super::LinkError;

pub type Reports = BoxStream<'static, Result<v1::RepositoryReport, Status>>;
/// The worker's own service in `baton serve`, so that tensors are not encoded, and else a client.
pub type RepositoryService = dyn Repository<WatchStream = Reports>;

pub struct RepositoryLink {
    pub name: String,
    pub incarnation: u64,
    /// By name, and then by version.
    pub models: Vec<Arc<v1::TensorModel>>,
    /// For calls beside the link. A worker in this process has none.
    pub channel: Option<Channel>,
    /// This gateway's calls under way.
    pub requests: AtomicU32,
    service: Arc<RepositoryService>,
    /// Why the link has ended.
    ended: SetOnce<String>,
}

impl RepositoryLink {
    /// Takes the models out of the worker's `first` report.
    pub fn new(
        worker: &str,
        service: Arc<RepositoryService>,
        channel: Option<Channel>,
        first: &mut v1::RepositoryReport,
    ) -> Self {
        Self {
            name: worker.to_owned(),
            incarnation: first.incarnation,
            models: first.models.drain(..).map(Arc::new).collect(),
            channel,
            requests: AtomicU32::new(0),
            service,
            ended: SetOnce::new(),
        }
    }

    /// Fails the calls under way.
    pub fn end(&self, cause: &LinkError) {
        self.ended.set(cause.to_string()).expect("a link ends once");
    }

    /// An error says how the worker was lost. The request may have run.
    pub async fn infer(&self, request: v1::TensorRequest) -> Result<Outcome, String> {
        let _counted = Counted::new(&self.requests);
        let response = self.call(self.service.infer(Request::new(request))).await?;
        response.outcome.ok_or_else(|| "its response is empty".into())
    }

    pub async fn statistics(
        &self,
        request: ModelStatisticsRequest,
    ) -> Result<ModelStatisticsResponse, String> {
        self.call(self.service.statistics(Request::new(request))).await
    }

    async fn call<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, String> {
        tokio::select! {
            biased;
            reply = call => reply.map(Response::into_inner).map_err(|it| LinkError::from(it).to_string()),
            cause = self.ended.wait() => Err(cause.clone()),
        }
    }
}

struct Counted<'a>(&'a AtomicU32);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicU32) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
