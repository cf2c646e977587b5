//! Logs, and spans that are exported over OTLP.
//! Invariant: neither holds a prompt, an answer or a secret, and no request waits for a collector.

mod export;
mod logs;
mod span;

use std::time::Duration;

use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

pub use crate::export::{Endpoint, Service};
pub use crate::logs::LogFormat;
pub use crate::span::{Span, TraceContext};

/// How long a process that is exiting waits for the collector to take its last spans.
const LAST_EXPORT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("invalid --log-level: {0}")]
    Filter(#[from] tracing_subscriber::filter::ParseError),
    #[error("{variable} is {value:?}; use {supported}")]
    Unsupported { variable: &'static str, value: String, supported: &'static str },
    #[error("cannot export traces: {0}")]
    Exporter(#[from] opentelemetry_otlp::ExporterBuildError),
}

/// Dropping it exports the spans that are left, for which the async runtime has to be alive.
pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// Sets the process's subscriber. Call it once, inside the async runtime. Spans are exported
    /// if there is a `service`, and it has an endpoint or the environment asks for them.
    pub fn start(filter: &str, format: LogFormat, service: Option<Service>) -> Result<Self, Error> {
        let logs = logs::layer(filter, format)?;
        let provider = service.map(export::provider).transpose()?.flatten();
        let subscriber = tracing_subscriber::registry().with(logs);
        // An absent layer would not do: it asks for every span, which would then be built.
        match &provider {
            Some(provider) => subscriber.with(span::layer(provider)).init(),
            None => subscriber.init(),
        }
        Ok(Self(provider))
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if self.0.take().is_some_and(|spans| spans.shutdown_with_timeout(LAST_EXPORT).is_err()) {
            tracing::warn!("exiting before the last spans were exported");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_collector_no_span_is_built_whatever_the_log_level() {
        let _telemetry = Telemetry::start("trace", LogFormat::Json, None).unwrap();
        let parent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
        let trace = TraceContext::from_headers(|_| Some(parent));
        let span = Span::served(|| unreachable!("the span was built"), &trace);
        assert_eq!(span.child("stage").traceparent(), "");
        assert!(!Span::remote("call", parent).is_recorded());
    }
}
