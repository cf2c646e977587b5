//! The answer to an admin's call, from those of the workers.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use baton_gateway::WorkerReply;
use serde_json::{Value, json};
use tonic::Code;

use crate::openai::error::ApiError;

/// Lists each worker's outcome. The fields of `more` describe those that succeeded, if any did. After
/// a failure, the status is that of the first that refused, or else of the first that was out of reach.
pub(super) fn report<T>(replies: Vec<WorkerReply<T>>, more: Value) -> Response {
    let entry = |WorkerReply { worker, result }: &WorkerReply<T>| match result {
        Ok(_) => json!({"worker": worker, "success": true}),
        Err(status) => json!({"worker": worker, "success": false, "message": status.message()}),
    };
    let mut body = json!({"success": true, "workers": Vec::from_iter(replies.iter().map(entry))});
    if replies.iter().any(|reply| reply.result.is_ok()) {
        more.as_object().into_iter().flatten().for_each(|(key, value)| body[key] = value.clone());
    }
    let failures = replies.iter().filter_map(|it| Some((&it.worker, it.result.as_ref().err()?)));
    let is_consequence = |code| matches!(code, Code::Unavailable | Code::Cancelled);
    let Some((worker, status)) = failures.min_by_key(|(_, it)| is_consequence(it.code())) else {
        return Json(body).into_response();
    };
    let message = format!("worker {worker}: {}", status.message());
    let error = ApiError::new(http_status(status.code()), message);
    body["error"] = json!(error.body())["error"].take();
    (body["success"], body["message"]) = (false.into(), error.message.clone().into());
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
