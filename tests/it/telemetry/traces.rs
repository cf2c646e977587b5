use baton_tests::grpc::greedy;
use baton_tests::http::COMPLETIONS;
use baton_tests::models::tiny;
use baton_tests::{Process, Server, assert_contains, baton};
use serde_json::json;
use tokio::net::TcpListener;

use super::collector::{Collector, Span};
use super::{Trio, long_prompt};
use crate::tensors::{affine, answer, repository_flags};

const CLIENTS_SPAN: &str = "00f067aa0ba902b7";

/// The id of a trace, and the header that names it.
fn traceparent(number: u32, flags: &str) -> (String, String) {
    let trace = format!("{number:032x}");
    let header = format!("00-{trace}-{CLIENTS_SPAN}-{flags}");
    (trace, header)
}

/// The spans below `parent` as `name@process(children)`, in the order of their names.
fn tree(spans: &[Span], parent: &str) -> String {
    let draw = |span: &Span| {
        let (process, below) = (span.attributes["service.name"].as_str(), tree(spans, &span.id));
        format!("{}@{}({below})", span.name, process.unwrap()).replace("()", "")
    };
    let mut children: Vec<_> =
        spans.iter().filter(|span| span.parent == parent).map(draw).collect();
    children.sort();
    children.join(" ")
}

async fn serve(variables: &[(&str, &str)]) -> Server {
    let mut command = baton(["serve", "--port=0", "--grpc-port=0", "--device=cpu"]);
    Server::ready(Process::spawn(command.arg(tiny()).envs(variables.iter().copied()))).await
}

#[tokio::test]
async fn one_trace_runs_from_the_client_through_gateway_prefill_and_generation() {
    let collector = Collector::start().await;
    let mut trio = Trio::start(&collector.variables("grpc")).await;
    let gateway = &trio.gateway;
    let want = "text_completion@baton-gateway(\
        generate@baton-worker(decode@baton-worker hand_off@baton-worker(remote_prefill@baton-worker) \
        prefill@baton-worker) prepare@baton-gateway)";

    let (over_http, header) = traceparent(1, "01");
    let post = gateway.http.post(COMPLETIONS).header("traceparent", header);
    let reply = post.header("x-request-id", "mine").json(&long_prompt(7)).send().await.unwrap();
    assert_eq!(reply.status(), 200);
    let (over_grpc, header) = traceparent(2, "01");
    let mut call = tonic::Request::new(greedy(&"q".repeat(100), 20));
    call.metadata_mut().insert("traceparent", header.parse().unwrap());
    let mut stream = gateway.grpc.inference().generate(call).await.unwrap().into_inner();
    while stream.message().await.unwrap().is_some() {}

    for trace in [&over_http, &over_grpc] {
        assert_eq!(tree(&collector.trace(trace, 7).await, CLIENTS_SPAN), want);
    }
    let spans = collector.trace(&over_http, 7).await;
    let named = |name| &spans.iter().find(|span| span.name == name).unwrap().attributes;
    let processes = ["text_completion", "remote_prefill", "generate"];
    let [a, b, c] = processes.map(|name| named(name)["service.instance.id"].as_str().unwrap());
    assert!(a != b && b != c && a != c);
    for (key, value) in [
        ("gen_ai.operation.name", json!("text_completion")),
        ("gen_ai.request.model", json!("tiny")),
        ("gen_ai.request.max_tokens", json!(20)),
        ("gen_ai.request.temperature", json!(0.0)),
        ("gen_ai.response.id", json!("mine")),
        ("gen_ai.response.finish_reasons", json!(["length"])),
        ("gen_ai.usage.input_tokens", json!(100)),
        ("gen_ai.usage.output_tokens", json!(20)),
    ] {
        assert_eq!(named("text_completion")[key], value, "{key}");
    }

    // Each exports what it has left as it stops, so nothing more can come.
    for server in [&mut trio.gateway, &mut trio.prefill, &mut trio.generation] {
        server.process.signal("TERM");
        server.process.wait().await;
    }
    let spans = collector.spans();
    assert_eq!(spans.len(), 14);
    assert!(spans.iter().all(|span| span.attributes.get("error.type").is_none()), "{spans:#?}");
}

