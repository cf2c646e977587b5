//! One `Prefill` call, on the prefill worker.

use std::convert::Infallible;
use std::mem;
use std::sync::Arc;

use baton_core::{Request, RequestId, RequestOutput};
use baton_engine::{Event, STALL_LIMIT_DEFAULT, StepReport};
use baton_proto::link::{End, HEARTBEAT_INTERVAL};
use baton_proto::v1::{self, prefill_event};
use baton_telemetry::Span;
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, broadcast, watch};
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tonic::Status;

use super::exports::{Exports, Transfer};
use super::hold::Hold;
use super::replies::Replies;
use super::{PROGRESS_TIMEOUT, frames};
use crate::Worker;
use crate::admin::Phase;
use crate::images::Held;
use crate::requests::refusal;

/// The last pages of a cached prompt are computed again, beside the ones that are pinned.
const RECOMPUTED_PAGES_MAX: usize = 2;

/// Dropping it cancels the request and unpins its pages.
pub(super) struct Prefill {
    worker: Worker,
    id: RequestId,
    transfer: Transfer,
    events: broadcast::Receiver<Arc<Event>>,
    read_pages_max: u32,
    frames: u64,
    /// The request's pages that the caller has already.
    skipped: usize,
    ready: usize,
    is_answered: bool,
    /// Heartbeats since the request advanced, and since the caller was not behind in reading.
    beats_uncomputed: u32,
    beats_unread: u32,
    /// As of the last heartbeat.
    read: usize,
    _span: Span,
    _room: OwnedSemaphorePermit,
    _images: Held,
    /// Keeps [`Worker::drained`] waiting.
    _occupant: watch::Receiver<()>,
}

impl Prefill {
    /// Accepts or refuses as soon as the request's images are decoded.
    pub async fn begin(
        worker: &Worker,
        exports: &Arc<Exports>,
        call: v1::Sealed,
    ) -> Result<Self, Status> {
        let call: v1::PrefillRequest = frames::open(call, 0)?;
        // In this order, since the weights cannot change once an open worker has an occupant.
        let _occupant = worker.occupancy.subscribe();
        if worker.mode().refuses_requests() {
            return Err(Status::unavailable("the worker is paused"));
        }
        exports.local.check(call.header.as_ref())?;
        let _span = Span::remote("remote_prefill", &call.traceparent);
        if worker.is_draining() {
            return Err(Status::unavailable("the worker is draining"));
        }
        let (request, _images) =
            worker.decode(&call.request.unwrap_or_default()).await.map_err(without_reason)?;
        let mut request = up_to_next_token(request);
        worker.adapters.attach(&mut request)?;
        let mut names = exports.local.name_pages(&mut request);
        let pages = worker.step_loop.info().groups.pages_to_resume(names.len());
        let skipped = pages.checked_sub(call.pages_wanted as usize).ok_or_else(invalid)?;
        if call.pages_wanted == 0 {
            names.clear();
        }
        let _room = take_room(worker, exports, &request, names.len())?;

        let events = worker.events.subscribe();
        let id = worker
            .step_loop
            .accept(request, None)
            .map_err(|error| without_reason(refusal(&error)))?;
        let transfer = exports.open(Hold::export(&worker.step_loop, id, names));
        worker.step_loop.proceed(id, |_| {});
        Ok(Self {
            worker: worker.clone(),
            id,
            transfer,
            events,
            read_pages_max: exports.local.chunk_pages as u32,
            frames: 0,
            skipped,
            ready: 0,
            is_answered: false,
            beats_uncomputed: 0,
            beats_unread: 0,
            read: 0,
            _span,
            _room,
            _images,
            _occupant,
        })
    }

