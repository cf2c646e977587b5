//! What operators learn of a request: its span, its share of the metrics and its lines in the log.
//! Invariant: none of them has text from the request but its id.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_core::Request;
use baton_proto::v1;
use baton_telemetry::{Span, TraceContext};

use crate::metrics::{Answered, ModelMetrics};
use crate::prepare::{check_request_id, new_request_id};
use crate::siblings::Siblings;
use crate::{Chunk, Error, ErrorKind, Finish, FinishReason, Usage};

/// The target of the lines about single requests, for `--log-level`.
pub const REQUESTS_LOG: &str = "baton::requests";

/// Dropped before the request has ended, it counts it as abandoned by its client.
pub struct Observation {
    pub span: Span,
    /// The unknown model's until the request has one, since a client may give any name.
    model: Arc<ModelMetrics>,
    pub siblings: Arc<Siblings>,
    request_id: String,
    pub arrived: Instant,
    worker: String,
    max_tokens: u32,
    /// When it was ready to be sent to a worker. Like `first_token`, it counts from `arrived`.
    prepared: Duration,
    /// How long it was in the queue of the first worker that ran it.
    queued: Option<Duration>,
    first_token: Option<Duration>,
    usage: Usage,
    outcome: &'static str,
}

impl Observation {
    /// Gives the request an id if it has none.
    pub fn begin(
        operation: &'static str,
        model: Arc<ModelMetrics>,
        siblings: Arc<Siblings>,
        request_id: &mut Option<String>,
        trace: &TraceContext,
    ) -> Self {
        let id = request_id.get_or_insert_with(new_request_id);
        let request_id = check_request_id(id).map(|()| id.clone()).unwrap_or_default();
        let span = Span::served(|| operation.to_owned(), trace);
        span.set("gen_ai.operation.name", operation);
        span.set("gen_ai.provider.name", "baton");
        model.in_flight.inc();
        Self {
            span,
            model,
            siblings,
            request_id,
            arrived: Instant::now(),
            worker: String::new(),
            max_tokens: 0,
            prepared: Duration::ZERO,
            queued: None,
            first_token: None,
            usage: Usage::default(),
            outcome: "abandoned",
        }
    }

    pub fn set_model(&mut self, model: Arc<ModelMetrics>) {
        model.in_flight.inc();
        mem::replace(&mut self.model, model).in_flight.dec();
    }

    pub fn prepared(&mut self, request: &Request, max_model_len: u32) {
        self.prepared = self.arrived.elapsed();
        self.max_tokens = request.final_len(max_model_len) - request.prompt_len;
    }

    /// A worker has accepted the request, which has its defaults by now.
    pub fn started(&mut self, request: &Request, worker: &str) {
        worker.clone_into(&mut self.worker);
        self.usage.prompt_tokens = request.prompt_len;
        let (span, sampling) = (&self.span, &request.sampling);
        if let Some(max_tokens) = request.max_tokens {
            span.set("gen_ai.request.max_tokens", i64::from(max_tokens));
        }
        span.set("gen_ai.request.temperature", f64::from(sampling.temperature));
        span.set("gen_ai.request.top_p", f64::from(sampling.top_p));
        span.set("gen_ai.request.top_k", f64::from(sampling.top_k));
        span.set("gen_ai.request.seed", sampling.seed.cast_signed());
    }

    /// A worker has begun to run the request. Only the first to do so counts.
    pub fn scheduled(&mut self, start: &v1::LinkStart) {
        if self.queued.is_none() {
            self.queued = Some(Duration::from_micros(start.queue_micros));
            self.usage.cached_tokens = start.cached_tokens.min(self.usage.prompt_tokens);
        }
    }

    pub fn moved(&mut self, worker: &str) {
        worker.clone_into(&mut self.worker);
        let (request_id, trace_id) = (&self.request_id, self.span.trace_id());
        tracing::info!(target: REQUESTS_LOG, request_id, trace_id, worker, "request moved");
        self.span.event("moved", &[("baton.worker", worker)]);
        self.model.failovers.inc();
    }

    pub fn delivered(&mut self, chunk: &Chunk) {
        let first_token = *self.first_token.get_or_insert_with(|| {
            let waited = self.arrived.elapsed();
            self.model.first_token(waited);
            self.model.prompt_tokens.inc_by(self.usage.prompt_tokens.into());
            self.model.cached_tokens.inc_by(self.usage.cached_tokens.into());
            self.span.event("first_token", &[]);
            waited
        });
        self.model.completion_tokens.inc_by(chunk.tokens.len() as u64);
        self.usage.completion_tokens += chunk.tokens.len() as u32;
        if let Some(finish) = &chunk.finish {
            self.finished(finish, first_token);
        }
    }

