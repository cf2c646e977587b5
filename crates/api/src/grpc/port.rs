//! What every gRPC port has: TLS, a guard, reflection, health checks and a graceful end.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use axum::extract::{Extension, Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use baton_net::{Connection, Peer};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Status};
use tonic_health::ServingStatus;
use tonic_health::server::health_reporter;
use tonic_reflection::pb::{v1 as reflection_v1, v1alpha as reflection_v1alpha};
use tonic_reflection::server::Builder as Reflection;

use super::messages;
use crate::access::{Caller, Port, Terms};
use crate::refusals::{GRPC, KSERVE};
use crate::uploads::holding;

/// For health checks and reflection, which anyone may call.
const OPEN_MESSAGE_BYTES_MAX: usize = 64 << 10;

/// Serves `routes`, which has the named `services`, until `shutdown` resolves and the calls under
/// way have ended. Health follows `readiness`. Without a `message_bytes_max`, callers that the
/// guard knows are trusted, so their messages do not count as uploads, nor their errors as refusals.
pub async fn serve(
    mut server: Server,
    Port { listener, terms }: Port,
    routes: Routes,
    services: &[&'static str],
    message_bytes_max: Option<usize>,
    readiness: impl Stream<Item = bool>,
    shutdown: impl Future<Output = ()>,
) -> Result<(), tonic::transport::Error> {
    let (health, health_service) = health_reporter();
    let routes = routes
        .add_service(health_service)
        .add_service(reflection(services).build_v1().expect("the descriptors are built in"))
        .add_service(reflection(services).build_v1alpha().expect("the descriptors are built in"));
    let guard = middleware::from_fn_with_state((Arc::new(terms.clone()), message_bytes_max), admit);
    let routes = routes.into_axum_router().layer(guard);
    let Terms { tls, max_connection_age, keepalive_interval, .. } = terms;
    if let Some(age) = max_connection_age {
        // With no grace period given, running calls may take as long as they need.
        server = server.max_connection_age(age);
    }
    if let interval @ Some(_) = keepalive_interval {
        server = server.http2_keepalive_interval(interval).http2_keepalive_timeout(interval);
    }
    let report = async |ready| {
        let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
        // The empty name stands for the server as a whole.
        for &service in [""].iter().chain(services) {
            health.set_service_status(service, status).await;
        }
    };
    let mut readiness = pin!(readiness);
    report(readiness.next().await.unwrap_or(false)).await;
    let closing = async {
        let mut readiness = pin!(readiness.take_until(shutdown));
        while let Some(ready) = readiness.next().await {
            report(ready).await;
        }
        report(false).await;
    };

    // Given `closing` itself, the server would keep the port open and unanswered until its last
    // call had ended. It takes the end of its connections as the same signal, and `chain` drops the
    // listener then, so that a new client is refused and can go elsewhere.
    let connections =
        TcpIncoming::from(listener).map_ok(|stream| Connection::accept(stream, tls.as_ref(), "h2"));
    let connections = connections.take_until(closing).chain(stream::empty());
    let server = server.add_routes(routes.into());
    server.serve_with_incoming_shutdown(connections, pending()).await
}

async fn admit(
    State((terms, message_bytes_max)): State<(Arc<Terms>, Option<usize>)>,
    Extension(peer): Extension<Peer>,
    mut request: Request,
    next: Next,
) -> Response {
    let front = if request.uri().path().starts_with("/inference.") { KSERVE } else { GRPC };
    let refuse = |status: Status| {
        terms.refusals.record_status(front, &status);
        status.into_http()
    };
    if let Err(refusal) = terms.admit(&peer, &mut request) {
        return refuse(refusal.into());
    }
    let is_known = Caller::of(request.extensions()).is_ok();
    let bytes_max = if is_known { message_bytes_max } else { Some(OPEN_MESSAGE_BYTES_MAX) };
    if let Some(bytes_max) = bytes_max {
        request = match messages::receive(request, bytes_max).await {
            Ok(request) => request,
            Err(status) => return refuse(status),
        };
    }
    let in_use = is_known.then(|| peer.keep_open());
    let response = next.run(request).await;
    if bytes_max.is_some()
        && let Some(status) = error_of(&response)
    {
        terms.refusals.record_status(front, &status);
    }
    holding(response, in_use)
}

/// A call that fails before its first response has its status in its headers. Only a status that a
/// service has returned is an extension too.
fn error_of(response: &Response) -> Option<Status> {
    let returned = response.extensions().get::<Status>().cloned();
    let status = returned.or_else(|| Status::from_header_map(response.headers()));
    status.filter(|status| status.code() != Code::Ok)
}

/// Lists only what the port serves, of all that the descriptors have.
fn reflection(services: &[&'static str]) -> Reflection<'static> {
    let descriptors = [
        baton_proto::DESCRIPTORS,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        reflection_v1::FILE_DESCRIPTOR_SET,
        reflection_v1alpha::FILE_DESCRIPTOR_SET,
    ];
    let standard = [
        tonic_health::pb::health_server::SERVICE_NAME,
        reflection_v1::server_reflection_server::SERVICE_NAME,
        reflection_v1alpha::server_reflection_server::SERVICE_NAME,
    ];
    let builder = Reflection::configure().include_reflection_service(false);
    let builder =
        descriptors.into_iter().fold(builder, Reflection::register_encoded_file_descriptor_set);
    services.iter().copied().chain(standard).fold(builder, Reflection::with_service_name)
}
