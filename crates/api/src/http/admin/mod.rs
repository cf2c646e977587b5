//! The routes that change a model's workers, under vLLM's and SGLang's names.
//! Invariant: each needs an admin's key, even on a port that has no keys.

mod adapters;
mod parameters;
mod report;
mod transfer;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use baton_gateway::{Gateway, WeightsSource, WeightsUpdate, WorkerReply};
use baton_proto::v1;
use serde_json::json;

use self::parameters::{NoBody, Parameters, text};
use self::report::report;
use crate::access::Caller;
use crate::openai::error::ApiError;
use crate::openai::fields::Body;

type Reply = Result<Response, ApiError>;

pub(super) fn routes(gateway: Gateway) -> Router {
    Router::new()
        .route("/v1/load_lora_adapter", post(adapters::load))
        .route("/v1/unload_lora_adapter", post(adapters::unload))
        .route("/reset_prefix_cache", post(reset_prefix_cache))
        .route("/pause", post(pause))
        .route("/resume", post(resume))
        .route("/is_paused", get(is_paused))
        .route("/sleep", post(sleep))
        .route("/wake_up", post(wake_up))
        .route("/is_sleeping", get(is_sleeping))
        .route("/update_weights_from_disk", post(update_weights_from_disk))
        .route("/get_world_size", get(transfer::world_size))
        .route("/init_weight_transfer_engine", post(transfer::init))
        .route("/start_weight_update", post(transfer::start))
        .route("/update_weights", post(transfer::receive))
        .route("/finish_weight_update", post(transfer::finish))
        .route("/shutdown_weight_transfer_engine", post(transfer::shut_down))
        .route_layer(middleware::from_fn(admins_only))
        .with_state(gateway)
}

async fn admins_only(request: Request, next: Next) -> Reply {
    Caller::of(request.extensions())?.check_admin_key()?;
    Ok(next.run(request).await)
}

async fn reset_prefix_cache(
    State(gateway): State<Gateway>,
    parameters: Parameters,
    _: NoBody,
) -> Reply {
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

async fn pause(State(gateway): State<Gateway>, parameters: Parameters, _: NoBody) -> Reply {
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
    let replies = gateway.resume(parameters.get("model")).await?;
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

async fn sleep(State(gateway): State<Gateway>, parameters: Parameters, _: NoBody) -> Reply {
    let level = parameters.get("level").unwrap_or("1").parse().ok().filter(|level| *level <= 2);
    let level = level.ok_or_else(|| ApiError::invalid("level", "level must be 0, 1 or 2"))?;
    let replies = gateway.sleep(parameters.get("model"), level, parameters.mode()?).await?;
    Ok(report(replies, json!({"status": "sleeping", "level": level})))
}

async fn wake_up(State(gateway): State<Gateway>, parameters: Parameters, _: NoBody) -> Reply {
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
            source: WeightsSource::Folder(text(fields, "model_path")?),
            abort_requests: fields.or_default("abort_all_requests")?,
            keep_paused: fields.or_default("keep_pause")?,
        };
        Ok((fields.optional::<String>("model")?, update))
    })?;
    update_weights(&gateway, model.as_deref().or(parameters.get("model")), update).await
}

async fn update_weights(gateway: &Gateway, model: Option<&str>, update: WeightsUpdate) -> Reply {
    let replies = gateway.update_weights(model, update).await?;
    let fingerprint = replies.iter().flat_map(|reply| &reply.result).next();
    let more = json!({"message": "the workers have the new weights", "fingerprint": fingerprint});
    Ok(report(replies, more))
}
