//! The native gRPC front, package `baton.v1`, with reflection and health checks.

mod chat;
mod convert;
mod debug;
mod messages;
mod multiplex;
mod pooling;
mod port;
#[cfg(test)]
mod port_tests;
mod service;
mod sessions;
#[cfg(test)]
mod tests;
mod worker;

use std::time::Duration;

use baton_gateway::Sessions;
use baton_proto::inference::grpc_inference_service_server::{self, GrpcInferenceServiceServer};
use baton_proto::v1::debug_server::{self, DebugServer};
use baton_proto::v1::inference_server::{self, InferenceServer};
use baton_proto::v1::sessions_server::{self, SessionsServer};
use tonic::service::Routes;

pub use self::debug::Cluster;
use self::debug::DebugService;
use self::service::Service;
use self::sessions::SessionsService;
pub use self::worker::serve_worker;
use crate::access::Port;
use crate::kserve;

/// Holds a prompt of a few million tokens, which gRPC's default of 4 MiB does not.
const REQUEST_BYTES_MAX: usize = 16 << 20;
/// What a client may send ahead on a stream that is not being read, and on all of a connection's.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 4 << 20;

/// Serves `baton.v1` and KServe until `shutdown` resolves and the calls under way have ended.
pub async fn serve(
    port: impl Into<Port>,
    sessions: Sessions,
    cluster: Cluster,
    sequence_idle_limit: Duration,
    shutdown: impl Future<Output = ()>,
) -> Result<(), tonic::transport::Error> {
    let (port, gateway) = (port.into(), sessions.gateway().clone());
    let refusals = &port.terms.refusals;
    let readiness = gateway.readiness();
    let inference = InferenceServer::new(Service {
        gateway: gateway.clone(),
        sessions: sessions.clone(),
        refusals: refusals.clone(),
    });
    let kserve = GrpcInferenceServiceServer::new(kserve::Service::new(
        sessions.clone(),
        sequence_idle_limit,
        refusals.clone(),
    ));
    let routes = Routes::new(inference.max_decoding_message_size(REQUEST_BYTES_MAX))
        .add_service(kserve.max_decoding_message_size(REQUEST_BYTES_MAX))
        .add_service(SessionsServer::new(SessionsService(sessions.clone())))
        .add_service(DebugServer::new(DebugService { gateway, sessions, cluster }));
    let names = [
        inference_server::SERVICE_NAME,
        sessions_server::SERVICE_NAME,
        debug_server::SERVICE_NAME,
        grpc_inference_service_server::SERVICE_NAME,
    ];
    let server = baton_gateway::transport::server()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
    port::serve(server, port, routes, &names, Some(REQUEST_BYTES_MAX), readiness, shutdown).await
}
