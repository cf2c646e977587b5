use baton_tests::http::{CHAT, COMPLETIONS};
use baton_tests::{Process, assert_contains, baton};
use serde_json::{Value, json};

use super::Trio;
use super::collector::Collector;

/// Every prompt and every secret has it.
const PRIVATE: &str = "swordfish";

fn parse(log: &str) -> Vec<Value> {
    log.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{line}")))
        .collect()
}

#[tokio::test]
async fn the_fullest_log_has_request_ids_but_no_prompt_and_no_secret_and_nor_have_spans() {
    let collector = Collector::start().await;
    let mut variables = collector.variables("http/protobuf");
    variables.extend([
        ("BATON_LOG_LEVEL", "trace"),
        ("BATON_LOG_FORMAT", "json"),
        ("BATON_API_KEY", "swordfish-key"),
        ("BATON_CLUSTER_TOKEN", "swordfish-token"),
        ("HF_TOKEN", "swordfish-hub"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "authorization=swordfish-collector"),
    ]);
    let mut trio = Trio::start(&variables).await;
    let odd_id = "a\"b\\n{\"level\":\"ERROR\"}";
    let prompt = PRIVATE.repeat(20);
    let messages = json!([{"role": "user", "content": prompt}]);
    for (id, path, mut body, status) in [
        (odd_id, COMPLETIONS, json!({"prompt": prompt, "stop": PRIVATE, "echo": true}), 200),
        ("chat", CHAT, json!({"messages": messages, "cache_salt": PRIVATE}), 200),
        (
            "form",
            CHAT,
            json!({"messages": messages, "structured_outputs": {"regex": "(swordfish"}}),
            400,
        ),
        ("model", COMPLETIONS, json!({"prompt": "a", "model": PRIVATE}), 404),
    ] {
        body["max_tokens"] = 3.into();
        let post = || trio.gateway.http.post(path).header("x-request-id", id).json(&body);
        let reply = post().bearer_auth("swordfish-key").send().await.unwrap();
        assert_eq!(reply.status(), status, "{}", reply.text().await.unwrap());
        assert_eq!(post().bearer_auth("swordfish-wrong").send().await.unwrap().status(), 401);
    }

    for server in [&mut trio.gateway, &mut trio.prefill, &mut trio.generation] {
        server.process.signal("TERM");
        server.process.wait().await;
        for line in parse(&server.process.log()) {
            assert!(!line.to_string().contains(PRIVATE), "{line}");
            // A library might spell a prompt in pieces, or in numbers.
            let is_detail = line["level"] == "DEBUG" || line["level"] == "TRACE";
            assert!(!is_detail || line["target"].as_str().unwrap().starts_with("baton"), "{line}");
        }
    }
    let spans = collector.spans();
    spans.iter().for_each(|span| assert!(!span.dump.contains(PRIVATE), "{span:?}"));

    let mut lines = parse(&trio.gateway.process.log());
    lines.retain(|line| line["message"] == "request finished");
    let summary = |line: &Value| json!([line["request_id"], line["outcome"], line["model"]]);
    let want = json!([
        [odd_id, "ok", "tiny"],
        ["chat", "ok", "tiny"],
        ["form", "invalid_argument", "tiny"],
        ["model", "not_found", ""],
    ]);
    assert_eq!(lines.iter().map(summary).collect::<Value>(), want);
    let chat = spans.iter().find(|span| span.attributes["gen_ai.response.id"] == "chat").unwrap();
    assert_eq!((&*chat.name, &lines[1]["trace_id"]), ("chat", &json!(chat.trace)));
}

#[tokio::test]
async fn the_error_that_ends_a_process_is_json_too() {
    let flags = ["serve", "/no/such/model", "--port=0", "--grpc-port=0", "--log-format=json"];
    let mut process = Process::spawn(&mut baton(flags));
    assert_eq!(process.wait().await.code(), Some(1));
    let last = parse(&process.log()).pop().unwrap();
    assert_eq!(last["level"], "ERROR");
    assert_contains(last["message"].as_str().unwrap(), "/no/such/model");
}
