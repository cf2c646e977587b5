//! What operators learn of a request: its span, its share of the metrics and its lines in the log.
//! Invariant: none of them has text from the request but its id.

use std::time::{Duration, Instant};

use baton_core::Request;
use baton_telemetry::Span;
use prometheus_client::metrics::counter::Counter;

use crate::metrics::Metrics;
use crate::prepare::{check_request_id, new_request_id};
use crate::{Chunk, Error, ErrorKind, GenerateRequest, Prompt, Usage};

/// The target of the lines about single requests, for `--log-level`.
const REQUESTS: &str = "baton::requests";

/// Dropped before the request has ended, it counts it as abandoned by its client.
pub struct Observation {
    pub span: Span,
    metrics: Metrics,
    request_id: String,
    pub arrived: Instant,
    /// Empty until the request has a model, since a name that a client gives may be anything.
    model: String,
    worker: String,
    completion_tokens: Counter,
    first_token: Option<Duration>,
    usage: Usage,
    outcome: &'static str,
}

impl Observation {
    /// Gives the request an id if it has none.
    pub fn begin(metrics: &Metrics, request: &mut GenerateRequest) -> Self {
        let id = request.request_id.get_or_insert_with(new_request_id);
        let request_id = check_request_id(id).map(|()| id.clone()).unwrap_or_default();
        let is_chat = matches!(request.prompt, Prompt::Chat(_));
        let operation = if is_chat { "chat" } else { "text_completion" };
        let span = Span::served(|| operation.to_owned(), &request.trace);
        span.set("gen_ai.operation.name", operation);
        span.set("gen_ai.provider.name", "baton");
        metrics.in_flight.inc();
        Self {
            span,
            metrics: metrics.clone(),
            request_id,
            arrived: Instant::now(),
            model: String::new(),
            worker: String::new(),
            completion_tokens: Counter::default(),
            first_token: None,
            usage: Usage::default(),
            outcome: "abandoned",
        }
    }

    pub fn set_model(&mut self, model: &str) {
        model.clone_into(&mut self.model);
    }

    /// A worker has accepted the request, which has its defaults by now.
    pub fn started(&mut self, request: &Request, worker: &str) {
        worker.clone_into(&mut self.worker);
        self.usage.prompt_tokens = request.prompt_len;
        self.completion_tokens = self.metrics.completion_tokens.of(&self.model);
        let (span, sampling) = (&self.span, &request.sampling);
        if let Some(max_tokens) = request.max_tokens {
            span.set("gen_ai.request.max_tokens", i64::from(max_tokens));
        }
        span.set("gen_ai.request.temperature", f64::from(sampling.temperature));
        span.set("gen_ai.request.top_p", f64::from(sampling.top_p));
        span.set("gen_ai.request.top_k", f64::from(sampling.top_k));
        span.set("gen_ai.request.seed", sampling.seed.cast_signed());
    }

    pub fn moved(&mut self, worker: &str) {
        worker.clone_into(&mut self.worker);
        let (request_id, trace_id) = (&self.request_id, self.span.trace_id());
        tracing::info!(target: REQUESTS, request_id, trace_id, worker, "request moved");
        self.span.event("moved", &[("baton.worker", worker)]);
        self.metrics.failovers.inc();
    }

    pub fn delivered(&mut self, chunk: &Chunk) {
        if self.first_token.is_none() {
            let waited = self.first_token.insert(self.arrived.elapsed());
            self.metrics.time_to_first_token.observe(waited.as_secs_f64());
            self.span.event("first_token", &[]);
        }
        self.completion_tokens.inc_by(chunk.tokens.len() as u64);
        self.usage.completion_tokens += chunk.tokens.len() as u32;
        if let Some(finish) = &chunk.finish {
            (self.outcome, self.usage) = ("ok", finish.usage);
            self.span.set_list("gen_ai.response.finish_reasons", finish.reason.name());
            self.metrics.request_duration.observe(self.arrived.elapsed().as_secs_f64());
        }
    }

    /// No worker has accepted the request.
    pub fn refused(mut self, error: &Error) {
        self.outcome = kind_name(error.kind());
        let (request_id, field) = (&self.request_id, error.field());
        let error = message(error);
        tracing::debug!(target: REQUESTS, request_id, field, error, "request refused");
    }

    /// The stream breaks off.
    pub fn failed(&mut self, error: &Error) {
        self.outcome = kind_name(error.kind());
        let (request_id, trace_id) = (&self.request_id, self.span.trace_id());
        let (outcome, error) = (self.outcome, message(error));
        tracing::warn!(target: REQUESTS, request_id, trace_id, outcome, error, "request failed");
    }

    fn end_span(&self) {
        let Self { span, usage, .. } = self;
        if self.outcome != "ok" {
            span.fail(self.outcome);
        }
        span.set("gen_ai.response.id", self.request_id.clone());
        if !self.model.is_empty() {
            span.set("gen_ai.request.model", self.model.clone());
            span.set("gen_ai.response.model", self.model.clone());
        }
        span.set("gen_ai.usage.input_tokens", i64::from(usage.prompt_tokens));
        span.set("gen_ai.usage.cache_read.input_tokens", i64::from(usage.cached_tokens));
        span.set("gen_ai.usage.output_tokens", i64::from(usage.completion_tokens));
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        let Self { metrics, model, usage, .. } = &*self;
        metrics.in_flight.dec();
        metrics.requests(model, self.outcome).inc();
        if self.outcome == "ok" {
            metrics.prompt_tokens.of(model).inc_by(usage.prompt_tokens.into());
            metrics.cached_tokens.of(model).inc_by(usage.cached_tokens.into());
        }
        if self.span.is_recorded() {
            self.end_span();
        }
        tracing::debug!(
            target: REQUESTS,
            request_id = self.request_id,
            trace_id = self.span.trace_id(),
            outcome = self.outcome,
            model,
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

fn kind_name(kind: ErrorKind) -> &'static str {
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
