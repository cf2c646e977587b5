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