    fn finished(&mut self, finish: &Finish, first_token: Duration) {
        (self.outcome, self.usage) = ("ok", finish.usage);
        self.span.set_list("gen_ai.response.finish_reasons", finish.reason.name());
        let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = finish.usage;
        let (duration, queue) = (self.arrived.elapsed(), self.queued.unwrap_or_default());
        self.model.answered(&Answered {
            is_cut_short: finish.reason == FinishReason::Length,
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            max_tokens: self.max_tokens,
            duration,
            queue,
            prefill: first_token.saturating_sub(self.prepared + queue),
            decode: duration - first_token,
        });
        self.siblings.tally.answered(&self.model, completion_tokens);
    }

    /// A worker has accepted one of a pooling request's prompts.
    pub fn placed_on(&mut self, worker: &str) {
        worker.clone_into(&mut self.worker);
    }

    pub fn has_worker(&self) -> bool {
        !self.worker.is_empty()
    }

    /// A worker has begun to run one of those prompts.
    pub fn prompt_scheduled(&mut self, start: &v1::LinkStart) {
        self.queued.get_or_insert(Duration::from_micros(start.queue_micros));
        self.usage.cached_tokens += start.cached_tokens;
    }

    /// A pooling request has all its vectors. It has no first token, so no time to one is recorded.
    pub fn pooled(&mut self, prompt_tokens: u32) {
        let cached_tokens = self.usage.cached_tokens.min(prompt_tokens);
        self.model.prompt_tokens.inc_by(prompt_tokens.into());
        self.model.cached_tokens.inc_by(cached_tokens.into());
        let usage = Usage { prompt_tokens, cached_tokens, ..Usage::default() };
        let finish = Finish { reason: FinishReason::Stop, stop: None, usage };
        self.finished(&finish, self.arrived.elapsed());
    }

    /// No worker has accepted the request. Its front logs that, as it does its own refusals.
    pub fn refused(mut self, error: &Error) {
        self.outcome = kind_name(error.kind());
        if error.is_rejection() {
            self.model.rejections.inc();
        }
    }

    /// The stream breaks off.
    pub fn failed(&mut self, error: &Error) {
        self.outcome = kind_name(error.kind());
        let vllm = &self.model.vllm;
        if error.kind() == ErrorKind::Cancelled { &vllm.aborted } else { &vllm.failed }.inc();
        let (request_id, trace_id) = (&self.request_id, self.span.trace_id());
        let (outcome, error) = (self.outcome, message(error));
        tracing::warn!(target: REQUESTS_LOG, request_id, trace_id, outcome, error, "request failed");
    }

    fn end_span(&self) {
        let Self { span, usage, .. } = self;
        if self.outcome != "ok" {
            span.fail(self.outcome);
        }
        span.set("gen_ai.response.id", self.request_id.clone());
        if !self.model.name.is_empty() {
            span.set("gen_ai.request.model", self.model.name.clone());
            span.set("gen_ai.response.model", self.model.name.clone());
        }
        span.set("gen_ai.usage.input_tokens", i64::from(usage.prompt_tokens));
        span.set("gen_ai.usage.cache_read.input_tokens", i64::from(usage.cached_tokens));
        span.set("gen_ai.usage.output_tokens", i64::from(usage.completion_tokens));
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        let Self { model, usage, .. } = &*self;
        model.in_flight.dec();
        model.ended(self.outcome);
        if self.span.is_recorded() {
            self.end_span();
        }
        tracing::debug!(
            target: REQUESTS_LOG,
            request_id = self.request_id,
            trace_id = self.span.trace_id(),
            outcome = self.outcome,
            model = model.name,
            worker = self.worker,
            prompt_tokens = usage.prompt_tokens,
            cached_tokens = usage.cached_tokens,
            completion_tokens = usage.completion_tokens,
            first_token_seconds = self.first_token.map(|waited| waited.as_secs_f64()),
            seconds = self.arrived.elapsed().as_secs_f64(),
            "request finished"
        );
    }
}

/// Only of errors that are about the cluster. The others may quote the request.
fn message(error: &Error) -> Option<String> {
    use ErrorKind::*;
    matches!(error.kind(), ResourceExhausted | Unavailable | Internal).then(|| error.to_string())
}

pub fn kind_name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::InvalidArgument => "invalid_argument",
        ErrorKind::NotFound => "not_found",
        ErrorKind::AlreadyExists => "already_exists",
        ErrorKind::Aborted => "aborted",
        ErrorKind::FailedPrecondition => "failed_precondition",
        ErrorKind::ResourceExhausted => "resource_exhausted",
        ErrorKind::Unavailable => "unavailable",
        ErrorKind::DeadlineExceeded => "deadline_exceeded",
        ErrorKind::Cancelled => "cancelled",
        ErrorKind::Internal => "internal",
    }
}
