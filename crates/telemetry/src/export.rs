//! From the `OTEL_*` variables to an exporter. The SDK reads most of them itself.

use std::env;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};

use opentelemetry::KeyValue;
use opentelemetry_otlp::{SpanExporter as Otlp, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    IdGenerator, RandomIdGenerator, SdkTracerProvider, SpanData, SpanExporter,
};
use tonic::transport::{ClientTlsConfig, Uri};

use crate::Error;

/// A process that has spans to export.
pub struct Service<'a> {
    /// `OTEL_SERVICE_NAME` overrides it.
    pub name: &'a str,
    /// Overrides the variables' endpoint. As in vLLM, the protocol is then gRPC by default.
    pub endpoint: Option<&'a Endpoint>,
}

/// The URL of a collector.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint(String);

/// `grpc://HOST:PORT` and `HOST:PORT` mean no TLS, as they do to vLLM.
impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let url = format!("{}://{rest}", if scheme == "grpc" { "http" } else { scheme });
        let is_valid = ["http", "https", "grpc"].contains(&scheme) && url.parse::<Uri>().is_ok();
        is_valid.then_some(Self(url)).ok_or("expected a URL such as http://collector:4317")
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Transport {
    Http,
    Grpc,
    GrpcOverTls,
}

/// Its own thread exports from a bounded queue, and a span that finds the queue full is dropped.
pub(crate) fn provider(service: Service) -> Result<Option<SdkTracerProvider>, Error> {
    let url = service.endpoint.map(|endpoint| endpoint.0.as_str());
    let Some(transport) = transport(url, |name| env::var(name).ok())? else { return Ok(None) };
    // With an empty one, the SDK reads the variables.
    let url = url.unwrap_or_default();
    // An error says that it is installed already.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let otlp = match transport {
        Transport::Http => Otlp::builder().with_http().with_endpoint(url).build(),
        Transport::Grpc => Otlp::builder().with_tonic().with_endpoint(url).build(),
        Transport::GrpcOverTls => {
            let tls = ClientTlsConfig::new().with_native_roots();
            Otlp::builder().with_tonic().with_endpoint(url).with_tls_config(tls).build()
        }
    };
    let exporter = Reporting { otlp: otlp?, is_failing: AtomicBool::new(false) };
    let builder = SdkTracerProvider::builder().with_resource(resource(service.name));
    Ok(Some(builder.with_batch_exporter(exporter).build()))
}

/// None if no span is wanted.
fn transport(
    given: Option<&str>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Transport>, Error> {
    let first = |names: &[&'static str]| {
        let set = |&name| Some((name, variable(name).filter(|value| !value.is_empty())?));
        names.iter().find_map(set).map(|(name, value)| (name, value.trim().to_lowercase()))
    };
    let unsupported =
        |(variable, value), supported| Err(Error::Unsupported { variable, value, supported });
    if first(&["OTEL_SDK_DISABLED"]).is_some_and(|(_, value)| value == "true") {
        return Ok(None);
    }
    let endpoint = first(&["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"]);
    let endpoint = given.map(String::from).or(endpoint.map(|(_, url)| url));
    match first(&["OTEL_TRACES_EXPORTER"]) {
        None if endpoint.is_none() => return Ok(None),
        Some((_, value)) if value == "none" => return Ok(None),
        Some(other) if other.1 != "otlp" => return unsupported(other, "otlp or none"),
        _ => {}
    }
    let is_secure = endpoint.is_some_and(|url| !url.starts_with("http://"));
    let grpc = if is_secure { Transport::GrpcOverTls } else { Transport::Grpc };
    match first(&["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"]) {
        None if given.is_some() => Ok(Some(grpc)),
        Some((_, value)) if value == "grpc" => Ok(Some(grpc)),
        Some(other) if other.1 != "http/protobuf" => unsupported(other, "http/protobuf or grpc"),
        _ => Ok(Some(Transport::Http)),
    }
}

fn resource(service: &str) -> Resource {
    let given = Resource::builder().build();
    let defaults = [
        KeyValue::new("service.name", service.to_owned()),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        KeyValue::new(
            "service.instance.id",
            RandomIdGenerator::default().new_span_id().to_string(),
        ),
    ];
    // The SDK makes up a name if none is given.
    let is_unset = |default: &KeyValue| {
        given.get(&default.key).is_none_or(|value| value.as_str().starts_with("unknown_service"))
    };
    Resource::builder().with_attributes(defaults.into_iter().filter(is_unset)).build()
}

/// Logs when exports begin to fail and when they work again.
#[derive(Debug)]
struct Reporting {
    otlp: Otlp,
    is_failing: AtomicBool,
}

impl SpanExporter for Reporting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.otlp.export(batch).await;
        match (&outcome, self.is_failing.swap(outcome.is_err(), Ordering::Relaxed)) {
            (Err(error), false) => tracing::warn!(%error, "cannot export spans; dropping them"),
            (Ok(()), true) => tracing::info!("able to export spans again"),
            _ => {}
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `variables` are `NAME=value` pairs, with `~` for `OTEL_EXPORTER_OTLP_`. `flag` is the
    /// service's endpoint.
    #[track_caller]
    fn check(variables: &str, want: Result<Option<Transport>, &str>) {
        let variables = variables.replace('~', "OTEL_EXPORTER_OTLP_");
        let variable = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        let given = variable("flag").map(|text| text.parse::<Endpoint>().unwrap().0);
        let got = transport(given.as_deref(), variable).map_err(|error| error.to_string());
        assert_eq!(got, want.map_err(str::to_owned));
    }

    #[test]
    fn spans_are_exported_only_when_the_environment_asks() {
        check("", Ok(None));
        check("~ENDPOINT= OTEL_SERVICE_NAME=a", Ok(None));
        check("~ENDPOINT=http://a OTEL_SDK_DISABLED=TRUE", Ok(None));
        check("~ENDPOINT=http://a OTEL_TRACES_EXPORTER=none", Ok(None));
        check("OTEL_TRACES_EXPORTER=otlp", Ok(Some(Transport::Http)));
        check("~TRACES_ENDPOINT=https://a", Ok(Some(Transport::Http)));
        check("~ENDPOINT=http://a ~PROTOCOL=x ~TRACES_PROTOCOL=grpc", Ok(Some(Transport::Grpc)));
        check("~ENDPOINT=https://a ~PROTOCOL=grpc", Ok(Some(Transport::GrpcOverTls)));
        check("flag=grpc://a:4317 ~ENDPOINT=https://b", Ok(Some(Transport::Grpc)));
        check("flag=a:4317", Ok(Some(Transport::Grpc)));
        check("flag=https://a", Ok(Some(Transport::GrpcOverTls)));
        check("flag=http://a/v1/traces ~TRACES_PROTOCOL=http/protobuf", Ok(Some(Transport::Http)));
        check("OTEL_TRACES_EXPORTER=x", Err(r#"OTEL_TRACES_EXPORTER is "x"; use otlp or none"#));
        check(
            "~ENDPOINT=http://a ~PROTOCOL=http/json",
            Err(r#"OTEL_EXPORTER_OTLP_PROTOCOL is "http/json"; use http/protobuf or grpc"#),
        );
    }
}
