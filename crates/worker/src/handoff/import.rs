//! One hand-off, on the generation worker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_core::{PageHash, Request, RequestId, RequestOutput};
use baton_engine::{Event, StepReport, SubmitError};
use baton_proto::v1;
use baton_telemetry::Span;
use prost::Message;
use tokio::task::JoinSet;
use tokio::time::{self, sleep_until};

use super::fetcher::PageFetcher;
use super::frames::{self, Answer, Expected, Parser, PrefillUpdate};
use super::hold::Hold;
use super::metrics::UnderWay;
use super::peers::Peers;
use super::transport::Client;
use super::{Failure, HandOffConfig, LocalPages, Metrics, PROGRESS_TIMEOUT, in_time};
use crate::Worker;

/// What a generation worker's hand-offs share.
pub(crate) struct Importer {
    pub(super) local: Arc<LocalPages>,
    peers: Peers,
    pub metrics: Metrics,
}

/// A hand-off under way. Dropping it ends that, and leaves the request to be cancelled.
pub(crate) type Import = JoinSet<()>;

impl Importer {
    pub(super) fn new(local: Arc<LocalPages>, config: &HandOffConfig) -> Self {
        Self { peers: Peers::new(local.clone(), config), local, metrics: Metrics::default() }
    }

    /// Accepts or refuses at once, like the step loop. `request` is what `wire` converts to.
    pub fn submit(
        self: &Arc<Self>,
        worker: &Worker,
        mut request: Request,
        wire: v1::LinkRequest,
        timeout: Option<Duration>,
        parent: &Span,
    ) -> Result<(RequestId, Import), SubmitError> {
        let names = self.local.name_pages(&mut request);
        let id = worker.step_loop.accept(request.clone(), timeout)?;
        let span = parent.child("hand_off");
        span.set("baton.prefill_worker", wire.prefill_worker.clone());
        let task = Task {
            worker: worker.clone(),
            importer: self.clone(),
            id,
            request,
            fetcher: None,
            span,
            _under_way: self.metrics.began(),
        };
        let mut import = Import::new();
        import.spawn(task.run(wire, names));
        Ok((id, import))
    }
}

struct Task {
    worker: Worker,
    importer: Arc<Importer>,
    id: RequestId,
    /// With the prefill worker's answer, from when that has been sent on.
    request: Request,
    fetcher: Option<PageFetcher>,
    span: Span,
    _under_way: UnderWay,
}

impl Task {
    /// However the hand-off ends, the request goes on as a resumed one would, from what is cached.
    async fn run(mut self, wire: v1::LinkRequest, names: Vec<PageHash>) {
        let address = wire.prefill_worker.clone();
        let outcome = self.hand_off(wire, names).await;
        self.importer.metrics.ended(outcome.is_ok());
        if let Err(failure) = outcome {
            let trace_id = self.span.trace_id();
            tracing::warn!(prefill_worker = address, trace_id, %failure, "computing a prompt here instead");
            self.span.fail("fallback");
            if failure == Failure::Silent {
                self.importer.peers.give_up_on(&address);
            }
        }
        self.fetcher.iter().for_each(PageFetcher::keep);
        self.worker.step_loop.proceed(self.id, |request| *request = self.request);
    }

    async fn hand_off(
        &mut self,
        wire: v1::LinkRequest,
        names: Vec<PageHash>,
    ) -> Result<(), Failure> {
        let peer = self.importer.peers.get(&wire.prefill_worker)?;
        let (transport, expected) = (peer.transport().await?, self.expected(names.len()));
        let final_len = self.request.final_len(self.max_model_len()) as usize;
        let reserved = match final_len > self.request.tokens.len() + 1 {
            true => Some(
                Hold::import(&self.worker.step_loop, self.id, names)
                    .await
                    .ok_or(Failure::NoRoom)?,
            ),
            false => None,
        };
        let importer = self.importer.clone();
        let fetcher = PageFetcher::new(importer, transport, reserved, expected.pages as usize);
        let call = v1::PrefillRequest {
            header: Some(self.importer.local.header()),
            request: Some(wire),
            pages_wanted: self.fetcher.insert(fetcher).pages_wanted() as u32,
            traceparent: self.span.traceparent(),
        };
        self.span.set("baton.pages", i64::from(call.pages_wanted));
        self.follow(peer.control.clone(), call, Parser::new(expected)).await
    }

