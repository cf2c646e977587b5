//! The unfinished requests of one link, under the gateway's ids and the step loop's.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};
use std::{mem, panic};

use baton_core::{FinishReason, Request, RequestId, RequestOutput};
use baton_engine::{AdmitError, SubmitError};
use baton_proto::link::End;
use baton_proto::v1;
use baton_telemetry::Span;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time;
use tonic::Status;

use crate::Worker;
use crate::adapters::AdapterUse;
use crate::handoff::Import;
use crate::images::Held;
use crate::spans::RequestSpans;

struct Unfinished {
    link_id: u64,
    arrived: Instant,
    deadline: Option<time::Instant>,
    /// How it is to end, once the step loop has been told to cancel it.
    cancelled: Option<End>,
    spans: RequestSpans,
    has_started: bool,
    _import: Option<Import>,
    _images: Held,
    adapter: Option<AdapterUse>,
    /// Keeps [`Worker::drained`] waiting.
    _occupant: watch::Receiver<()>,
}

/// A request that has not been offered to the step loop yet.
struct Arrival {
    wire: v1::LinkRequest,
    arrived: Instant,
    spans: RequestSpans,
    occupant: watch::Receiver<()>,
}

/// A request whose images have been decoded, or could not be.
pub(crate) struct Decoded {
    arrival: Arrival,
    request: Result<(Request, Held), Status>,
}

/// Dropping it cancels them all.
pub(crate) struct Requests {
    worker: Worker,
    /// The [era](crate::admin::Mode::era) of the link's hello.
    pub era: u64,
    unfinished: HashMap<RequestId, Unfinished>,
    ids: HashMap<u64, RequestId>,
    /// With the gateway's ids.
    deadlines: BTreeSet<(time::Instant, u64)>,
    decoders: JoinSet<Decoded>,
    /// The requests that are in `decoders`, by the gateway's ids.
    decoding: HashMap<u64, AbortHandle>,
}

impl Requests {
    pub fn new(worker: Worker) -> Self {
        let (unfinished, ids, deadlines, decoders, decoding) = Default::default();
        Self { era: worker.mode().era, worker, unfinished, ids, deadlines, decoders, decoding }
    }

    /// Returns the acceptance or refusal, unless the request's images have to be decoded first. An
    /// error is a breach of the protocol.
    pub fn submit(&mut self, wire: v1::LinkRequest) -> Result<Option<v1::LinkOutput>, Status> {
        let (link_id, arrived) = (wire.id, Instant::now());
        if self.ids.contains_key(&link_id) || self.decoding.contains_key(&link_id) {
            let message = format!("request id {link_id} is already in flight on this link");
            return Err(Status::invalid_argument(message));
        }
        // Before the check, so that a drain which begins in between waits for this request.
        let occupant = self.worker.occupancy.subscribe();
        if self.worker.is_draining() {
            return Ok(Some(failure(link_id, Status::unavailable("the worker is draining"))));
        }
        let mode = self.worker.mode();
        if mode.refuses_requests() || mode.outdates(self.era) {
            return Ok(Some(failure(link_id, Status::unavailable("the worker is paused"))));
        }
        if wire.alone && self.worker.occupancy.receiver_count() > 1 {
            let message = "the request is to run alone, and the worker has others";
            return Ok(Some(failure(link_id, Status::resource_exhausted(message))));
        }
        let arrival = Arrival { spans: RequestSpans::begin(&wire), wire, arrived, occupant };
        if arrival.wire.images.is_empty() {
            return Ok(Some(self.admit(arrival, None)));
        }
        let worker = self.worker.clone();
        let decode =
            async move { Decoded { request: worker.decode(&arrival.wire).await, arrival } };
        self.decoding.insert(link_id, self.decoders.spawn(decode));
        Ok(None)
    }

