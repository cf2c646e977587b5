//! Routing among repositories, with scripted ones.

use std::sync::atomic::{AtomicUsize, Ordering};

use baton_proto::inference::{ModelStatisticsRequest, ModelStatisticsResponse};
use baton_proto::v1::repository_server::Repository;
use baton_proto::v1::tensor_failure::Kind;
use baton_proto::v1::tensor_response::Outcome;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, poll};
use prometheus_client::registry::Registry;
use tonic::{Request, Response, Status};

use super::*;
use crate::ErrorKind;

/// Has the model "m", and fails every request in the same way.
struct Failing {
    kind: Kind,
    requests: AtomicUsize,
}

#[tonic::async_trait]
impl Repository for Failing {
    type WatchStream = BoxStream<'static, Result<v1::RepositoryReport, Status>>;

    async fn watch(
        &self,
        _: Request<v1::WatchRepositoryRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let report = v1::RepositoryReport {
            models: vec![v1::TensorModel { name: "m".into(), ..Default::default() }],
            loads: vec![v1::TensorModelLoad { ready: true, ..Default::default() }],
            ..Default::default()
        };
        Ok(Response::new(stream::iter([Ok(report)]).chain(stream::pending()).boxed()))
    }

    async fn infer(
        &self,
        _: Request<v1::TensorRequest>,
    ) -> Result<Response<v1::TensorResponse>, Status> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        let failure = v1::TensorFailure { kind: self.kind.into(), message: String::new() };
        Ok(Response::new(v1::TensorResponse { outcome: Some(Outcome::Failure(failure)) }))
    }

    async fn statistics(
        &self,
        _: Request<ModelStatisticsRequest>,
    ) -> Result<Response<ModelStatisticsResponse>, Status> {
        Ok(Response::new(ModelStatisticsResponse::default()))
    }
}

#[tokio::test]
async fn a_request_goes_to_further_workers_only_while_that_may_help() {
    for (kind, tries, want) in [
        (Kind::Invalid, 1, ErrorKind::InvalidArgument),
        (Kind::Failed, 1, ErrorKind::Internal),
        (Kind::Crashed, 2, ErrorKind::Unavailable),
        (Kind::Overloaded, 4, ErrorKind::ResourceExhausted),
        (Kind::Draining, 4, ErrorKind::Unavailable),
    ] {
        let gateway = Gateway::new(&mut Registry::default());
        let workers = Arc::new(Failing { kind, requests: AtomicUsize::new(0) });
        let mut links = Vec::new();
        for name in ["a", "b", "c", "d", "e"] {
            let mut link = Box::pin(gateway.use_repository(name, workers.clone()));
            assert!(poll!(&mut link).is_pending());
            links.push(link);
        }
        let tensors = v1::TensorRequest { model: "m".into(), ..Default::default() };
        let error =
            gateway.infer(InferRequest { tensors, ..Default::default() }).await.unwrap_err();
        assert_eq!((workers.requests.load(Ordering::Relaxed), error.kind()), (tries, want));
    }
}
