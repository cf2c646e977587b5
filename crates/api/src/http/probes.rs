//! `GET /health`, `/ready` and `/metrics`, for whatever runs the process.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use baton_gateway::{Error, Gateway};

use super::error::ApiError;
use crate::Monitor;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) async fn health(State(monitor): State<Arc<dyn Monitor>>) -> Result<(), ApiError> {
    monitor.liveness().map_err(|reason| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason))
}

pub(super) async fn ready(State(gateway): State<Gateway>) -> Result<(), ApiError> {
    if gateway.is_ready() { Ok(()) } else { Err(Error::NoWorker.into()) }
}

pub(super) async fn metrics(State(monitor): State<Arc<dyn Monitor>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, OPEN_METRICS)], monitor.metrics())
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
