//! Takes a response from its first token to the store, and sends it whole or as events.

use std::sync::atomic::{AtomicBool, Ordering};

use baton_gateway::{Chunk, Error, ErrorKind, FinishReason, HeldAnswers, Sessions, Usage};
use baton_proto::inbound::aside;
use baton_sessions::{NewResponse, ResponseId};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::conversation::Added;
use super::events::{Events, Failure, Payload};
use super::items::{self, Item, Status};
use super::output::Output;
use super::stored::public_id;
use crate::http::send::EventResult;
use crate::http::unix_seconds;

/// Whether the last response could not be stored, so that a full store does not flood the log.
static IS_STORE_FAILING: AtomicBool = AtomicBool::new(false);

pub struct Run {
    pub id: ResponseId,
    pub head: Head,
    pub chunks: BoxStream<'static, Result<Chunk, Error>>,
    pub output: Output,
    pub events: Events,
    /// Even a stream holds its whole answer, for its last event.
    pub held: HeldAnswers,
    /// `None` if the client wants nothing stored.
    pub storage: Option<(Sessions, Added)>,
}

/// What a response says in every state.
#[derive(Serialize)]
pub struct Head {
    id: String,
    object: &'static str,
    created_at: u64,
    model: String,
    system_fingerprint: String,
    #[serde(flatten)]
    echo: Map<String, Value>,
}

#[derive(Clone, Copy)]
enum State<'a> {
    InProgress,
    Finished(FinishReason, Usage),
    Failed(&'a Failure),
}

impl Head {
    pub fn new(id: ResponseId, model: &str, fingerprint: &str, echo: Map<String, Value>) -> Self {
        Self {
            id: public_id(id),
            object: "response",
            created_at: unix_seconds(),
            model: model.to_owned(),
            system_fingerprint: fingerprint.to_owned(),
            echo,
        }
    }

    fn body(&self, state: State<'_>, output: &[Item], store: bool) -> Box<RawValue> {
        #[derive(Serialize)]
        struct Body<'a> {
            #[serde(flatten)]
            head: &'a Head,
            status: Status,
            completed_at: Option<u64>,
            incomplete_details: Option<Value>,
            error: Option<&'a Failure>,
            output: &'a [Item],
            usage: Option<Value>,
            store: bool,
        }

        let (status, usage, error) = match state {
            State::InProgress => (Status::InProgress, None, None),
            State::Finished(FinishReason::Length, usage) => (Status::Incomplete, Some(usage), None),
            State::Finished(_, usage) => (Status::Completed, Some(usage), None),
            State::Failed(failure) => (Status::Failed, None, Some(failure)),
        };
        let body = Body {
            head: self,
            status,
            completed_at: (status == Status::Completed).then(unix_seconds),
            incomplete_details: (status == Status::Incomplete)
                .then(|| json!({"reason": "max_output_tokens"})),
            error,
            output,
            usage: usage.map(usage_json),
            store,
        };
        to_raw_value(&body).expect("a response's keys are strings")
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    })
}

impl Run {
    /// The response's body, and what counts its memory.
    pub async fn into_whole(mut self) -> Result<(Box<RawValue>, HeldAnswers), Error> {
        loop {
            if let Some(body) = self.advance().await? {
                return Ok((body, self.held));
            }
        }
    }

    pub fn into_events(mut self) -> impl Stream<Item = EventResult> {
        let response = &*self.head.body(State::InProgress, &[], self.storage.is_some());
        self.events.add("response.created", Payload::Response { response });
        self.events.add("response.in_progress", Payload::Response { response });
        let first = self.events.take();
        let rest = stream::unfold(Some(self), async |run| {
            let mut run = run?;
            let is_over = run.advance().await.map(|body| body.is_some()).unwrap_or_else(|error| {
                run.fail(&error);
                true
            });
            Some((stream::iter(run.events.take()), (!is_over).then_some(run)))
        });
        stream::iter(first).chain(rest.flatten())
    }

    /// Takes the next chunk. After the last one, stores the response and gives its body.
    async fn advance(&mut self) -> Result<Option<Box<RawValue>>, Error> {
        let mut chunk = self.chunks.try_next().await?.expect("a finish or an error is last");
        self.held.add(&chunk)?;
        let finish = chunk.finish.take();
        self.output.push(chunk, &mut self.events);
        let Some(finish) = finish else { return Ok(None) };

        let (state, bytes) = (State::Finished(finish.reason, finish.usage), self.held.bytes());
        aside(bytes, || self.output.finish(&finish, &mut self.events));
        let body = |store| aside(bytes, || self.head.body(state, &self.output.items, store));
        let mut stored = None;
        if let Some((sessions, added)) = &self.storage {
            let body = body(true);
            stored =
                store(sessions, self.id, added, &self.output.items, &body).await.then_some(body);
        }
        let body = stored.unwrap_or_else(|| body(false));
        let r#type = match finish.reason {
            FinishReason::Length => "response.incomplete",
            _ => "response.completed",
        };
        aside(bytes, || self.events.add(r#type, Payload::Response { response: &body }));
        Ok(Some(body))
    }

    fn fail(&mut self, error: &Error) {
        let (r#type, code) = match error.kind() {
            ErrorKind::ResourceExhausted => ("rate_limit_error", "rate_limit_exceeded"),
            _ => ("server_error", "server_error"),
        };
        let error = &Failure { r#type, code, message: error.to_string() };
        self.events
            .add("error", Payload::Error { code, message: &error.message, param: None, error });
        self.output.break_off();
        let response = &*self.head.body(State::Failed(error), &self.output.items, false);
        self.events.add("response.failed", Payload::Response { response });
    }
}

/// False if the store has no room or is away. The answer is worth sending all the same.
async fn store(
    sessions: &Sessions,
    id: ResponseId,
    added: &Added,
    output: &[Item],
    body: &RawValue,
) -> bool {
    let (follows, input, body) = (added.follows.as_ref(), &added.input, body.get().as_bytes());
    let output = &aside(body.len(), || items::encode(output));
    let new = NewResponse { id, follows, input, output, body, has_images: added.has_images };
    let outcome = sessions.responses().put(new).await;
    let was_failing = IS_STORE_FAILING.swap(outcome.is_err(), Ordering::Relaxed);
    if let (Err(error), false) = (&outcome, was_failing) {
        tracing::warn!(%error, "responses are sent without being stored");
    }
    outcome.is_ok()
}
