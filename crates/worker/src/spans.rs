//! A request's spans on a worker: one for its whole stay, and one for each stage.

use std::time::Duration;

use baton_core::RequestOutput;
use baton_proto::v1;
use baton_telemetry::Span;

pub(crate) struct RequestSpans {
    pub whole: Span,
    /// `prefill` until the first token, and then `decode`.
    _stage: Span,
    tokens: i64,
    has_ended: bool,
}

impl RequestSpans {
    /// Records nothing unless the caller does.
    pub fn begin(request: &v1::LinkRequest) -> Self {
        let whole = Span::remote("generate", &request.traceparent);
        whole.set("baton.known_tokens", request.token_ids.len() as i64);
        Self { _stage: whole.child("prefill"), whole, tokens: 0, has_ended: false }
    }

    /// `waited` is the time from the request's arrival to the step that gave `output`.
    pub fn advance(&mut self, output: &RequestOutput, waited: Duration) {
        if !self.whole.is_recorded() {
            return;
        }
        // After a hand-off it starts a second time.
        if let Some(cached_tokens) = output.cached_tokens.filter(|_| self.tokens == 0) {
            self.whole.set("baton.queue_seconds", waited.as_secs_f64());
            self.whole.set("baton.cached_tokens", i64::from(cached_tokens));
        }
        if self.tokens == 0 && !output.tokens.is_empty() {
            self._stage = self.whole.child("decode");
        }
        self.tokens += output.tokens.len() as i64;
        self.has_ended = output.finish.is_some() && output.failure.is_none();
    }
}

impl Drop for RequestSpans {
    fn drop(&mut self) {
        self.whole.set("baton.generated_tokens", self.tokens);
        if !self.has_ended {
            self.whole.fail("unfinished");
        }
    }
}
