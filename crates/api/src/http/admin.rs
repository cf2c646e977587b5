//! The routes that change a model's workers, under vLLM's and SGLang's names.
//! Invariant: each needs an admin's key, even on a port that has no keys.

use axum::extract::{FromRequestParts, Query, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use baton_gateway::{Gateway, WorkerReply};
use baton_proto::v1;
use serde_json::{Value, json};
use tonic::Code;

use super::error::ApiError;
use crate::access::Caller;

type Reply = Result<Response, ApiError>;

pub(super) fn routes(gateway: Gateway) -> Router {
    Router::new()
        .route("/reset_prefix_cache", post(reset_prefix_cache))
        .route_layer(middleware::from_fn(admins_only))
        .with_state(gateway)
}

async fn admins_only(request: Request, next: Next) -> Reply {
    Caller::of(request.extensions())?.check_admin_key()?;
    Ok(next.run(request).await)
}

async fn reset_prefix_cache(State(gateway): State<Gateway>, parameters: Parameters) -> Reply {
    let reset_running_requests = parameters.flag("reset_running_requests")?.unwrap_or(false);
    let request = v1::ResetPrefixCacheRequest { reset_running_requests };
    let replies = gateway.on_workers(parameters.get("model"), |mut worker| async move {
        worker.reset_prefix_cache(request).await
    });
    let replies = replies.await?;
    let held = replies.iter().flat_map(|reply| &reply.result).map(|it| u64::from(it.held_pages));
    let held_pages: u64 = held.sum();
    Ok(report(replies, json!({"success": held_pages == 0, "held_pages": held_pages})))
}

/// Lists each worker's outcome. If all succeeded, the body also has the fields of `more`. If not,
/// the status is that of the first that refused, or else of the first that was out of reach.
pub(super) fn report<T>(replies: Vec<WorkerReply<T>>, more: Value) -> Response {
    let entry = |WorkerReply { worker, result }: &WorkerReply<T>| match result {
        Ok(_) => json!({"worker": worker, "success": true}),
        Err(status) => json!({"worker": worker, "success": false, "message": status.message()}),
    };
    let workers = Vec::from_iter(replies.iter().map(entry));
    let failures = replies.iter().filter_map(|it| Some((&it.worker, it.result.as_ref().err()?)));
    let is_consequence = |code| matches!(code, Code::Unavailable | Code::Cancelled);
    let Some((worker, status)) = failures.min_by_key(|(_, it)| is_consequence(it.code())) else {
        let mut body = json!({"success": true, "workers": workers});
        more.as_object().into_iter().flatten().for_each(|(key, value)| body[key] = value.clone());
        return Json(body).into_response();
    };
    let message = format!("worker {worker}: {}", status.message());
    let error = ApiError::new(http_status(status.code()), message);
    let mut body = json!(error.body());
    (body["success"], body["message"]) = (false.into(), error.message.clone().into());
    body["workers"] = workers.into();
    let (head, _) = error.into_response().into_parts();
    (head, Json(body)).into_response()
}

fn http_status(code: Code) -> StatusCode {
    match code {
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::FailedPrecondition | Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable | Code::ResourceExhausted | Code::Cancelled | Code::Unknown => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// Those of the URL's query. A name may come several times.
struct Parameters(Vec<(String, String)>);

impl<S: Send + Sync> FromRequestParts<S> for Parameters {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let query = Query::try_from_uri(&parts.uri);
        query.map(|Query(all)| Self(all)).map_err(|it| ApiError::new(it.status(), it.body_text()))
    }
}

impl Parameters {
    fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).last()
    }

    /// Python's clients write `True`.
    fn flag(&self, name: &str) -> Result<Option<bool>, ApiError> {
        let parse = |value: &str| match value.to_ascii_lowercase().as_str() {
            "true" | "1" | "yes" | "on" => Ok(true),
            "false" | "0" | "no" | "off" => Ok(false),
            _ => Err(ApiError::invalid(name, format!("{name} must be true or false"))),
        };
        self.get(name).map(parse).transpose()
    }
}