#[tokio::test]
async fn the_clients_choice_to_sample_holds_and_a_bad_header_starts_a_new_trace() {
    let collector = Collector::start().await;
    let mut variables = collector.variables("http/protobuf");
    variables.extend([("OTEL_SERVICE_NAME", "mine"), ("OTEL_BSP_SCHEDULE_DELAY", "3600000")]);
    let mut server = serve(&variables).await;
    let (refused, sampled) = traceparent(2, "01");
    for (header, body, status) in [
        (traceparent(1, "00").1, long_prompt(7), 200),
        ("00-no-such-trace".into(), long_prompt(8), 200),
        (sampled, json!({"prompt": "a", "temperature": -1}), 400),
    ] {
        let post = server.http.post(COMPLETIONS).header("traceparent", header).json(&body);
        assert_eq!(post.send().await.unwrap().status(), status);
    }
    server.process.signal("TERM");
    server.process.wait().await;

    let (failed, others): (Vec<_>, Vec<_>) =
        collector.spans().into_iter().partition(|span| span.trace == refused);
    assert_eq!(tree(&failed, CLIENTS_SPAN), "text_completion@mine(prepare@mine)");
    assert_eq!(failed[1].attributes["error.type"], "invalid_argument");
    let want = "text_completion@mine(generate@mine(decode@mine prefill@mine) prepare@mine)";
    assert_eq!((tree(&others, "").as_str(), others.len()), (want, 5));
}

/// An export may take an hour here and the queue holds 8 spans, so a request or an exit that waited
/// for the collector would never end.
#[tokio::test]
async fn a_collector_that_never_answers_holds_up_no_request_and_no_exit() {
    for protocol in ["grpc", "http/protobuf"] {
        let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut server = serve(&[
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{}", silent.local_addr().unwrap())),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000"),
            ("OTEL_BSP_MAX_QUEUE_SIZE", "8"),
            ("OTEL_BSP_SCHEDULE_DELAY", "1"),
        ])
        .await;
        server.grpc.generate(greedy("a", 1)).await.unwrap();
        let _export = silent.accept().await.unwrap();
        for _ in 0..20 {
            server.grpc.generate(greedy("a", 1)).await.unwrap();
        }
        server.process.signal("TERM");
        assert_eq!(server.process.wait().await.code(), Some(0));
        assert_contains(&server.process.log(), "before the last spans were exported");
    }
}

#[tokio::test]
async fn vllms_flag_names_the_collector_in_place_of_the_variable() {
    let (collector, other) = tokio::join!(Collector::start(), Collector::start());
    for (number, endpoint, protocol) in [
        (1, collector.url.replace("http://", "grpc://"), ""),
        (2, format!("{}/v1/traces", collector.url), "http/protobuf"),
    ] {
        let mut command = baton(["serve", "--port=0", "--grpc-port=0", "--device=cpu"]);
        command.arg(tiny()).args(["--otlp-traces-endpoint", &endpoint]);
        let server = Server::ready(Process::spawn(command.envs(other.variables(protocol)))).await;
        let (trace, header) = traceparent(number, "01");
        let post = server.http.post(COMPLETIONS).header("traceparent", header);
        assert_eq!(post.json(&long_prompt(7)).send().await.unwrap().status(), 200);
        collector.trace(&trace, 1).await;
    }
    assert!(other.spans().is_empty());
}

#[tokio::test]
async fn a_request_for_tensors_is_traced_to_its_batch() {
    let collector = Collector::start().await;
    let mut command = baton(["serve", "--port=0", "--grpc-port=0"]);
    command.args(repository_flags().split(' ')).envs(collector.variables("grpc"));
    let server = Server::ready(Process::spawn(&mut command)).await;
    let (trace, header) = traceparent(1, "01");
    assert_eq!(answer(affine(&server, 1.0).header("traceparent", header)).await, Ok(1.0));
    let spans = collector.trace(&trace, 2).await;
    assert_eq!(tree(&spans, CLIENTS_SPAN), "infer@baton(run@baton)");
    let named = |name| &spans.iter().find(|span| span.name == name).unwrap().attributes;
    assert_eq!(named("infer")["baton.model"], "affine");
    assert_eq!(named("run")["baton.batch_size"], 1);
}
