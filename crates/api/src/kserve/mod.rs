//! The KServe v2 front, with Triton's extensions: a repository's models, and text generation as tensors.

mod catalog;
mod describe;
mod elements;
mod infer;
mod line;
mod model;
mod options;
mod repository;
mod request;
mod response;
mod sequence;
mod signature;
mod tensor;

use std::time::Duration;

use baton_gateway::{Gateway, Sessions};
use baton_proto::inference as wire;
use baton_proto::inference::grpc_inference_service_server::GrpcInferenceService;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

pub use self::describe::server as server_metadata;
pub use self::elements::{Element, Format};
use self::request::Call;
pub use self::request::rows;
use self::sequence::Sequences;
use crate::access::Caller;
use crate::refusals::{KSERVE, Refusals, with_request_id};
use crate::rpc::{Reply, deadline, status, trace};

/// Requests in flight on one stream. Further ones are read as these end.
const IN_FLIGHT_MAX: usize = 1024;
/// With this header, a failed request ends its stream with a status.
const ERRORS_END_STREAM: &str = "triton_grpc_error";

#[derive(Clone)]
pub struct Service {
    sessions: Sessions,
    sequences: Sequences,
    refusals: Refusals,
}

impl Service {
    /// A sequence is forgotten after `idle_limit` without a request.
    pub fn new(sessions: Sessions, idle_limit: Duration, refusals: Refusals) -> Self {
        Self { sequences: Sequences::new(idle_limit), sessions, refusals }
    }

    pub fn gateway(&self) -> &Gateway {
        self.sessions.gateway()
    }
}

#[tonic::async_trait]
impl GrpcInferenceService for Service {
    type ModelStreamInferStream =
        BoxStream<'static, Result<wire::ModelStreamInferResponse, Status>>;

    async fn server_live(
        &self,
        _: Request<wire::ServerLiveRequest>,
    ) -> Reply<wire::ServerLiveResponse> {
        Ok(Response::new(wire::ServerLiveResponse { live: true }))
    }

    async fn server_ready(
        &self,
        _: Request<wire::ServerReadyRequest>,
    ) -> Reply<wire::ServerReadyResponse> {
        Ok(Response::new(wire::ServerReadyResponse { ready: self.gateway().is_ready() }))
    }

    async fn model_ready(
        &self,
        call: Request<wire::ModelReadyRequest>,
    ) -> Reply<wire::ModelReadyResponse> {
        let wire::ModelReadyRequest { name, version } = call.into_inner();
        let ready = self.is_model_ready(&name, &version);
        Ok(Response::new(wire::ModelReadyResponse { ready }))
    }

    async fn server_metadata(
        &self,
        _: Request<wire::ServerMetadataRequest>,
    ) -> Reply<wire::ServerMetadataResponse> {
        Ok(Response::new(describe::server()))
    }

    async fn model_metadata(
        &self,
        call: Request<wire::ModelMetadataRequest>,
    ) -> Reply<wire::ModelMetadataResponse> {
        let wire::ModelMetadataRequest { name, version } = call.into_inner();
        Ok(Response::new(self.metadata(&name, &version)?))
    }

    async fn model_config(
        &self,
        call: Request<wire::ModelConfigRequest>,
    ) -> Reply<wire::ModelConfigResponse> {
        let wire::ModelConfigRequest { name, version } = call.into_inner();
        let config = self.config(&name, &version)?;
        Ok(Response::new(wire::ModelConfigResponse { config: Some(config) }))
    }

    async fn model_infer(
        &self,
        call: Request<wire::ModelInferRequest>,
    ) -> Reply<wire::ModelInferResponse> {
        let (deadline, trace) = (deadline::of(call.metadata()), trace(call.metadata()));
        let caller = Caller::of(call.extensions())?.clone();
        let id = call.get_ref().id.clone();
        let response = self.infer_once(&caller, call.into_inner(), deadline, &trace).await;
        response.map(Response::new).map_err(|status| with_request_id(status, &id))
    }

    async fn model_statistics(
        &self,
        call: Request<wire::ModelStatisticsRequest>,
    ) -> Reply<wire::ModelStatisticsResponse> {
        let wire::ModelStatisticsRequest { name, version } = call.into_inner();
        self.statistics(&name, &version).await.map(Response::new)
    }

    async fn repository_index(
        &self,
        call: Request<wire::RepositoryIndexRequest>,
    ) -> Reply<wire::RepositoryIndexResponse> {
        Ok(Response::new(wire::RepositoryIndexResponse {
            models: self.index(call.get_ref().ready),
        }))
    }

    async fn model_stream_infer(
        &self,
        call: Request<Streaming<wire::ModelInferRequest>>,
    ) -> Reply<Self::ModelStreamInferStream> {
        let terms = Call { is_stream: true, deadline: deadline::of(call.metadata()) };
        let header = call.metadata().get(ERRORS_END_STREAM);
        let errors_end_stream = header.is_some_and(|v| v.as_bytes().eq_ignore_ascii_case(b"true"));
        let (service, trace) = (self.clone(), trace(call.metadata()));
        let caller = Caller::of(call.extensions())?.clone();
        let answer = move |request: wire::ModelInferRequest| {
            let (id, refusals) = (request.id.clone(), service.refusals.clone());
            service.infer(&caller, request, terms, &trace).enumerate().map(
                move |(index, outcome)| {
                    if let (0, Err(status)) = (index, &outcome) {
                        refusals.record_on_stream(KSERVE, &id, status);
                    }
                    match outcome {
                        Ok(response) => Ok(response::streamed(response)),
                        Err(status) if errors_end_stream => Err(status),
                        Err(status) => Ok(response::failure(&id, &status)),
                    }
                },
            )
        };
        let refusals = self.refusals.clone();
        let requests = call.into_inner().inspect_err(move |it| refusals.record_unread(KSERVE, it));
        let answers = requests.map_ok(answer);
        Ok(Response::new(answers.try_flatten_unordered(IN_FLIGHT_MAX).boxed()))
    }
}

/// Refuses a request for what it holds. The message may quote it, at any length.
fn invalid(message: impl ToString) -> Status {
    status(baton_gateway::Error::Invalid { field: None, message: message.to_string() })
}
