//! Spans that outlive a poll, and how they cross a call.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Status, TraceContextExt, TracerProvider};
use opentelemetry::{Array, Context, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Level, Subscriber, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::registry::LookupSpan;

const TRACEPARENT: &str = "traceparent";
const TRACESTATE: &str = "tracestate";

/// Exports the spans of this module and nothing else, so that no library adds to a trace.
pub(crate) fn layer<S>(provider: &SdkTracerProvider) -> impl Layer<S> + use<S>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("baton"))
        .with_location(false)
        .with_target(false)
        .with_threads(false)
        .with_tracked_inactivity(false)
        .with_filter(Targets::new().with_target(module_path!(), Level::INFO))
}

/// The trace that a client's call belongs to, if it named one in W3C's headers.
#[derive(Clone, Debug, Default)]
pub struct TraceContext(Option<Context>);

impl TraceContext {
    /// Malformed headers count as absent.
    pub fn from_headers<'a>(header: impl Fn(&'static str) -> Option<&'a str>) -> Self {
        if header(TRACEPARENT).is_none() {
            return Self(None);
        }
        let given = |name: &'static str| Some((name.to_owned(), header(name)?.to_owned()));
        let headers: HashMap<_, _> =
            [TRACEPARENT, TRACESTATE].into_iter().filter_map(given).collect();
        Self(Some(TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)))
    }
}

/// Ends when its last clone and its last child are dropped. It is never entered, so a poll pays
/// nothing for it. Unless it is being recorded, it is empty and every method returns at once.
#[derive(Clone, Debug, Default)]
pub struct Span(Option<tracing::Span>);

impl Span {
    /// For a client's call: the root of a new trace, unless the client named one.
    pub fn served(name: impl FnOnce() -> String, trace: &TraceContext) -> Self {
        let span = info_span!(parent: None, "call", otel.name = name(), otel.kind = "server");
        if span.is_disabled() {
            return Self(None);
        }
        if let Some(parent) = &trace.0 {
            // It fails only for a span that has started.
            let _ = span.set_parent(parent.clone());
        }
        Self::if_sampled(span)
    }

    /// For a call from another of Baton's processes, which sent its [`Span::traceparent`].
    pub fn remote(name: &str, traceparent: &str) -> Self {
        if traceparent.is_empty() {
            return Self(None);
        }
        let header = |name| (name == TRACEPARENT).then_some(traceparent);
        Self::served(|| name.to_owned(), &TraceContext::from_headers(header))
    }

    pub fn child(&self, name: &str) -> Self {
        let Some(parent) = &self.0 else { return Self(None) };
        Self::if_sampled(info_span!(parent: parent, "stage", otel.name = name))
    }

    fn if_sampled(span: tracing::Span) -> Self {
        let is_sampled = span.context().span().span_context().is_sampled();
        Self(is_sampled.then_some(span))
    }

    pub fn is_recorded(&self) -> bool {
        self.0.is_some()
    }

    /// What the next process needs to join the trace. Empty unless the span is recorded.
    pub fn traceparent(&self) -> String {
        let Some(span) = &self.0 else { return String::new() };
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
        headers.remove(TRACEPARENT).unwrap_or_default()
    }

    pub fn trace_id(&self) -> Option<String> {
        Some(self.0.as_ref()?.context().span().span_context().trace_id().to_string())
    }

    /// Set each key once.
    pub fn set(&self, key: &'static str, value: impl Into<Value>) {
        if let Some(span) = &self.0 {
            span.set_attribute(key, value);
        }
    }

    pub fn set_list(&self, key: &'static str, only_item: &'static str) {
        if let Some(span) = &self.0 {
            span.set_attribute(key, Value::Array(Array::String(vec![only_item.into()])));
        }
    }

    pub fn event(&self, name: &'static str, attributes: &[(&'static str, &str)]) {
        if let Some(span) = &self.0 {
            let pair = |&(key, value): &(_, &str)| KeyValue::new(key, value.to_owned());
            span.add_event(name, attributes.iter().map(pair).collect());
        }
    }

    /// `kind` is one of a few words. An error's message is left out, as it may quote the request.
    pub fn fail(&self, kind: &str) {
        if let Some(span) = &self.0 {
            span.set_attribute("error.type", kind.to_owned());
            span.set_status(Status::error(""));
        }
    }
}
