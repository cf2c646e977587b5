//! What operators learn of a request for tensors: its span, its metrics and its lines in the log.
//! Invariant: none of them has text from the request but its id.

use std::sync::Arc;
use std::time::Duration;

use baton_proto::v1::TensorOutputs;
use baton_telemetry::{Span, TraceContext};

use crate::active::Entry;
use crate::metrics::ModelMetrics;
use crate::observation::kind_name;
use crate::{Error, REQUESTS_LOG};

/// Dropped before the request has ended, it counts it as abandoned by its client.
pub struct Observation {
    pub span: Span,
    pub entry: Arc<Entry>,
    model: Arc<ModelMetrics>,
    outcome: &'static str,
}

impl Observation {
    pub fn begin(model: Arc<ModelMetrics>, entry: Arc<Entry>, trace: &TraceContext) -> Self {
        model.in_flight.inc();
        Self { span: Span::served(|| "infer".into(), trace), entry, model, outcome: "abandoned" }
    }

    pub fn moved(&self, worker: &str) {
        let (request_id, trace_id) = (&self.entry.request_id, self.span.trace_id());
        tracing::info!(target: REQUESTS_LOG, request_id, trace_id, worker, "request moved");
        self.span.event("moved", &[("baton.worker", worker)]);
        self.model.failovers.inc();
        self.entry.failed_over();
    }

    /// The front logs an error, as it does its own refusals.
    pub fn end(&mut self, outcome: &Result<TensorOutputs, Error>) {
        match outcome {
            Ok(outputs) => {
                self.outcome = "ok";
                let queued = Duration::from_micros(outputs.queue_micros);
                self.model.queue_time.observe(queued.as_secs_f64());
                self.model.request_duration.observe(self.entry.arrived.elapsed().as_secs_f64());
            }
            Err(error) => {
                self.outcome = kind_name(error.kind());
                self.model.rejections.inc_by(error.is_rejection().into());
            }
        }
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        let Self { span, entry, model, outcome } = &*self;
        model.in_flight.dec();
        model.ended(outcome);
        if span.is_recorded() {
            span.set("baton.request_id", entry.request_id.clone());
            span.set("baton.model", model.name.clone());
            if *outcome != "ok" {
                span.fail(outcome);
            }
        }
        tracing::debug!(
            target: REQUESTS_LOG,
            request_id = entry.request_id,
            trace_id = span.trace_id(),
            outcome,
            model = model.name,
            worker = entry.status().worker,
            seconds = entry.arrived.elapsed().as_secs_f64(),
            "request finished"
        );
    }
}
