//! KServe's protocol over HTTP. A route translates to and from the messages of the gRPC front.

mod request;
mod response;

use axum::body::Bytes;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use baton_gateway::TraceContext;
use serde::Deserialize;
use serde_json::Value;
use tonic::{Code, Status};

use self::response::json;
use crate::access::Caller;
use crate::kserve::{Service, server_metadata};
use crate::openai::error::ApiError;
use crate::openai::fields::Fields;
use crate::refusals::reason_of;

type Reply = Result<Json<Value>, ApiError>;

pub(super) fn routes(service: Service) -> Router {
    Router::new()
        .route("/v2", get(async || Json(json(&server_metadata()))))
        .route("/v2/health/live", get(async || ()))
        .route("/v2/health/ready", get(server_ready))
        .route("/v2/repository/index", post(index))
        .route("/v2/models/stats", get(all_statistics))
        .route("/v2/models/{name}", get(metadata))
        .route("/v2/models/{name}/config", get(config))
        .route("/v2/models/{name}/infer", post(infer))
        .route("/v2/models/{name}/ready", get(model_ready))
        .route("/v2/models/{name}/stats", get(statistics))
        .route("/v2/models/{name}/versions/{version}", get(metadata))
        .route("/v2/models/{name}/versions/{version}/config", get(config))
        .route("/v2/models/{name}/versions/{version}/infer", post(infer))
        .route("/v2/models/{name}/versions/{version}/ready", get(model_ready))
        .route("/v2/models/{name}/versions/{version}/stats", get(statistics))
        .with_state(service)
}

/// As the path names it.
#[derive(Deserialize)]
struct Model {
    name: String,
    #[serde(default)]
    version: String,
}

impl FromRequestParts<Service> for Model {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &Service) -> Result<Self, ApiError> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(model)| model).map_err(|it| ApiError::new(it.status(), it.body_text()))
    }
}

/// The protocol has a 4xx status for "no".
fn readiness(is_ready: bool, what: &str) -> Result<(), ApiError> {
    let unready = || ApiError::new(StatusCode::BAD_REQUEST, format!("the {what} is not ready"));
    is_ready.then_some(()).ok_or_else(unready)
}

async fn server_ready(State(service): State<Service>) -> Result<(), ApiError> {
    readiness(service.gateway().is_ready(), "server")
}

async fn model_ready(State(service): State<Service>, model: Model) -> Result<(), ApiError> {
    readiness(service.is_model_ready(&model.name, &model.version), "model")
}

async fn metadata(State(service): State<Service>, model: Model) -> Reply {
    Ok(Json(json(&service.metadata(&model.name, &model.version)?)))
}

async fn config(State(service): State<Service>, model: Model) -> Reply {
    Ok(Json(json(&service.config(&model.name, &model.version)?)))
}

async fn statistics(State(service): State<Service>, model: Model) -> Reply {
    Ok(Json(json(&service.statistics(&model.name, &model.version).await?)))
}

async fn all_statistics(State(service): State<Service>) -> Reply {
    Ok(Json(json(&service.statistics("", "").await?)))
}

async fn index(State(service): State<Service>, body: Bytes) -> Reply {
    let only_ready = !body.is_empty() && Fields::parse(&body)?.or_default("ready")?;
    Ok(Json(service.index(only_ready).iter().map(json).collect()))
}

async fn infer(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    model: Model,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, ApiError> {
    let (request, binary) = request::parse(model, &headers, body)?;
    let trace = TraceContext::from_headers(|name| headers.get(name)?.to_str().ok());
    response::encode(service.infer_once(&caller, request, None, &trace).await?, &binary)
}

impl From<Status> for ApiError {
    fn from(status: Status) -> Self {
        let code = match status.code() {
            Code::InvalidArgument | Code::Unimplemented => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::AlreadyExists | Code::Aborted | Code::FailedPrecondition => StatusCode::CONFLICT,
            Code::Cancelled => StatusCode::GONE,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(code, status.message()).because(reason_of(&status))
    }
}
