//! The calls of `baton.v1.Debug`, on a worker.

use baton_proto::v1;
use tonic::{Request, Response, Status};

use crate::WorkerProcess;

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl v1::debug_server::Debug for WorkerProcess {
    async fn describe_worker(
        &self,
        _: Request<v1::DescribeWorkerRequest>,
    ) -> Reply<v1::DescribeWorkerResponse> {
        let worker = self.model.as_ref().ok_or_else(|| {
            Status::failed_precondition(
                "this worker has no language model; ask for ModelStatistics",
            )
        })?;
        Ok(Response::new(worker.describe()))
    }

    async fn drain_worker(
        &self,
        _: Request<v1::DrainWorkerRequest>,
    ) -> Reply<v1::DrainWorkerResponse> {
        self.start_drain();
        let load = self.model.as_ref().and_then(|worker| worker.describe().load);
        Ok(Response::new(v1::DrainWorkerResponse { load }))
    }

    async fn describe_cluster(
        &self,
        _: Request<v1::DescribeClusterRequest>,
    ) -> Reply<v1::DescribeClusterResponse> {
        Err(only_on_a_gateway())
    }

    async fn list_requests(
        &self,
        _: Request<v1::ListRequestsRequest>,
    ) -> Reply<v1::ListRequestsResponse> {
        Err(only_on_a_gateway())
    }

    async fn cancel_request(
        &self,
        _: Request<v1::CancelRequestRequest>,
    ) -> Reply<v1::CancelRequestResponse> {
        Err(only_on_a_gateway())
    }

    async fn describe_sessions(
        &self,
        _: Request<v1::DescribeSessionsRequest>,
    ) -> Reply<v1::DescribeSessionsResponse> {
        Err(only_on_a_gateway())
    }

    async fn close_tenant_sessions(
        &self,
        _: Request<v1::CloseTenantSessionsRequest>,
    ) -> Reply<v1::CloseTenantSessionsResponse> {
        Err(only_on_a_gateway())
    }
}

/// A worker knows nothing of other workers, of sessions or of what clients call their requests.
fn only_on_a_gateway() -> Status {
    Status::failed_precondition("this is a worker; make this call on a gateway's gRPC port")
}
