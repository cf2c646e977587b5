//! The routes that change a model's workers, under vLLM's and SGLang's names.
//! Invariant: each needs an admin's key, even on a port that has no keys.

use axum::extract::{FromRequestParts, Query, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use baton_gateway::{Gateway, WeightsUpdate, WorkerReply};
use baton_proto::v1;
use serde_json::{Value, json};
use tonic::Code;

use crate::access::Caller;
use crate::openai::error::ApiError;
use crate::openai::fields::Body;

/// Linux opens no longer path.
const PATH_BYTES_MAX: usize = 4096;

type Reply = Result<Response, ApiError>;

pub(super) fn routes(gateway: Gateway) -> Router {
    Router::new()
        .route("/v1/load_lora_adapter", post(super::adapters::load))
        .route("/v1/unload_lora_adapter", post(super::adapters::unload))
        .route("/reset_prefix_cache", post(reset_prefix_cache))
        .route("/pause", post(pause))
        .route("/resume", post(resume))
        .route("/is_paused", get(is_paused))
        .route("/sleep", post(sleep))
        .route("/wake_up", post(wake_up))
        .route("/is_sleeping", get(is_sleeping))
        .route("/update_weights_from_disk", post(update_weights_from_disk))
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

async fn pause(State(gateway): State<Gateway>, parameters: Parameters) -> Reply {
    let waits = parameters.flag("wait_for_inflight_requests")?.unwrap_or(false);
    let mode = if waits { v1::PauseMode::Wait } else { parameters.mode()? };
    let clear_cache = parameters.flag("clear_cache")?.unwrap_or(true);
    let request = v1::PauseRequest { mode: mode.into(), clear_cache, sleep_level: 0 };
    let replies = gateway.on_workers(parameters.get("model"), |mut worker| async move {
        worker.pause(request).await
    });
    Ok(report(replies.await?, json!({"status": "paused"})))
}

async fn resume(State(gateway): State<Gateway>, parameters: Parameters) -> Reply {
    let replies = gateway.on_workers(parameters.get("model"), |mut worker| async move {
        worker.resume(v1::ResumeRequest {}).await
    });
    let replies = replies.await?;
    let status = if any_is_paused(&replies) { "sleeping" } else { "resumed" };
    Ok(report(replies, json!({"status": status})))
}

async fn is_paused(State(gateway): State<Gateway>, parameters: Parameters) -> Reply {
    pause_state(&gateway, &parameters, "is_paused").await
}

/// As in vLLM, a pause counts as sleep at level 0.
async fn is_sleeping(State(gateway): State<Gateway>, parameters: Parameters) -> Reply {
    pause_state(&gateway, &parameters, "is_sleeping").await
}

async fn pause_state(gateway: &Gateway, parameters: &Parameters, field: &str) -> Reply {
    let replies = gateway.on_workers(parameters.get("model"), |mut worker| async move {
        worker.get_pause_state(v1::GetPauseStateRequest {}).await
    });
    let replies = replies.await?;
    let is_paused = any_is_paused(&replies);
    Ok(report(replies, json!({field: is_paused})))
}

fn any_is_paused(replies: &[WorkerReply<v1::PauseState>]) -> bool {
    replies.iter().flat_map(|reply| &reply.result).any(|state| state.is_paused)
}

async fn sleep(State(gateway): State<Gateway>, parameters: Parameters) -> Reply {
    let level = parameters.get("level").unwrap_or("1").parse().ok().filter(|level| *level <= 2);
    let level = level.ok_or_else(|| ApiError::invalid("level", "level must be 0, 1 or 2"))?;
    let replies = gateway.sleep(parameters.get("model"), level, parameters.mode()?).await?;
    Ok(report(replies, json!({"status": "sleeping", "level": level})))
}

async fn wake_up(State(gateway): State<Gateway>, parameters: Parameters) -> Reply {
    let all = parameters.get("tags").is_none();
    let mut parts = v1::WakeUpRequest { weights: all, kv_cache: all };
    for tag in parameters.all("tags") {
        match tag {
            "weights" => parts.weights = true,
            "kv_cache" => parts.kv_cache = true,
            // It ends a sleep at level 0, as any tag does.
            "scheduling" => {}
            _ => return Err(ApiError::invalid("tags", "each of tags must be weights or kv_cache")),
        }
    }
    let replies = gateway.wake_up(parameters.get("model"), parts).await?;
    let status = if any_is_paused(&replies) { "sleeping" } else { "awake" };
    let tags = (!all).then(|| Vec::from_iter(parameters.all("tags")));
    Ok(report(replies, json!({"status": status, "tags": tags})))
}

async fn update_weights_from_disk(
    State(gateway): State<Gateway>,
    parameters: Parameters,
    body: Body,
) -> Reply {
    let (model, update) = body.read(|fields| {
        fields.refuse(&[("load_format", &[r#""auto""#, r#""safetensors""#])])?;
        let update = WeightsUpdate {
            model_path: fields.required("model_path")?,
            abort_requests: fields.or_default("abort_all_requests")?,
            keep_paused: fields.or_default("keep_pause")?,
        };
        Ok((fields.optional::<String>("model")?, update))
    })?;
    if !(1..=PATH_BYTES_MAX).contains(&update.model_path.len()) {
        let message = format!("model_path must have 1 to {PATH_BYTES_MAX} bytes");
        return Err(ApiError::invalid("model_path", message));
    }
    let model = model.as_deref().or(parameters.get("model"));
    let replies = gateway.update_weights(model, update).await?;
    let fingerprint = replies.iter().flat_map(|reply| &reply.result).next();
    let more = json!({"message": "the workers have the new weights", "fingerprint": fingerprint});
    Ok(report(replies, more))
}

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

/// Those of the URL's query. A name may come several times.
pub(super) struct Parameters(Vec<(String, String)>);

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

    pub fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).last()
    }

    fn mode(&self) -> Result<v1::PauseMode, ApiError> {
        match self.get("mode") {
            None | Some("abort") => Ok(v1::PauseMode::Abort),
            Some("wait") => Ok(v1::PauseMode::Wait),
            Some("keep") => Ok(v1::PauseMode::Keep),
            Some(_) => Err(ApiError::invalid("mode", "mode must be abort, wait or keep")),
        }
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
