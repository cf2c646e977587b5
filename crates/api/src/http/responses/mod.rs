//! OpenAI's Responses API. A request is the chat of its instructions, the items of the responses
//! that it follows and its own input.

mod conversation;
mod events;
mod input;
mod items;
mod output;
mod request;
mod run;
mod stored;
mod tools;

use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use baton_gateway::{Error, Fanout, GenerateRequest, HeldAnswers, Prompt, Sessions};
use baton_sessions::ResponseId;
use baton_text::Chat;
use futures::StreamExt;
use serde_json::json;

use self::events::Events;
use self::output::Output;
use self::run::{Head, Run};
use super::send::{event_stream, held_json, with_request_id};
use crate::access::Caller;
use crate::openai::error::ApiError;
use crate::openai::fields::Body;

pub(super) fn routes(sessions: Sessions) -> Router {
    Router::new()
        .route("/v1/responses", post(create))
        .route("/v1/responses/input_tokens", post(count_tokens))
        .route("/v1/responses/{id}", get(stored::retrieve).delete(stored::delete))
        .route("/v1/responses/{id}/input_items", get(stored::input_items))
        .with_state(sessions)
}

/// The gateway and its store as the caller's tenant.
struct OwnSessions(Sessions);

impl FromRequestParts<Sessions> for OwnSessions {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, all: &Sessions) -> Result<Self, ApiError> {
        Ok(Self(Caller::of(&parts.extensions)?.sessions(all)?))
    }
}

async fn create(
    OwnSessions(sessions): OwnSessions,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let (request, id) = (body.read(|it| request::read(it, &headers))?, ResponseId::random());
    HeldAnswers::check(&request.generate, &Fanout::default())?;
    let (messages, added) = request.sources.assemble(sessions.responses(), id).await?;
    let prompt = Prompt::Chat(Chat { messages, ..request.chat });
    let started = sessions.gateway().generate(GenerateRequest { prompt, ..request.generate }).await;
    let generation = started.map_err(refusal)?;
    let request_id = generation.request_id().to_owned();
    let run = Run {
        id,
        head: Head::new(id, &generation.model().name, generation.fingerprint(), request.echo),
        chunks: generation.boxed(),
        output: Output::new(id, request.tool_names),
        events: Events::new(request.is_streamed),
        held: HeldAnswers::default(),
        storage: request.is_stored.then_some((sessions, added)),
    };
    let response = if request.is_streamed {
        event_stream(run.into_events())
    } else {
        let (body, held) = run.into_whole().await?;
        held_json(Box::<str>::from(body).into_boxed_bytes().into(), held)
    };
    Ok(with_request_id(response, &request_id))
}

async fn count_tokens(
    OwnSessions(sessions): OwnSessions,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let request = body.read(|fields| request::read(fields, &headers))?;
    let (messages, _) =
        request.sources.assemble(sessions.responses(), ResponseId::random()).await?;
    let prompt = Prompt::Chat(Chat { messages, ..request.chat });
    let tokenized = sessions.gateway().tokenize(request.generate.model.as_deref(), prompt).await;
    let count = tokenized.map_err(refusal)?.tokens.len();
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": count})).into_response())
}

fn refusal(error: Error) -> ApiError {
    ApiError::of_route(error, request::param)
}
