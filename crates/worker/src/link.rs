//! The task that serves one gateway's stream.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use baton_core::PageChanges;
use baton_engine::{Event, Unavailable};
use baton_proto::link::{HEARTBEAT_INTERVAL, PROTOCOL_VERSION};
use baton_proto::v1::{self, gateway_frame, worker_frame};
use tokio::sync::{broadcast, mpsc, watch};
use tokio::time::{self, Instant};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::adapters::Loaded;
use crate::admin::Phase;
use crate::requests::Requests;
use crate::{Worker, describe};

/// Frames that may wait for the transport.
const FRAMES_MAX: usize = 64;
/// A gateway that takes no frame for this long loses its link.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a new link may take to say which version it speaks.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// One step can report the routed experts of many cached prompts, which together no frame would hold.
const INLINE_ROUTING_BYTES_MAX: usize = 16 << 10;
const ROUTING_FRAME_BYTES: usize = 4 << 20;

type Frame = Result<v1::WorkerFrame, Status>;
pub(crate) type Frames = ReceiverStream<Frame>;

/// Serves a link until either end gives up, and returns the frames for the gateway.
pub(crate) fn spawn(worker: Worker, inbound: Streaming<v1::GatewayFrame>) -> Frames {
    let (outbound, frames) = mpsc::channel(FRAMES_MAX + 1);
    // The reason for the end has a place even when the queue is full.
    let last_word = outbound.clone().try_reserve_owned().expect("a new channel has room");
    let link = Link {
        requests: Requests::new(worker.clone()),
        events: worker.events.subscribe(),
        settled_round: worker.settled_round(),
        adapters: worker.adapters.loaded.subscribe(),
        worker,
        inbound,
        outbound,
        knows_pages: false,
        last_sent: Instant::now(),
    };
    tokio::spawn(async move {
        if let Err(status) = link.serve().await {
            tracing::debug!(code = ?status.code(), reason = status.message(), "a link has ended");
            last_word.send(Err(status));
        }
    });
    ReceiverStream::new(frames)
}

struct Link {
    worker: Worker,
    requests: Requests,
    events: broadcast::Receiver<Arc<Event>>,
    adapters: watch::Receiver<Loaded>,
    inbound: Streaming<v1::GatewayFrame>,
    outbound: mpsc::Sender<Frame>,
    /// Whether the gateway has been sent the cached pages, which later changes build on.
    knows_pages: bool,
    last_sent: Instant,
    settled_round: Arc<AtomicU64>,
}

impl Link {
    async fn serve(mut self) -> Result<(), Status> {
        let mut mode = self.worker.control.mode.subscribe();
        self.greet().await?;
        if self.worker.mode().is_paused || self.worker.mode().phase.is_some() {
            mode.mark_changed();
        }
        let worker = self.worker.clone();
        let mut ended = std::pin::pin!(worker.ended());
        let mut draining = std::pin::pin!(worker.draining());
        let mut drain_announced = false;
        loop {
            let deadline = self.requests.next_deadline();
            tokio::select! {
                frame = self.inbound.message() => match frame? {
                    Some(frame) => self.on_frame(frame).await?,
                    None => return Ok(()),
                },
                Some(decoded) = self.requests.next_decoded() => {
                    let answer = self.requests.submit_decoded(decoded);
                    self.send_answer(Some(answer)).await?;
                }
                event = self.events.recv() => {
                    let event = event.map_err(|_| slow_gateway())?;
                    self.on_event(&event).await?;
                }
                () = time::sleep_until(self.last_sent + HEARTBEAT_INTERVAL) => {
                    self.send_update(Vec::new(), PageChanges::default()).await?;
                }
                Ok(()) = self.adapters.changed() => {
                    self.adapters.mark_changed();
                    self.send_update(Vec::new(), PageChanges::default()).await?;
                }
                () = sleep_until(deadline) => self.requests.expire(Instant::now()),
                () = &mut draining, if !drain_announced => {
                    drain_announced = true;
                    self.send_update(Vec::new(), PageChanges::default()).await?;
                }
                Ok(()) = mode.changed() => self.on_mode().await?,
                reason = &mut ended => return self.on_ended(reason).await,
                () = self.outbound.closed() => return Ok(()),
            }
        }
    }

    async fn greet(&mut self) -> Result<(), Status> {
        let first = time::timeout(OPEN_TIMEOUT, self.inbound.message()).await;
        let first = first.unwrap_or(Ok(None))?.and_then(|frame| frame.kind);
        let Some(gateway_frame::Kind::Open(v1::LinkOpen { protocol_version })) = first else {
            return Err(Status::invalid_argument("a link must start with an open frame"));
        };
        if protocol_version != PROTOCOL_VERSION {
            return Err(Status::failed_precondition(format!(
                "the gateway speaks link protocol {protocol_version} and the worker \
                 {PROTOCOL_VERSION}; run the same release on both"
            )));
        }
        self.check_era()?;
        if let Some(problem) = self.worker.step_loop.status().problem {
            return Err(self.last_word(&problem));
        }
        self.worker.step_loop.request_cached_pages();
        self.send(worker_frame::Kind::Hello(self.worker.hello())).await
    }

    fn check_era(&self) -> Result<(), Status> {
        match self.worker.mode().outdates(self.requests.era) {
            true => Err(Status::aborted("the worker is changing its weights; open another link")),
            false => Ok(()),
        }
    }

