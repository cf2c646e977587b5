//! The HTTP front: OpenAI's APIs with vLLM's extensions, Anthropic's, and KServe's.

mod about;
mod admin;
mod answer;
mod anthropic;
mod chat;
mod completions;
mod connections;
mod content;
mod errors;
mod extras;
mod generate;
mod kserve;
mod messages;
mod models;
mod npy;
mod pooling;
mod port;
mod probes;
mod responses;
mod send;
mod tokens;

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::{get, post};
use baton_gateway::Sessions;

pub use self::probes::serve_probes;
use crate::Monitor;
use crate::access::Port;
use crate::openai::options::REQUEST_ID;

/// Answers on `port` until `shutdown` resolves and the open requests have ended.
pub async fn serve(
    port: impl Into<Port>,
    sessions: Sessions,
    sequence_idle_limit: Duration,
    monitor: Arc<dyn Monitor>,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let port = port.into();
    let refusals = port.terms.refusals.clone();
    let kserve = crate::kserve::Service::new(sessions.clone(), sequence_idle_limit, refusals);
    let router = router(sessions, kserve, monitor, port.terms.hides_openapi);
    port::serve(port, router, shutdown).await
}

fn router(
    sessions: Sessions,
    kserve: crate::kserve::Service,
    monitor: Arc<dyn Monitor>,
    hides_openapi: bool,
) -> Router {
    let openapi = if hides_openapi { get(errors::unknown_route) } else { get(about::openapi) };
    Router::new()
        .route("/v1/completions", post(answer::create::<completions::CompletionShape>))
        .route("/v1/chat/completions", post(answer::create::<chat::ChatShape>))
        .route("/inference/v1/generate", post(answer::create::<generate::GenerateShape>))
        .route("/v1/embeddings", post(pooling::embeddings))
        .route("/v1/rerank", post(pooling::rerank))
        .route("/v2/rerank", post(pooling::rerank))
        .route("/rerank", post(pooling::rerank))
        .route("/v1/score", post(pooling::score))
        .route("/score", post(pooling::score))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/version", get(about::version))
        .route("/openapi.json", openapi)
        .route("/ready", get(probes::ready))
        .with_state(sessions.gateway().clone())
        .merge(admin::routes(sessions.gateway().clone()))
        .merge(responses::routes(sessions))
        .merge(kserve::routes(kserve))
        .merge(probes::of_process(monitor))
        .fallback(errors::unknown_route)
        .method_not_allowed_fallback(errors::wrong_method)
        // The port has received the body within its own limits.
        .layer(DefaultBodyLimit::disable())
}

async fn echo_request_id(request: Request, next: Next) -> Response {
    let id = request.headers().get(REQUEST_ID).cloned();
    let mut response = next.run(request).await;
    if let Some(id) = id {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

/// The present, as OpenAI's `created` fields have it.
fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
