//! Runs a request and sends its answer, whole or as server-sent events.
//!
//! When a client leaves, the server drops the handler or the body, and with it the generation,
//! which cancels the request.

use std::time::Duration;

use axum::Json;
use axum::http::HeaderValue;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use baton_gateway::{Chunk, FinishReason, Gateway, GenerateRequest, Generation};
use futures::{Stream, StreamExt, stream};
use serde::Serialize;

use super::error::ApiError;
use super::options::Delivery;
use super::{REQUEST_ID, unix_seconds};

/// A stream that is silent for this long gets a comment, well before proxies give up on it.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// What differs between the answers of two endpoints.
pub(super) trait Shape: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// The endpoint's name for a field that the gateway blames.
    fn param(&self, field: &'static str) -> &'static str;

    /// The choice for a whole answer.
    fn whole(&mut self, answer: &Chunk) -> impl Serialize;

    /// The choice for the next chunk of a stream.
    fn delta(&mut self, chunk: &Chunk) -> impl Serialize;
}

/// One of the answers to a request, around the `content` that its endpoint gives it.
#[derive(Serialize)]
pub(super) struct Choice<C, L> {
    index: u32,
    #[serde(flatten)]
    content: C,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
}

impl<C, L> Choice<C, L> {
    pub fn new(chunk: &Chunk, content: C, logprobs: Option<L>) -> Self {
        let finish_reason = chunk.finish.as_ref().map(|finish| match finish.reason {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
        });
        Self { index: 0, content, logprobs, finish_reason }
    }
}

pub(super) async fn answer<S: Shape>(
    gateway: &Gateway,
    request: GenerateRequest,
    delivery: Delivery,
    mut shape: S,
) -> Result<Response, ApiError> {
    let generation = gateway.generate(request).await.map_err(|error| ApiError {
        param: error.field().map(|field| shape.param(field).to_owned()),
        ..error.into()
    })?;
    let request_id = HeaderValue::from_str(generation.request_id()).ok();
    let mut response = match delivery {
        Delivery::Whole => {
            let head = Head::new(&generation, S::ID_PREFIX, S::OBJECT);
            let answer = generation.collect_all().await?;
            Json(head.with(&[shape.whole(&answer)], Usage::of(&answer))).into_response()
        }
        Delivery::Stream { include_usage } => {
            let head = Head::new(&generation, S::ID_PREFIX, S::CHUNK_OBJECT);
            event_stream(events(generation, head, shape, include_usage), KEEP_ALIVE_INTERVAL)
        }
    };
    response.headers_mut().extend(request_id.map(|id| (REQUEST_ID, id)));
    Ok(response)
}

type EventResult = Result<Event, axum::Error>;

fn event_stream(
    events: impl Stream<Item = EventResult> + Send + 'static,
    keep_alive_interval: Duration,
) -> Response {
    let keep_alive = KeepAlive::new().interval(keep_alive_interval).text("keep-alive");
    // Without this header, nginx gathers the tokens into large blocks.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(keep_alive)).into_response()
}

fn events(
    chunks: impl Stream<Item = Result<Chunk, baton_gateway::Error>>,
    head: Head,
    mut shape: impl Shape,
    include_usage: bool,
) -> impl Stream<Item = EventResult> {
    let chunks = chunks.flat_map(move |chunk| {
        let events = match chunk {
            Ok(chunk) => {
                let has_news =
                    !chunk.text.is_empty() || !chunk.logprobs.is_empty() || chunk.finish.is_some();
                let usage = Usage::of(&chunk).filter(|_| include_usage);
                [
                    has_news.then(|| event(head.with(&[shape.delta(&chunk)], None))),
                    usage.map(|usage| event(head.with::<()>(&[], Some(usage)))),
                ]
            }
            Err(error) => [Some(event(ApiError::from(error).body())), None],
        };
        stream::iter(events.into_iter().flatten())
    });
    chunks.chain(stream::iter([Ok(Event::default().data("[DONE]"))]))
}

/// Serializes in one piece, since `Event::json_data` scans each small write for line breaks.
fn event(data: impl Serialize) -> EventResult {
    Ok(Event::default().data(serde_json::to_string(&data).map_err(axum::Error::new)?))
}

/// The fields that every chunk of one answer repeats.
#[derive(Serialize)]
struct Head {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    system_fingerprint: String,
}

impl Head {
    fn new(generation: &Generation, id_prefix: &str, object: &'static str) -> Self {
        let model = generation.model();
        Self {
            id: format!("{id_prefix}-{}", generation.request_id()),
            object,
            created: unix_seconds(),
            model: model.name.clone(),
            system_fingerprint: model.fingerprint.clone(),
        }
    }

    fn with<'a, C: Serialize>(&'a self, choices: &'a [C], usage: Option<Usage>) -> impl Serialize {
        #[derive(Serialize)]
        struct Body<'a, C> {
            #[serde(flatten)]
            head: &'a Head,
            choices: &'a [C],
            #[serde(skip_serializing_if = "Option::is_none")]
            usage: Option<Usage>,
        }

        Body { head: self, choices, usage }
    }
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: u32,
    completion_tokens: u32,
    total_tokens: u32,
    prompt_tokens_details: PromptTokensDetails,
}

#[derive(Serialize)]
struct PromptTokensDetails {
    cached_tokens: u32,
}

impl Usage {
    fn of(chunk: &Chunk) -> Option<Self> {
        let usage = chunk.finish.as_ref()?.usage;
        Some(Self {
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.completion_tokens,
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
            prompt_tokens_details: PromptTokensDetails { cached_tokens: usage.cached_tokens },
        })
    }
}

#[cfg(test)]
mod tests {
    use baton_gateway::Error;
    use serde_json::{Value, json};

    use super::*;
    use crate::http::completions::CompletionShape;

    #[tokio::test]
    async fn a_silent_stream_gets_comments() {
        let response = event_stream(stream::pending(), Duration::from_millis(1));
        let first = response.into_body().into_data_stream().next().await;
        assert_eq!(first.unwrap().unwrap(), ": keep-alive\n\n");
    }

    #[tokio::test]
    async fn a_stream_that_breaks_off_ends_with_its_error() {
        let text = |text: &str| Ok(Chunk { text: text.into(), ..Chunk::default() });
        let chunks = stream::iter([text("a\n\ndata: b"), text(""), Err(Error::SlowConsumer)]);
        let head = Head {
            id: "id".into(),
            object: "object",
            created: 0,
            model: "model".into(),
            system_fingerprint: "fingerprint".into(),
        };
        let events = events(chunks, head, CompletionShape::new(false), true);
        let body = event_stream(events, KEEP_ALIVE_INTERVAL).into_body();
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();

        let data: Vec<_> = str::from_utf8(&body).unwrap().split_terminator("\n\n").collect();
        let [first, error, "data: [DONE]"] = data[..] else { panic!("{data:?}") };
        let parse = |event: &str| serde_json::from_str::<Value>(&event["data: ".len()..]).unwrap();
        assert_eq!(parse(first)["choices"][0]["text"], "a\n\ndata: b");
        assert_eq!(parse(error)["error"]["message"], json!(Error::SlowConsumer.to_string()));
    }
}
