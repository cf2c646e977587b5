//! Anthropic's `POST /v1/messages` and `POST /v1/messages/count_tokens`.

mod conversation;
mod events;
mod reply;
mod request;
#[cfg(test)]
mod tests;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use axum::response::Response;
use baton_gateway::{Choices, Fanout, Gateway, HeldAnswers, Reply};
use baton_proto::inbound::aside;
use futures::StreamExt;
use serde_json::{Value, json};

use self::reply::Head;
use super::port::Own;
use super::send::{event_stream, held_json, named_event, with_request_id};
use crate::openai::error::ApiError;
use crate::openai::fields::Body;
use crate::openai::options;

/// Where Anthropic's clients look for the id.
const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

pub(super) async fn create(
    Own(gateway): Own,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let (request, is_stream) = body.read(|fields| {
        Ok((request::read(fields, &headers)?, fields.or_default::<bool>("stream")?))
    })?;
    if !is_stream {
        HeldAnswers::check(&request, &Fanout::default())?;
    }
    let (max_tokens, stop_sequences) = (request.max_tokens, request.stop.clone());
    let generation = gateway.generate(request).await?;
    let request_id = generation.request_id().to_owned();
    let head = Head::new(&generation, max_tokens, stop_sequences);
    let mut response = if is_stream {
        let named = |event: Value| named_event(event["type"].as_str().expect("a type"), &event);
        event_stream(events::of_answer(head, generation).map(named))
    } else {
        let mut held = HeldAnswers::default();
        let (answers, _) = Choices::from(Reply::from(generation)).collect_all(&mut held).await?;
        let json = aside(held.bytes(), || serde_json::to_vec(&head.message(&answers[0])));
        held_json(json.expect("an answer's keys are strings"), held)
    };
    let id = HeaderValue::from_str(&request_id);
    response.headers_mut().extend(id.map(|id| (ANTHROPIC_REQUEST_ID, id)));
    Ok(with_request_id(response, &request_id))
}

pub(super) async fn count_tokens(
    State(gateway): State<Gateway>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let (prompt, model) = body.read(|it| Ok((request::prompt(it)?, options::model(it)?)))?;
    let tokenized = gateway.tokenize(model.as_deref(), prompt).await?;
    Ok(Json(json!({"input_tokens": tokenized.tokens.len()})))
}
