//! `GET /health`, `/ready` and `/metrics`, for whatever runs the process.

use std::io;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use baton_gateway::{Error, Gateway};

use super::port;
use crate::access::Port;
use crate::openai::error::ApiError;
use crate::{Monitor, Readiness};

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Answers the probes alone, for a worker or for a gateway that is stopping. Any other request gets
/// the reason for not being ready, if there is one.
pub async fn serve_probes(
    port: impl Into<Port>,
    monitor: Arc<dyn Monitor>,
    readiness: Readiness,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let ready = async |State(readiness): State<Readiness>| readiness().map_err(unavailable);
    let other = async |State(readiness): State<Readiness>| {
        let hint = "this port has only /health, /ready and /metrics; send requests to a gateway";
        readiness().map_or_else(unavailable, |()| ApiError::new(StatusCode::NOT_FOUND, hint))
    };
    let router = Router::new().route("/ready", get(ready)).fallback(other).with_state(readiness);
    port::serve(port.into(), router.merge(of_process(monitor)), shutdown).await
}

pub(super) fn of_process(monitor: Arc<dyn Monitor>) -> Router {
    Router::new().route("/health", get(health)).route("/metrics", get(metrics)).with_state(monitor)
}

fn unavailable(reason: String) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason)
}

async fn health(State(monitor): State<Arc<dyn Monitor>>) -> Result<(), ApiError> {
    monitor.liveness().map_err(unavailable)
}

pub(super) async fn ready(State(gateway): State<Gateway>) -> Result<(), ApiError> {
    if gateway.is_ready() { Ok(()) } else { Err(Error::NoWorker.into()) }
}

async fn metrics(State(monitor): State<Arc<dyn Monitor>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, PROMETHEUS_TEXT)], monitor.metrics())
}

#[cfg(test)]
mod tests {
    use prometheus_client::registry::Registry;

    use super::*;

    struct Stuck;

    impl Monitor for Stuck {
        fn liveness(&self) -> Result<(), String> {
            Err("the step loop is stuck".into())
        }

        fn metrics(&self) -> String {
            String::new()
        }
    }

    #[tokio::test]
    async fn a_stuck_process_is_not_live_and_says_why() {
        let error = health(State(Arc::new(Stuck))).await.unwrap_err();
        assert_eq!((error.status.as_u16(), &*error.message), (503, "the step loop is stuck"));
    }

    #[tokio::test]
    async fn a_gateway_with_no_worker_is_not_ready() {
        let response = ready(State(Gateway::new(&mut Registry::default()))).await.into_response();
        assert_eq!(response.status(), 503);
        assert_eq!(response.headers()[header::RETRY_AFTER], "1");
    }
}