    async fn on_mode(&mut self) -> Result<(), Status> {
        self.check_era()?;
        let is_aborting = self.worker.mode().phase == Some(Phase::Aborting);
        let refusals = if is_aborting { self.requests.abort_all() } else { Vec::new() };
        self.send_update(refusals, PageChanges::default()).await
    }

    async fn on_frame(&mut self, frame: v1::GatewayFrame) -> Result<(), Status> {
        match frame.kind {
            Some(gateway_frame::Kind::Submit(request)) => {
                let answer = self.requests.submit(request)?;
                self.send_answer(answer).await
            }
            Some(gateway_frame::Kind::Cancel(id)) => {
                let answer = self.requests.cancel(id, frame.abandoned);
                self.send_answer(answer).await
            }
            Some(gateway_frame::Kind::Settled(round)) => {
                self.settled_round.store(round, Ordering::Relaxed);
                Ok(())
            }
            Some(gateway_frame::Kind::Open(_)) | None => {
                Err(Status::invalid_argument("an open link takes only submit and cancel frames"))
            }
        }
    }

    async fn on_event(&mut self, event: &Event) -> Result<(), Status> {
        match event {
            Event::Step { began, report } => {
                let outputs = report.outputs.iter();
                let outputs = outputs.filter_map(|next| self.requests.translate(next, *began));
                let mut outputs: Vec<_> = outputs.collect();
                for output in &mut outputs {
                    self.send_long_routing(output).await?;
                }
                let pages = self.knows_pages.then(|| report.pages.clone());
                self.send_update(outputs, pages.unwrap_or_default()).await
            }
            Event::CachedPages(pages) if !self.knows_pages => {
                self.knows_pages = true;
                let pages = PageChanges { lost: Vec::new(), gained: pages.clone() };
                self.send_update(Vec::new(), pages).await
            }
            Event::CachedPages(_) => Ok(()),
            Event::Ended(reason) => self.fail(reason).await,
        }
    }

    /// Delivers what the step loop did before it ended, and fails the rest.
    async fn on_ended(&mut self, reason: Unavailable) -> Result<(), Status> {
        while let Ok(event) = self.events.try_recv() {
            self.on_event(&event).await?;
        }
        self.fail(&reason).await
    }

    async fn fail(&mut self, reason: &Unavailable) -> Result<(), Status> {
        let status = Status::unavailable(reason.to_string());
        let failures = self.requests.fail_all(&status);
        self.send_update(failures, PageChanges::default()).await?;
        Err(self.last_word(reason))
    }

    /// A group comes apart when its first rank takes new weights, and gateways are to wait for it.
    fn last_word(&self, reason: &Unavailable) -> Status {
        match (reason, self.worker.mode().phase) {
            (Unavailable::Apart(_), Some(_)) => Status::aborted(reason.to_string()),
            _ => Status::unavailable(reason.to_string()),
        }
    }

    /// Sends the experts of a long prompt ahead of their output, in frames of their own.
    async fn send_long_routing(&mut self, output: &mut v1::LinkOutput) -> Result<(), Status> {
        if output.routed_experts.len() <= INLINE_ROUTING_BYTES_MAX {
            return Ok(());
        }
        for part in std::mem::take(&mut output.routed_experts).chunks(ROUTING_FRAME_BYTES) {
            let (id, routed_experts) = (output.id, part.to_vec());
            self.send_answer(Some(v1::LinkOutput { id, routed_experts, ..Default::default() }))
                .await?;
        }
        Ok(())
    }

    async fn send_answer(&mut self, answer: Option<v1::LinkOutput>) -> Result<(), Status> {
        let Some(answer) = answer else { return Ok(()) };
        self.send_update(vec![answer], PageChanges::default()).await
    }

    async fn send_update(
        &mut self,
        outputs: Vec<v1::LinkOutput>,
        pages: PageChanges,
    ) -> Result<(), Status> {
        let (status, mode) = (self.worker.step_loop.status(), self.worker.mode());
        let update = v1::LinkUpdate {
            outputs,
            load: Some(describe::load(&status.stats)),
            pages_gained: pages.gained,
            pages_lost: pages.lost,
            adapters: Some(self.adapters.borrow_and_update())
                .filter(|it| it.has_changed())
                .map(|it| it.to_wire()),
            busy_millis: status.busy_for.as_millis() as u64,
            stalled: matches!(status.problem, Some(Unavailable::Stalled(_))),
            draining: self.worker.is_draining(),
            paused: mode.refuses_requests() || mode.outdates(self.requests.era),
            finishing: mode.finishing(),
        };
        self.send(worker_frame::Kind::Update(update)).await
    }

    async fn send(&mut self, kind: worker_frame::Kind) -> Result<(), Status> {
        let frame = Ok(v1::WorkerFrame { kind: Some(kind) });
        self.outbound.send_timeout(frame, SEND_TIMEOUT).await.map_err(|error| match error {
            mpsc::error::SendTimeoutError::Timeout(_) => slow_gateway(),
            mpsc::error::SendTimeoutError::Closed(_) => Status::cancelled("the gateway has gone"),
        })?;
        self.last_sent = Instant::now();
        Ok(())
    }
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

fn slow_gateway() -> Status {
    tracing::warn!("dropping the link of a gateway that does not keep up with it");
    Status::resource_exhausted("the gateway fell behind in reading its link; open another")
}
