//! Runs a request and sends its answer, whole or as server-sent events.
//!
//! When a client leaves, the server drops the handler or the body, and with it the generation,
//! which cancels the request.

use axum::http::HeaderMap;
use axum::response::Response;
use axum::response::sse::Event;
use baton_core::TokenId;
use baton_gateway::{ChoiceChunk, Chunk, Fanout, GenerateRequest, HeldAnswers, Stop};
use baton_proto::inbound::aside;
use futures::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value;

use super::extras::{Extras, PromptExtras};
use super::port::Own;
use super::send::{EventResult, event, event_stream, held_json, with_request_id};
use super::{npy, unix_seconds};
use crate::openai::error::ApiError;
use crate::openai::fields::{Body, Fields};
use crate::openai::options::Delivery;

/// What a body asks for.
pub(super) struct Asked<S> {
    pub request: GenerateRequest,
    pub fanout: Fanout,
    pub delivery: Delivery,
    pub shape: S,
}

/// What differs between two endpoints. Each choice has its own copy.
pub(super) trait Shape: Clone + Send + 'static {
    fn read(fields: &Fields, headers: &HeaderMap) -> Result<Asked<Self>, ApiError>;

    fn identity(request_id: &str, is_stream: bool) -> Identity;

    /// The endpoint's name for a field that the gateway blames.
    fn param(&self, field: &'static str) -> &'static str;

    fn extras(&self) -> Extras;

    /// What stands beside the choices of a response that has `chunk`.
    fn beside_choices<'a>(&self, chunk: &'a Chunk) -> PromptExtras<'a>;

    /// The choice for a whole answer.
    fn whole(&mut self, index: usize, answer: &Chunk) -> impl Serialize;

    /// The choice for the next chunk of a stream.
    fn delta(&mut self, index: usize, chunk: &Chunk) -> impl Serialize;
}

/// The fields that say which request a response belongs to, and what kind it is.
#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Identity {
    OpenAi { id: String, object: &'static str },
    Generate { request_id: String, output_mode: &'static str },
}

/// One of the answers to a request, around the `content` that its endpoint gives it.
#[derive(Serialize)]
pub(super) struct Choice<'a, C, L> {
    index: usize,
    #[serde(flatten)]
    content: C,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    /// Once there is a finish: a string, a token id or null.
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [TokenId]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<String>,
}

impl<'a, C, L> Choice<'a, C, L> {
    pub fn new(
        index: usize,
        chunk: &'a Chunk,
        extras: Extras,
        content: C,
        logprobs: Option<L>,
    ) -> Self {
        let finish_reason = chunk.finish.as_ref().map(|finish| finish.reason.name());
        let stop_reason = chunk.finish.as_ref().map(|finish| match &finish.stop {
            Some(Stop::String(text)) => text.as_str().into(),
            Some(Stop::Token(id)) => (*id).into(),
            None => Value::Null,
        });
        let token_ids = extras.token_ids(chunk);
        let routed_experts = chunk.routed_experts.as_ref().map(npy::encode);
        Self { index, content, logprobs, finish_reason, stop_reason, token_ids, routed_experts }
    }
}

pub(super) async fn create<S: Shape>(
    Own(gateway): Own,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let Asked { request, fanout, delivery, shape } =
        body.read(|fields| S::read(fields, &headers))?;
    if matches!(delivery, Delivery::Whole) {
        HeldAnswers::check(&request, &fanout)?;
    }
    let started = gateway.generate_choices(request, fanout).await;
    let (model, choices) =
        started.map_err(|it| ApiError::of_route(it, |field| shape.param(field)))?;
    let opening = &choices.openings[0];
    let request_id = opening.request_id.clone();
    let head = Head {
        identity: S::identity(&request_id, !matches!(delivery, Delivery::Whole)),
        created: unix_seconds(),
        model,
        system_fingerprint: opening.fingerprint.clone(),
    };
    let mut shapes = vec![shape; choices.openings.len()];
    let response = match delivery {
        Delivery::Whole => {
            let mut held = HeldAnswers::default();
            let (answers, usage) = choices.collect_all(&mut held).await?;
            let prompt = shapes[0].beside_choices(&answers[0]);
            let pairs = shapes.iter_mut().zip(&answers).enumerate();
            let choices = pairs.map(|(index, (shape, answer))| shape.whole(index, answer));
            let json = aside(held.bytes(), || {
                serde_json::to_vec(&head.with(
                    &choices.collect::<Vec<_>>(),
                    prompt,
                    Some(usage.into()),
                ))
            });
            held_json(json.expect("an answer's keys are strings"), held)
        }
        Delivery::Stream { include_usage } => {
            event_stream(events(choices, head, shapes, include_usage))
        }
    };
    Ok(with_request_id(response, &request_id))
}