    /// It is for the caller to end the call, once it has what it wants.
    pub async fn serve(mut self, replies: Replies<v1::Sealed>) -> Result<Infallible, Status> {
        let (transfer, read_pages_max) = (self.transfer.id, self.read_pages_max);
        let accepted = v1::PrefillAccepted { transfer, read_pages_max };
        self.send(&replies, Some(prefill_event::Kind::Accepted(accepted))).await?;
        let mut beats = interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let updates = tokio::select! {
                event = self.events.recv() => match event.as_deref() {
                    Ok(Event::Step { report, .. }) => self.updates(report),
                    Ok(Event::CachedPages(_)) => continue,
                    Ok(Event::Ended(reason)) => return Err(Status::unavailable(reason.to_string())),
                    Err(_) => return Err(Status::aborted("the call fell behind the steps")),
                },
                _ = beats.tick() => self.check_progress().map(|()| vec![None])?,
            };
            for kind in updates {
                self.send(&replies, kind).await?;
            }
        }
    }

    /// The answer goes before the pages, which a request that ends with it has no use for.
    fn updates(&mut self, report: &StepReport) -> Vec<Option<prefill_event::Kind>> {
        let mut updates = Vec::new();
        for output in report.outputs.iter().filter(|output| output.id == self.id) {
            self.is_answered |= output.finish.is_some();
            updates.push(Some(prefill_event::Kind::Output(to_wire(output))));
        }
        for pinned in report.pinned.iter().filter(|pinned| pinned.id == self.id) {
            self.ready = self.transfer.extend(&pinned.pages);
            updates.push(Some(prefill_event::Kind::PagesReady(self.ready as u32)));
        }
        if !updates.is_empty() {
            self.beats_uncomputed = 0;
        }
        updates
    }

    /// Heartbeats are counted instead of time, so that this worker's own pause is not held against
    /// the caller.
    fn check_progress(&mut self) -> Result<(), Status> {
        self.worker.availability().map_err(Status::unavailable)?;
        if self.worker.mode().phase == Some(Phase::Aborting) {
            return Err(Status::aborted("an admin has aborted the worker's requests"));
        }
        let read = self.transfer.pages_read();
        let has_read = mem::replace(&mut self.read, read) != read;
        let is_due = self.is_answered || self.ready > self.skipped + read;
        self.beats_unread = if is_due && !has_read { self.beats_unread + 1 } else { 0 };
        self.beats_uncomputed += 1;
        if HEARTBEAT_INTERVAL * self.beats_unread > PROGRESS_TIMEOUT {
            tracing::warn!("unpinning the pages of a generation worker that does not read them");
            return Err(Status::deadline_exceeded("the pages were not read in time"));
        }
        if !self.is_answered && HEARTBEAT_INTERVAL * self.beats_uncomputed > STALL_LIMIT_DEFAULT {
            return Err(Status::deadline_exceeded("the prompt was not computed in time"));
        }
        Ok(())
    }

    async fn send(
        &mut self,
        replies: &Replies<v1::Sealed>,
        kind: Option<prefill_event::Kind>,
    ) -> Result<(), Status> {
        let frame = frames::seal(v1::PrefillEvent { kind }.encode_to_vec(), self.frames);
        self.frames += 1;
        replies.send(frame).await
    }
}

impl Drop for Prefill {
    fn drop(&mut self) {
        if !self.is_answered {
            self.worker.step_loop.cancel(self.id);
        }
    }
}

/// The caller logs what it is told, so the reason stays out. It finds that itself, if there is one.
fn invalid() -> Status {
    Status::invalid_argument("the request is not valid on the prefill worker")
}

fn without_reason(status: Status) -> Status {
    if status.code() == invalid().code() { invalid() } else { status }
}

/// The same request, as far as its next token.
fn up_to_next_token(request: Request) -> Request {
    let next = (request.tokens.len() as u32).saturating_sub(request.prompt_len) + 1;
    let max_tokens = request.max_tokens.map_or(next, |max_tokens| max_tokens.min(next));
    Request { max_tokens: Some(max_tokens), min_tokens: request.min_tokens.min(next), ..request }
}

/// Sets aside the most pages that `request` and the export of its first `blocks` can take together.
fn take_room(
    worker: &Worker,
    exports: &Exports,
    request: &Request,
    blocks: usize,
) -> Result<OwnedSemaphorePermit, Status> {
    let groups = &worker.step_loop.info().groups;
    // Cached pages are pinned at once, but they spare nothing if a window or a state is missing.
    let may_recompute_all = request.prompt_logprobs
        || request.routed_experts_from.is_some()
        || !groups.resumes_anywhere();
    let twins = if may_recompute_all { blocks } else { blocks.min(RECOMPUTED_PAGES_MAX) };
    let pages = (groups.pages_needed(request.tokens.len()) + groups.pages_to_resume(twins)) as u32;
    let pool = worker.step_loop.status().stats.pool;
    let room = exports.room.clone().try_acquire_many_owned(pages).ok();
    room.filter(|_| pages <= pool.free + pool.evictable).ok_or_else(|| {
        Status::resource_exhausted(format!("the prefill worker has no room for {pages} pages"))
    })
}

fn to_wire(output: &RequestOutput) -> v1::LinkOutput {
    let end = output
        .finish
        .map(|reason| if output.failure.is_some() { Err(invalid()) } else { Ok(reason) });
    let start = |cached_tokens| v1::LinkStart { cached_tokens, queue_micros: 0 };
    v1::LinkOutput {
        start: output.cached_tokens.map(start),
        prompt_logprobs: output.prompt_logprobs.iter().cloned().map(Into::into).collect(),
        tokens: output.tokens.iter().cloned().map(Into::into).collect(),
        routed_experts: output.routed_experts.clone(),
        end: end.map(End::into),
        ..Default::default()
    }
}
