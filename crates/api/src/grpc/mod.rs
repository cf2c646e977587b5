//! The native gRPC front, package `baton.v1`, with reflection and health checks.

mod convert;
mod multiplex;
mod service;
#[cfg(test)]
mod tests;

use std::pin::pin;

use baton_gateway::{Gateway, transport};
use baton_proto::v1::debug_server::{self, DebugServer};
use baton_proto::v1::inference_server::{self, InferenceServer};
use futures::StreamExt;
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};
use tonic_reflection::pb::{v1 as reflection_v1, v1alpha as reflection_v1alpha};
use tonic_reflection::server::Builder as Reflection;

use self::service::Service;

/// Holds a prompt of a few million tokens, which gRPC's default of 4 MiB does not.
const REQUEST_BYTES_MAX: usize = 16 << 20;

/// Serves until `shutdown` resolves and the calls under way have ended.
pub async fn serve(
    listener: TcpListener,
    gateway: Gateway,
    shutdown: impl Future<Output = ()>,
) -> Result<(), tonic::transport::Error> {
    let (health, health_service) = health_reporter();
    report(&health, gateway.is_ready()).await;
    let routes = routes(gateway.clone()).add_service(health_service);

    // The server polls this until it resolves, which is as long as health has to be kept current.
    let shutdown = async {
        let mut readiness = pin!(gateway.readiness().take_until(shutdown));
        while let Some(ready) = readiness.next().await {
            report(&health, ready).await;
        }
        report(&health, false).await;
    };
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    transport::server().add_routes(routes).serve_with_incoming_shutdown(incoming, shutdown).await
}

async fn report(health: &HealthReporter, ready: bool) {
    let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    // The empty name stands for the server as a whole.
    for service in ["", inference_server::SERVICE_NAME] {
        health.set_service_status(service, status).await;
    }
}

fn routes(gateway: Gateway) -> Routes {
    let service = Service { gateway };
    let inference = InferenceServer::new(service.clone());
    Routes::new(inference.max_decoding_message_size(REQUEST_BYTES_MAX))
        .add_service(DebugServer::new(service))
        .add_service(reflection().build_v1().expect("the descriptors are built in"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are built in"))
}

/// Lists only what this port serves, which the link to workers is not.
fn reflection() -> Reflection<'static> {
    let descriptors = [
        baton_proto::DESCRIPTORS,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        reflection_v1::FILE_DESCRIPTOR_SET,
        reflection_v1alpha::FILE_DESCRIPTOR_SET,
    ];
    let services = [
        inference_server::SERVICE_NAME,
        debug_server::SERVICE_NAME,
        tonic_health::pb::health_server::SERVICE_NAME,
        reflection_v1::server_reflection_server::SERVICE_NAME,
        reflection_v1alpha::server_reflection_server::SERVICE_NAME,
    ];
    let builder = Reflection::configure().include_reflection_service(false);
    let builder =
        descriptors.into_iter().fold(builder, Reflection::register_encoded_file_descriptor_set);
    services.into_iter().fold(builder, Reflection::with_service_name)
}
