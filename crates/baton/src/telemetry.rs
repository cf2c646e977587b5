//! The flags of the log and of traces, and the metrics of what a gateway depends on.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use baton_cluster::members::Roster;
use baton_sessions::Store;
use baton_telemetry::{Endpoint, LogFormat, Service};
use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use clap::{Arg, Args, Command, ValueEnum};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Registry, Unit};
use tokio::sync::watch;

/// Reading how much the sessions hold costs one call to their store.
const SESSION_BYTES_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl From<Format> for LogFormat {
    fn from(format: Format) -> Self {
        match format {
            Format::Text => Self::Text,
            Format::Json => Self::Json,
        }
    }
}

/// Python's names of levels would be taken for the names of modules, and nothing would be logged.
pub fn log_filter(text: &str) -> Result<String, Infallible> {
    let filter = match text.to_lowercase().as_str() {
        "critical" => "error",
        "warning" => "warn",
        "notset" => "trace",
        _ => text,
    };
    Ok(filter.into())
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Traces")]
pub struct TraceArgs {
    /// The collector that gets spans, over gRPC unless OTEL_EXPORTER_OTLP_PROTOCOL says otherwise [default: $OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL", value_parser = EndpointParser)]
    otlp_traces_endpoint: Option<Endpoint>,
}

/// A URL may hold a password, and clap's own error would repeat it.
#[derive(Clone)]
struct EndpointParser;

impl TypedValueParser for EndpointParser {
    type Value = Endpoint;

    fn parse_ref(
        &self,
        _: &Command,
        _: Option<&Arg>,
        url: &OsStr,
    ) -> Result<Endpoint, clap::Error> {
        url.to_string_lossy().parse().map_err(|problem| {
            let message = format!("invalid value for --otlp-traces-endpoint: {problem}\n");
            clap::Error::raw(ErrorKind::ValueValidation, message)
        })
    }
}

impl TraceArgs {
    pub fn service(&self, name: &'static str) -> Service<'_> {
        Service { name, endpoint: self.otlp_traces_endpoint.as_ref() }
    }
}

pub fn watch_etcd(mut roster: watch::Receiver<Roster>, registry: &mut Registry) {
    let (reachable, registered): (Gauge, Gauge) = Default::default();
    registry.register("baton_etcd_reachable", "1 while etcd answers", reachable.clone());
    let help = "Workers that have a record in etcd";
    registry.register("baton_workers_registered", help, registered.clone());
    tokio::spawn(async move {
        roster.mark_changed();
        while roster.changed().await.is_ok() {
            let roster = roster.borrow_and_update();
            reachable.set(roster.problem.is_none().into());
            registered.set(roster.members().count() as i64);
        }
    });
}

pub fn watch_sessions(store: Arc<Store>, registry: &mut Registry) {
    let (used, allowed): (Gauge, Gauge) = Default::default();
    let help = "What all sessions hold, as last read from their store";
    registry.register_with_unit("baton_sessions_used", help, Unit::Bytes, used.clone());
    allowed.set(store.budget().try_into().unwrap_or(i64::MAX));
    let help = "The most that all sessions may hold";
    registry.register_with_unit("baton_sessions_budget", help, Unit::Bytes, allowed);
    tokio::spawn(async move {
        loop {
            if let Ok(bytes) = store.used_bytes().await {
                used.set(bytes as i64);
            }
            tokio::time::sleep(SESSION_BYTES_INTERVAL).await;
        }
    });
}