    /// Waits for a request's images. `None` if no request has any that are being decoded.
    pub async fn next_decoded(&mut self) -> Option<Decoded> {
        loop {
            let (task, decoded) = match self.decoders.join_next_with_id().await? {
                Ok(joined) => joined,
                // Its request has had its answer.
                Err(error) if error.is_cancelled() => continue,
                Err(error) => panic::resume_unwind(error.into_panic()),
            };
            let link_id = decoded.arrival.wire.id;
            if self.decoding.get(&link_id).is_some_and(|decoder| decoder.id() == task) {
                self.decoding.remove(&link_id);
                return Some(decoded);
            }
        }
    }

    /// Returns the acceptance or refusal.
    pub fn submit_decoded(&mut self, Decoded { arrival, request }: Decoded) -> v1::LinkOutput {
        match request {
            Ok(decoded) => self.admit(arrival, Some(decoded)),
            Err(status) => failure(arrival.wire.id, status),
        }
    }

    /// A request that has images comes with its `decoded` form.
    fn admit(&mut self, arrival: Arrival, decoded: Option<(Request, Held)>) -> v1::LinkOutput {
        let Arrival { wire, arrived, spans, occupant } = arrival;
        let (link_id, (request, images)) = (wire.id, decoded.unzip());
        let timeout = wire.timeout_millis.map(Duration::from_millis);
        let timeout = timeout.map(|timeout| timeout.saturating_sub(arrived.elapsed()));
        let deadline = timeout.and_then(|timeout| time::Instant::now().checked_add(timeout));
        match self.accept(wire, request, timeout, &spans.whole) {
            Ok((id, _import, adapter)) => {
                self.ids.insert(link_id, id);
                self.deadlines.extend(deadline.map(|deadline| (deadline, link_id)));
                let request = Unfinished {
                    link_id,
                    arrived,
                    deadline,
                    cancelled: None,
                    spans,
                    has_started: false,
                    _import,
                    adapter,
                    _images: images.unwrap_or_default(),
                    _occupant: occupant,
                };
                self.unfinished.insert(id, request);
                v1::LinkOutput { id: link_id, accepted: true, ..Default::default() }
            }
            Err(status) => failure(link_id, status),
        }
    }

    /// With the hand-off, if the request names a prefill worker and this is a generation worker.
    fn accept(
        &self,
        wire: v1::LinkRequest,
        decoded: Option<Request>,
        timeout: Option<Duration>,
        span: &Span,
    ) -> Result<(RequestId, Option<Import>, Option<AdapterUse>), Status> {
        let refuse = |error| refusal(&error);
        let importer = self.worker.importer().filter(|_| !wire.prefill_worker.is_empty());
        let hand_off = importer.map(|importer| (importer, wire.clone()));
        let request = decoded.map_or_else(|| Request::try_from(wire), Ok);
        let mut request = request.map_err(|invalid| refuse(AdmitError::from(invalid).into()))?;
        let adapter = self.worker.adapters.attach(&mut request)?;
        let Some((importer, wire)) = hand_off else {
            let id = self.worker.step_loop.accept(request, timeout).map_err(refuse)?;
            self.worker.step_loop.proceed(id, |_| {});
            return Ok((id, None, adapter));
        };
        let (id, import) =
            importer.submit(&self.worker, request, wire, timeout, span).map_err(refuse)?;
        Ok((id, Some(import), adapter))
    }

    /// Returns a refusal, if the request has had no answer because its images are being decoded.
    pub fn cancel(&mut self, link_id: u64, is_abandoned: bool) -> Option<v1::LinkOutput> {
        self.end_early(link_id, Ok(FinishReason::Cancelled), is_abandoned);
        self.decoding.remove(&link_id)?.abort();
        Some(failure(link_id, Status::cancelled("the request was cancelled")))
    }

    /// Ends every request. Returns the refusals of those whose images are being decoded.
    pub fn abort_all(&mut self) -> Vec<v1::LinkOutput> {
        let aborted = Status::aborted("an admin has aborted the request");
        for link_id in Vec::from_iter(self.ids.keys().copied()) {
            self.end_early(link_id, Err(aborted.clone()), false);
        }
        self.decoders.abort_all();
        self.decoding.drain().map(|(link_id, _)| failure(link_id, aborted.clone())).collect()
    }

