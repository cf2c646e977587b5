//! An OTLP receiver, for gRPC and HTTP on one port.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::routing::post;
use baton_tests::eventually;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest as Export, ExportTraceServiceResponse as Exported,
};
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use prost::Message;
use serde_json::Value;
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

#[derive(Clone, Debug)]
pub struct Span {
    pub name: String,
    /// These three in hexadecimal.
    pub trace: String,
    pub id: String,
    pub parent: String,
    /// Its own and its process's.
    pub attributes: Value,
    /// All that was sent, for searching.
    pub dump: String,
}

#[derive(Clone)]
pub struct Collector {
    pub url: String,
    spans: Arc<Mutex<Vec<Span>>>,
}

impl Collector {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let collector = Self { url, spans: Arc::default() };
        let receiver = collector.clone();
        let receive = async move |body: Bytes| receiver.keep(Export::decode(body).unwrap());
        let routes = Routes::from(axum::Router::new().route("/v1/traces", post(receive)));
        let routes = routes.add_service(TraceServiceServer::new(collector.clone()));
        let server = Server::builder().accept_http1(true).add_routes(routes);
        tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
        collector
    }

    /// What makes a process export here without delay.
    pub fn variables<'a>(&'a self, protocol: &'a str) -> Vec<(&'a str, &'a str)> {
        vec![
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &self.url),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_BSP_SCHEDULE_DELAY", "20"),
        ]
    }

    pub fn spans(&self) -> Vec<Span> {
        self.spans.lock().unwrap().clone()
    }

    /// Waits until a trace has at least `count` spans.
    pub async fn trace(&self, id: &str, count: usize) -> Vec<Span> {
        eventually(&format!("the trace has {count} spans"), async || {
            let spans: Vec<_> = self.spans().into_iter().filter(|span| span.trace == id).collect();
            (spans.len() >= count).then_some(spans)
        })
        .await
    }

    fn keep(&self, export: Export) {
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        for process in export.resource_spans {
            let resource = process.resource.unwrap().attributes;
            for span in process.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                let entry =
                    |pair: &KeyValue| (pair.key.clone(), json(pair.value.as_ref().unwrap()));
                self.spans.lock().unwrap().push(Span {
                    dump: format!("{resource:?} {span:?}"),
                    attributes: resource.iter().chain(&span.attributes).map(entry).collect(),
                    trace: hex(&span.trace_id),
                    id: hex(&span.span_id),
                    parent: hex(&span.parent_span_id),
                    name: span.name,
                });
            }
        }
    }
}

fn json(value: &AnyValue) -> Value {
    match value.value.clone().unwrap() {
        Any::StringValue(text) => text.into(),
        Any::IntValue(number) => number.into(),
        Any::DoubleValue(number) => number.into(),
        Any::ArrayValue(list) => list.values.iter().map(json).collect(),
        other => panic!("no attribute is like {other:?}"),
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(&self, call: Request<Export>) -> Result<Response<Exported>, Status> {
        self.keep(call.into_inner());
        Ok(Response::new(Exported::default()))
    }
}
