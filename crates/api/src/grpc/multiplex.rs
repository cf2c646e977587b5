//! Many requests over one call.

use std::collections::HashMap;
use std::time::Instant;

use baton_gateway::{Error, Sessions, TraceContext, check_request_id};
use baton_proto::v1::multiplex_request::Action;
use baton_proto::v1::multiplex_response::Event;
use baton_proto::v1::{self, MultiplexRequest, MultiplexResponse};
use futures::stream::{self, AbortHandle, BoxStream, SelectAll};
use futures::{FutureExt, Stream, StreamExt, TryFutureExt, TryStreamExt};
use tonic::{Code, Status, Streaming};

use super::convert;
use crate::access::Caller;
use crate::refusals::{GRPC, Refusals};
use crate::rpc::status;

/// Requests in flight on one call. One more fails with `RESOURCE_EXHAUSTED`.
pub const IN_FLIGHT_MAX: usize = 1024;

/// Dropping the stream, as the server does when the client leaves, cancels every request.
pub fn serve(
    sessions: Sessions,
    refusals: Refusals,
    caller: Caller,
    requests: Streaming<MultiplexRequest>,
    deadline: Option<Instant>,
    trace: TraceContext,
) -> impl Stream<Item = Result<MultiplexResponse, Status>> {
    let call = Call {
        sessions,
        refusals,
        caller,
        requests,
        deadline,
        trace,
        client_is_sending: true,
        in_flight: HashMap::new(),
        answers: SelectAll::new(),
    };
    stream::try_unfold(call, async |mut call| Ok(call.next().await?.map(|event| (event, call))))
}

struct Call {
    sessions: Sessions,
    refusals: Refusals,
    caller: Caller,
    requests: Streaming<MultiplexRequest>,
    /// The call's, and so each of its requests'.
    deadline: Option<Instant>,
    trace: TraceContext,
    client_is_sending: bool,
    /// An id is free again from the moment that its last event is produced.
    in_flight: HashMap<String, InFlight>,
    answers: SelectAll<BoxStream<'static, MultiplexResponse>>,
}

struct InFlight {
    abort: AbortHandle,
    /// A cancelled turn is in flight until its session is free for the next.
    is_turn: bool,
}

impl Call {
    async fn next(&mut self) -> Result<Option<MultiplexResponse>, Status> {
        loop {
            tokio::select! {
                request = self.requests.message(), if self.client_is_sending => {
                    let request = request.inspect_err(|it| self.refusals.record_unread(GRPC, it));
                    let Some(MultiplexRequest { request_id, action }) = request? else {
                        self.client_is_sending = false;
                        continue;
                    };
                    if let Err(status) = self.act(&request_id, action) {
                        if status.code() != Code::Cancelled {
                            self.refusals.record_on_stream(GRPC, &request_id, &status);
                        }
                        return Ok(Some(tagged(request_id, Err(status))));
                    }
                }
                Some(event) = self.answers.next() => {
                    if is_last(&event) {
                        self.in_flight.remove(&event.request_id);
                    }
                    return Ok(Some(event));
                }
                else => return Ok(None),
            }
        }
    }

    /// An error is the event to send for `id`.
    fn act(&mut self, id: &str, action: Option<Action>) -> Result<(), Status> {
        check_request_id(id).map_err(status)?;
        if id.is_empty() {
            return Err(Status::invalid_argument("request_id is empty; name each request"));
        }
        match (action, self.in_flight.contains_key(id)) {
            (Some(Action::Cancel(_)), _) => self.cancel(id),
            (_, true) => Err(Status::already_exists(format!(
                "request_id {id:?} is already in flight on this call; choose another"
            ))),
            (Some(Action::Generate(request)), false) => self.start(id, request),
            (None, false) => Err(Status::invalid_argument("set either generate or cancel")),
        }
    }

    fn start(&mut self, id: &str, request: v1::GenerateRequest) -> Result<(), Status> {
        if self.in_flight.len() >= IN_FLIGHT_MAX {
            return Err(Status::resource_exhausted(format!(
                "this call has its limit of {IN_FLIGHT_MAX} requests in flight; wait for one to end"
            )));
        }
        let request = v1::GenerateRequest { request_id: id.to_owned(), ..request };
        let (place, mut request, fanout) = convert::generate_request(request).map_err(status)?;
        request.deadline = self.deadline;
        request.trace = self.trace.clone();
        let (tag, is_turn) = (id.to_owned(), place.session_id.is_some());
        let (sessions, session_is_free) = self.caller.sessions(&self.sessions)?.witnessed();
        let (refusals, refused_id) = (self.refusals.clone(), id.to_owned());
        let record = move |error: &Error| {
            refusals.record_on_stream(GRPC, &refused_id, &status(error.clone()));
        };
        let reply = async move { sessions.generate_choices(place, request, fanout).await };
        let reply = reply.inspect_err(record);
        let responses = reply.map_ok(convert::responses).try_flatten_stream().map_err(status);

        let (responses, abort) = stream::abortable(responses);
        self.in_flight.insert(id.to_owned(), InFlight { abort: abort.clone(), is_turn });
        let end = async move {
            if !(is_turn && abort.is_aborted()) {
                return stream::iter(None);
            }
            session_is_free.await;
            stream::iter(Some(Err(cancelled())))
        };
        let answer = responses.chain(end.flatten_stream());
        self.answers.push(answer.map(move |item| tagged(tag.clone(), item)).boxed());
        Ok(())
    }

    fn cancel(&mut self, id: &str) -> Result<(), Status> {
        let Some(InFlight { abort, is_turn }) = self.in_flight.get(id) else { return Ok(()) };
        abort.abort();
        if *is_turn {
            return Ok(());
        }
        self.in_flight.remove(id);
        Err(cancelled())
    }
}

fn cancelled() -> Status {
    Status::cancelled("the client cancelled the request")
}

fn tagged(request_id: String, item: Result<v1::GenerateResponse, Status>) -> MultiplexResponse {
    let event = match item {
        Ok(response) => Event::Response(response),
        Err(status) => Event::Error(v1::RequestError {
            code: status.code().into(),
            message: status.message().to_owned(),
        }),
    };
    MultiplexResponse { request_id, event: Some(event) }
}

fn is_last(response: &MultiplexResponse) -> bool {
    !matches!(&response.event, Some(Event::Response(part)) if part.usage.is_none())
}