fn events(
    chunks: impl Stream<Item = Result<ChoiceChunk, baton_gateway::Error>>,
    head: Head,
    mut shapes: Vec<impl Shape>,
    include_usage: bool,
) -> impl Stream<Item = EventResult> {
    let chunks = chunks.flat_map(move |chunk| {
        let events = match chunk {
            Ok(ChoiceChunk { index, chunk, usage }) => {
                let usage = usage.filter(|_| include_usage).map(Usage::from);
                let shape = &mut shapes[index];
                let (extras, prompt) = (shape.extras(), shape.beside_choices(&chunk));
                let is_sent = has_news(&chunk) || extras.token_ids(&chunk).is_some();
                [
                    is_sent.then(|| event(head.with(&[shape.delta(index, &chunk)], prompt, None))),
                    usage.map(|it| event(head.with::<()>(&[], PromptExtras::default(), Some(it)))),
                ]
            }
            Err(error) => [Some(event(ApiError::from(error).body())), None],
        };
        stream::iter(events.into_iter().flatten())
    });
    chunks.chain(stream::iter([Ok(Event::default().data("[DONE]"))]))
}

/// False if the chunk's tokens are all held back.
fn has_news(chunk: &Chunk) -> bool {
    let has_text = !chunk.parts.is_empty() || chunk.echo.is_some();
    has_text
        || !chunk.logprobs.is_empty()
        || chunk.routed_experts.is_some()
        || chunk.finish.is_some()
}

/// The fields that every chunk of one answer repeats.
#[derive(Serialize)]
struct Head {
    #[serde(flatten)]
    identity: Identity,
    created: u64,
    model: String,
    system_fingerprint: String,
}

impl Head {
    fn with<'a, C: Serialize>(
        &'a self,
        choices: &'a [C],
        prompt: PromptExtras<'a>,
        usage: Option<Usage>,
    ) -> impl Serialize {
        #[derive(Serialize)]
        struct Body<'a, C> {
            #[serde(flatten)]
            head: &'a Head,
            choices: &'a [C],
            #[serde(flatten)]
            prompt: PromptExtras<'a>,
            #[serde(skip_serializing_if = "Option::is_none")]
            usage: Option<Usage>,
        }

        Body { head: self, choices, prompt, usage }
    }
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: u32,
    completion_tokens: u32,
    total_tokens: u32,
    prompt_tokens_details: PromptTokensDetails,
    completion_tokens_details: CompletionTokensDetails,
}

#[derive(Serialize)]
struct CompletionTokensDetails {
    reasoning_tokens: u32,
}

#[derive(Serialize)]
struct PromptTokensDetails {
    cached_tokens: u32,
}

impl From<baton_gateway::Usage> for Usage {
    fn from(usage: baton_gateway::Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.completion_tokens,
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
            prompt_tokens_details: PromptTokensDetails { cached_tokens: usage.cached_tokens },
            completion_tokens_details: CompletionTokensDetails {
                reasoning_tokens: usage.reasoning_tokens,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_gateway::Error;
    use baton_text::Part;
    use serde_json::json;

    use super::*;
    use crate::http::completions::CompletionShape;

    #[tokio::test]
    async fn a_stream_that_breaks_off_ends_with_its_error() {
        let text = |text: &str| {
            let chunk = Chunk { parts: Part::Text(text.into()).into(), ..Chunk::default() };
            Ok(ChoiceChunk { index: 0, chunk, usage: None })
        };
        let chunks = stream::iter([text("a\n\ndata: b"), text(""), Err(Error::SlowConsumer)]);
        let head = Head {
            identity: CompletionShape::identity("id", true),
            created: 0,
            model: "model".into(),
            system_fingerprint: "fingerprint".into(),
        };
        let events = events(chunks, head, vec![CompletionShape::default()], true);
        let body = event_stream(events).into_body();
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();

        let data: Vec<_> = str::from_utf8(&body).unwrap().split_terminator("\n\n").collect();
        let [first, error, "data: [DONE]"] = data[..] else { panic!("{data:?}") };
        let parse = |event: &str| serde_json::from_str::<Value>(&event["data: ".len()..]).unwrap();
        assert_eq!(parse(first)["choices"][0]["text"], "a\n\ndata: b");
        assert_eq!(parse(error)["error"]["message"], json!(Error::SlowConsumer.to_string()));
    }
}
