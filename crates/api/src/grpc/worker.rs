//! A worker's gRPC port.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use baton_gateway::transport;
use baton_proto::v1::{
    admin_server, debug_server, group_server, hand_off_server, repository_server, worker_server,
};
use futures::StreamExt;
use tokio::time::interval;
use tokio_stream::wrappers::IntervalStream;
use tonic::Status;
use tonic::service::Routes;
use tower::ServiceExt;

use super::port;
use crate::Readiness;
use crate::access::Port;

/// Nothing announces that a step loop has got stuck, so health has to ask.
const READINESS_INTERVAL: Duration = Duration::from_millis(100);

/// Answers health checks and reflection from the start, and the link and `Debug` once `services`
/// is set.
pub async fn serve_worker(
    port: impl Into<Port>,
    services: Arc<OnceLock<Routes>>,
    readiness: Readiness,
    shutdown: impl Future<Output = ()>,
) -> Result<(), tonic::transport::Error> {
    let forward = move |request| forward(services.get().cloned(), request);
    let routes = Routes::from(axum::Router::new().fallback(forward));
    let names = [
        worker_server::SERVICE_NAME,
        admin_server::SERVICE_NAME,
        debug_server::SERVICE_NAME,
        group_server::SERVICE_NAME,
        hand_off_server::SERVICE_NAME,
        repository_server::SERVICE_NAME,
    ];
    let ticks = IntervalStream::new(interval(READINESS_INTERVAL));
    port::serve(
        transport::worker_server(),
        port.into(),
        routes,
        &names,
        None,
        ticks.map(|_| readiness().is_ok()),
        shutdown,
    )
    .await
}

async fn forward(services: Option<Routes>, request: Request) -> Response {
    let Some(services) = services else {
        return Status::unavailable("the worker is loading its model").into_http();
    };
    let Ok(response) = services.into_axum_router().oneshot(request).await;
    response
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use baton_proto::v1::DescribeWorkerRequest;
    use baton_proto::v1::debug_client::DebugClient;
    use tokio::net::TcpListener;
    use tonic::Code;
    use tonic::transport::Endpoint;
    use tonic_health::pb::HealthCheckRequest;
    use tonic_health::pb::health_check_response::ServingStatus;
    use tonic_health::pb::health_client::HealthClient;

    use super::*;

    #[tokio::test]
    async fn a_worker_that_is_loading_answers_that_it_is() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let unready = Arc::new(|| Err(String::new()));
        tokio::spawn(serve_worker(listener, Arc::default(), unready, pending()));
        let channel = Endpoint::from_shared(url).unwrap().connect().await.unwrap();

        let health = HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await;
        assert_eq!(health.unwrap().get_ref().status(), ServingStatus::NotServing);
        let call =
            DebugClient::new(channel).describe_worker(DescribeWorkerRequest::default()).await;
        assert_eq!(call.unwrap_err().code(), Code::Unavailable);
    }
}