    fn max_model_len(&self) -> u32 {
        self.worker.step_loop.info().scheduler.max_model_len
    }

    fn is_finished(&self) -> bool {
        self.request.finish_reason(self.max_model_len()).is_some()
    }

    fn expected(&self, blocks: usize) -> Expected {
        let (request, tokens) = (&self.request, usize::from(!self.is_finished()));
        let fed = request.tokens.len() + tokens - 1;
        let routed =
            request.routed_experts_from.map_or(0, |from| fed.saturating_sub(from as usize));
        let routing = self.worker.step_loop.info().executor.reports.routing;
        Expected {
            routed_bytes: routing.map_or(0, |shape| routed * shape.position_bytes()),
            pages: self.worker.step_loop.info().groups.pages_to_resume(blocks) as u32,
            scores: if request.prompt_logprobs { request.prompt_len as usize - 1 } else { 0 },
            tokens,
            has_logprobs: request.sampling.logprobs.is_some(),
            vocab_size: self.worker.step_loop.info().vocab_size,
        }
    }

    /// Makes the controlling call, and fetches pages as it announces them.
    async fn follow(
        &mut self,
        mut control: Client,
        call: v1::PrefillRequest,
        mut parser: Parser,
    ) -> Result<(), Failure> {
        let call = control.prefill(frames::seal(call.encode_to_vec(), 0));
        let mut events = in_time(call).await??.into_inner();
        let (mut terms, mut ready, mut is_answered) = (v1::PrefillAccepted::default(), 0, false);
        let (mut started, mut heard) = (Instant::now(), time::Instant::now());
        loop {
            let is_finished = self.is_finished();
            let fetcher = self.fetcher.as_mut().expect("it precedes the call");
            if is_answered && (is_finished || fetcher.is_complete()) {
                return Ok(());
            }
            fetcher.ask(terms, ready);
            let frame = tokio::select! {
                biased;
                frame = events.message() => frame?.ok_or(Failure::Protocol("it ended the call"))?,
                Some(fetched) = fetcher.next() => {
                    fetched?;
                    continue;
                }
                () = sleep_until(heard + PROGRESS_TIMEOUT) => return Err(Failure::Silent),
            };
            heard = time::Instant::now();
            match parser.take(frame)? {
                PrefillUpdate::Nothing => {}
                PrefillUpdate::Accepted(offered) => terms = offered,
                PrefillUpdate::Started => started = Instant::now(),
                PrefillUpdate::Ready(pages) => ready = pages as usize,
                PrefillUpdate::Answered(answer) => {
                    is_answered = true;
                    self.send_on(answer, started);
                }
            }
        }
    }

    /// Gives the gateway the first token as a step's output, without waiting for the pages.
    fn send_on(&mut self, answer: Answer, began: Instant) {
        let Answer { cached_tokens, scores, routed_experts, tokens } = answer;
        self.request.tokens.extend(tokens.iter().map(|token| token.id));
        self.request.prompt_logprobs = false;
        let fed = self.request.tokens.len() as u32 - 1;
        self.request.routed_experts_from =
            self.request.routed_experts_from.map(|from| from.max(fed));
        let started = RequestOutput::started(self.id, cached_tokens);
        let outputs =
            vec![RequestOutput { prompt_logprobs: scores, routed_experts, tokens, ..started }];
        let report = StepReport { outputs, ..StepReport::default() };
        // An error only says that no link is open.
        self.worker.events.send(Arc::new(Event::Step { began, report })).ok();
    }
}
