//! A request beyond each limit on each front that has it, for a model with a context of 8,192.

use baton_proto::inference::ModelInferRequest;
use baton_proto::v1::generate_request::{Constraint, Input};
use baton_proto::v1::{self, GenerateRequest};
use serde_json::{Value, json};
use tonic::Code;

use super::{Call, GENERATE, INFER, chat_of, deep_schema, generate, infer, list, wide_schema};
use crate::Server;
use crate::grpc::greedy;
use crate::http::{CHAT, COMPLETIONS};
use crate::models::{Variant, tiny};

const MIB: usize = 1 << 20;
const VALUES: &str = "500000 values";

pub struct Excess {
    pub what: &'static str,
    pub call: Call,
    /// An HTTP status or a gRPC code.
    pub status: u16,
    /// How the refusal has to name the limit.
    pub limit: &'static str,
}

fn invalid(what: &'static str, limit: &'static str, call: Call) -> Excess {
    let status = if call.is_grpc { Code::InvalidArgument as u16 } else { 400 };
    Excess { what, call, status, limit }
}

pub fn excesses() -> Vec<Excess> {
    [sizes(), values(), options(), room()].into_iter().flatten().collect()
}

fn sizes() -> Vec<Excess> {
    let too_large = |status, limit, call| Excess { status, ..invalid("request size", limit, call) };
    let (huge, out_of_range) = ("a".repeat(16 * MIB), Code::OutOfRange as u16);
    let mut all = vec![
        too_large(413, "32 MiB", Call::http(COMPLETIONS, " ".repeat(32 * MIB + 1))),
        too_large(out_of_range, "16777216", Call::grpc(GENERATE, &greedy(&huge, 1))),
        too_large(out_of_range, "16777216", Call::grpc(INFER, &infer(1, &huge, ""))),
        invalid("batch", "256", Call::grpc(INFER, &infer(257, "a", ""))),
    ];
    for (what, limit, bytes) in [("text", "8388608", 8 * MIB + 2), ("context", "8192", 7 * MIB)] {
        let text = "1,".repeat(bytes / 2);
        let calls = [
            Call::http(COMPLETIONS, format!(r#"{{"prompt": "{text}"}}"#)),
            Call::grpc(GENERATE, &greedy(&text, 1)),
            Call::grpc(INFER, &infer(1, &text, "")),
            Call::grpc(GENERATE, &GenerateRequest { session_id: "s".into(), ..greedy(&text, 1) }),
        ];
        all.extend(calls.map(|call| invalid(what, limit, call)));
    }
    let ids = v1::DetokenizeRequest { token_ids: vec![1; 3 * MIB], ..Default::default() };
    let content = "1,".repeat(MIB);
    let message = v1::ChatMessage { role: "user".into(), content, ..Default::default() };
    let messages = list(r#"{"role": "user", "content": ""}"#, 10);
    let rounds = format!(r#"{{"messages": {messages}, "chat_template_kwargs": {{"loops": 1}}}}"#);
    all.extend([
        invalid("context, as a chat", "8192", Call::grpc(GENERATE, &chat_of(message))),
        invalid("context, as ids", "8192", Call::completion(json!({"prompt": vec![7; 100_000]}))),
        invalid("text, from ids", "8388608", Call::grpc("/baton.v1.Inference/Detokenize", &ids)),
        invalid("template", "5000000 units", Call::http(CHAT, rounds)),
    ]);
    all
}

/// Each of these would take over half a gigabyte once parsed.
fn values() -> Vec<Excess> {
    let lists = format!(r#"{{"a": {}}}"#, list("[0]", 2 * MIB));
    let schema = Some(Constraint::JsonSchema(lists.clone()));
    let call = v1::ToolCall { arguments: lists.clone(), ..Default::default() };
    let called = v1::ChatMessage { tool_calls: vec![call], ..Default::default() };
    let tensor = ModelInferRequest { inputs: vec![Default::default()], ..Default::default() };
    let calls = [
        Call::http(CHAT, format!(r#"{{"messages": [], "chat_template_kwargs": {lists}}}"#)),
        Call::http(COMPLETIONS, format!(r#"{{"prompt": {}}}"#, list(r#""""#, 3 * MIB))),
        Call::http(CHAT, format!(r#"{{"messages": [], "tools": {}}}"#, list("0", 5 * MIB))),
        Call::repeated(GENERATE, &chat_of(Default::default()), 4_000_000),
        Call::grpc(GENERATE, &GenerateRequest { constraint: schema, ..greedy("a", 1) }),
        Call::grpc(GENERATE, &chat_of(called)),
        Call::repeated(INFER, &tensor, 4_000_000),
        Call::grpc(INFER, &infer(1, "a", lists)),
    ];
    calls.map(|call| invalid("values", VALUES, call)).into()
}

fn options() -> Vec<Excess> {
    let good = || generate(Input::Text("a".into()));
    let stops = |stop: Vec<String>| (json!({"stop": stop}), GenerateRequest { stop, ..good() });
    let schema = |schema: Value| {
        let constraint = Some(Constraint::JsonSchema(schema.to_string()));
        (json!({"structured_outputs": {"json": schema}}), GenerateRequest { constraint, ..good() })
    };
    let cache_salt = "a".repeat(4097);
    let salted = (json!({"cache_salt": cache_salt}), GenerateRequest { cache_salt, ..good() });
    let mut all = vec![
        invalid("n", "128", Call::completion(json!({"n": 129}))),
        invalid("n", "128", Call::grpc(GENERATE, &GenerateRequest { n: Some(129), ..good() })),
        invalid(
            "whole answers",
            "256 MiB",
            Call::completion(
                json!({"n": 128, "logprobs": 20, "max_tokens": 4000, "min_tokens": 4000}),
            ),
        ),
        invalid("answers", "1024", Call::completion(json!({"prompt": vec!["a"; 9], "n": 128}))),
    ];
    for (what, limit, (fields, request)) in [
        ("stop strings", "limit is 64", stops(vec!["a".into(); 65])),
        ("stop string", "limit is 1024", stops(vec!["a".repeat(1025)])),
        ("schema size", "262144", schema(wide_schema(10_000))),
        ("schema depth", "64 levels", schema(deep_schema(64))),
        ("schema pattern", "2000000 steps", schema(json!({"pattern": "a?".repeat(20_000)}))),
        ("salt", "4096", salted),
    ] {
        let kserve = Call::grpc(INFER, &infer(1, "a", &fields));
        let calls = [Call::completion(fields), Call::grpc(GENERATE, &request), kserve];
        all.extend(calls.map(|call| invalid(what, limit, call)));
    }
    all
}

fn room() -> Vec<Excess> {
    let full = |what, limit, call: Call| {
        let status = if call.is_grpc { Code::ResourceExhausted as u16 } else { 429 };
        Excess { what, call, status, limit }
    };
    let ids = |count| generate(Input::Tokens(v1::Tokens { ids: vec![7; count] }));
    let many = GenerateRequest { n: Some(128), max_tokens: Some(4000), ..ids(4000) };
    let body = json!({"prompt": vec![7; 4000], "n": 128, "max_tokens": 4000, "ignore_eos": true});
    let rows = infer(64, &"a".repeat(1000), json!({"max_tokens": 4000, "ignore_eos": true}));
    let turn = GenerateRequest { session_id: "s".into(), ..ids(20_000) };
    vec![
        invalid("queue", "20000", Call::completion(body)),
        invalid("queue", "20000", Call::grpc(GENERATE, &many)),
        invalid("queue", "20000", Call::grpc(INFER, &rows)),
        full("session budget", "16384", Call::grpc(GENERATE, &turn)),
    ]
}

/// A server that refuses every one of [`excesses`], and has started the threads that they need.
pub async fn strict_server() -> (Server, Variant) {
    let model = Variant::of(tiny());
    let template = "{% if loops %}{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}\
                    {% endfor %}{% endif %}{% for m in messages %}{{ m.content }}{% endfor %}";
    model.write("chat_template.jinja", template);
    let server =
        Server::serve(&model, "--max-num-seqs 1 --max-queued-tokens 20000 --session-budget 16KiB")
            .await;
    let session = v1::OpenSessionRequest { session_id: "s".into() };
    server.grpc.sessions().open_session(session).await.unwrap();
    let constraint = Some(Constraint::JsonObject(true));
    server.grpc.generate(GenerateRequest { constraint, ..greedy("a", 2) }).await.unwrap();
    (server, model)
}