    pub fn next_deadline(&self) -> Option<time::Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Cancels the requests whose deadlines have passed.
    pub fn expire(&mut self, now: time::Instant) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now)
            && let Some((_, link_id)) = self.deadlines.pop_first()
        {
            let end = Err(Status::deadline_exceeded("the deadline has passed"));
            self.end_early(link_id, end, true);
        }
    }

    fn end_early(&mut self, link_id: u64, end: End, is_abandoned: bool) {
        if let Some(&id) = self.ids.get(&link_id)
            && let Some(request) = self.unfinished.get_mut(&id)
            && request.cancelled.is_none()
        {
            request.cancelled = Some(end);
            if is_abandoned {
                self.worker.step_loop.cancel_abandoned(id);
            } else {
                self.worker.step_loop.cancel(id);
            }
        }
    }

    /// The wire form of an output, if it is for this link. `began` is when its step did.
    pub fn translate(&mut self, output: &RequestOutput, began: Instant) -> Option<v1::LinkOutput> {
        let Unfinished { link_id, arrived, spans, has_started, adapter, .. } =
            self.unfinished.get_mut(&output.id)?;
        adapter.iter_mut().for_each(AdapterUse::start);
        // A request that started on a prefill worker starts here again, with an output of nothing else.
        if output.cached_tokens.is_some() && mem::replace(has_started, true) {
            return None;
        }
        let (link_id, arrived) = (*link_id, *arrived);
        spans.advance(output, began.duration_since(arrived));
        let end = output.finish.map(|reason| self.retire(output.id, reason));
        let failure = output.failure.as_ref().map(|cause| Err(Status::invalid_argument(cause)));
        let end = failure.or(end).map(Into::into);
        let start = output.cached_tokens.map(|cached_tokens| v1::LinkStart {
            cached_tokens,
            queue_micros: began.duration_since(arrived).as_micros() as u64,
        });
        Some(v1::LinkOutput {
            id: link_id,
            start,
            prompt_logprobs: output.prompt_logprobs.iter().cloned().map(Into::into).collect(),
            tokens: output.tokens.iter().cloned().map(Into::into).collect(),
            pooled: output.pooled.clone(),
            routed_experts: output.routed_experts.clone(),
            end,
            accepted: false,
        })
    }

    fn retire(&mut self, id: RequestId, reason: FinishReason) -> End {
        let request = self.unfinished.remove(&id).expect("it was just found");
        self.ids.remove(&request.link_id);
        if let Some(deadline) = request.deadline {
            self.deadlines.remove(&(deadline, request.link_id));
        }
        request.cancelled.filter(|_| reason == FinishReason::Cancelled).unwrap_or(Ok(reason))
    }

    /// The last output of each request, for when the step loop has ended.
    pub fn fail_all(&mut self, status: &Status) -> Vec<v1::LinkOutput> {
        self.unfinished.clear();
        self.decoders.abort_all();
        let ids =
            mem::take(&mut self.ids).into_keys().chain(mem::take(&mut self.decoding).into_keys());
        ids.map(|link_id| failure(link_id, status.clone())).collect()
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        self.unfinished.keys().for_each(|&id| self.worker.step_loop.cancel(id));
    }
}

fn failure(id: u64, status: Status) -> v1::LinkOutput {
    v1::LinkOutput { id, end: Some(End::Err(status).into()), ..Default::default() }
}

pub(crate) fn refusal(error: &SubmitError) -> Status {
    let message = error.to_string();
    match error {
        SubmitError::Refused(AdmitError::Overloaded(_)) => Status::resource_exhausted(message),
        SubmitError::Refused(_) => Status::invalid_argument(message),
        SubmitError::Unavailable(_) => Status::unavailable(message),
    }
}
