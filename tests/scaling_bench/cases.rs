//! The ways in which a request or a load can grow. A model's attention is not linear in its
//! context, so long prompts are only tokenized, and answers are short.

use std::path::PathBuf;

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{self, GenerateRequest};
use baton_tests::grpc::greedy;
use baton_tests::limits::{Call, GENERATE, INFER, deep_schema, generate, infer, wide_schema};
use baton_tests::models::{smol, tiny};
use serde_json::{Value, json};

const PROSE: &str = "The quick brown fox, who was 12 years old, jumped over a lazy dog.\n";

pub struct Case {
    pub name: &'static str,
    pub usual: usize,
    pub model: fn() -> PathBuf,
    /// Sent one by one before anything is measured.
    pub setup: fn(usize) -> Vec<Call>,
    /// For a size and the round's number: calls that are sent at once.
    pub round: fn(usize, u32) -> Vec<Call>,
    pub rounds_max: u32,
}

const fn case(name: &'static str, usual: usize, round: fn(usize, u32) -> Vec<Call>) -> Case {
    Case { name, usual, model: tiny, setup: |_| Vec::new(), round, rounds_max: u32::MAX }
}

const fn with_real_tokenizer(case: Case) -> Case {
    Case { model: || smol().into(), ..case }
}

const fn with_grammars(case: Case) -> Case {
    Case { setup: |_| constrained(json!({}), 0), ..case }
}

pub const CASES: &[Case] = &[
    with_real_tokenizer(case("Text, KiB", 100, |size, _| {
        vec![Call::http("/tokenize", json!({"prompt": PROSE.repeat((size << 10) / PROSE.len())}))]
    })),
    with_real_tokenizer(case("Messages", 200, |size, _| {
        let messages = vec![json!({"role": "user", "content": PROSE}); size];
        vec![Call::http("/tokenize", json!({"messages": messages}))]
    })),
    case("Token ids", 30_000, |size, _| {
        vec![Call::http("/detokenize", json!({"tokens": vec![100; size]}))]
    }),
    case("Tools", 50, |size, _| {
        let function = |index| json!({"name": format!("f{index}"), "parameters": wide_schema(8)});
        let tool = |index| json!({"type": "function", "function": function(index)});
        let tools = Value::from_iter((0..size).map(tool));
        let messages = json!([{"role": "user", "content": "Hi"}]);
        vec![Call::http("/tokenize", json!({"messages": messages, "tools": tools}))]
    }),
    with_grammars(case("Schema, properties", 50, |size, round| {
        constrained(wide_schema(size), round)
    })),
    with_grammars(case("Schema, levels", 6, |size, round| constrained(deep_schema(size), round))),
    case("Stop strings, over 4,000 tokens", 6, |size, _| {
        let stop = (0..size).map(|index| format!("{}{index}!", "a".repeat(100))).collect();
        let resume_token_ids = vec![100; 4000];
        vec![Call::grpc(GENERATE, &GenerateRequest { stop, resume_token_ids, ..greedy("a", 4000) })]
    }),
    case("`n`", 12, |size, _| {
        vec![Call::completion(json!({"n": size, "max_tokens": 16, "ignore_eos": true}))]
    }),
    case("KServe rows", 25, |size, _| {
        vec![Call::grpc(INFER, &infer(size, "a", json!({"ignore_eos": true})))]
    }),
    case("Streams, all but 32 in the queue", 300, |size, _| {
        vec![Call::grpc(GENERATE, &greedy("a", 8)); size]
    }),
    case("Sessions opened", 200, |size, round| {
        (0..size).map(|index| open(format!("{round}/{index}"))).collect()
    }),
    Case {
        setup: |size| [vec![open("s".into())], vec![turn(); size]].concat(),
        rounds_max: 20,
        ..case("Turns before a turn", 100, |_, _| vec![turn()])
    },
];

/// Each round has a grammar of its own, since a worker keeps those that it has compiled.
fn constrained(mut schema: Value, round: u32) -> Vec<Call> {
    schema["title"] = round.to_string().into();
    vec![Call::completion(json!({"structured_outputs": {"json": schema}}))]
}

fn open(session_id: String) -> Call {
    Call::grpc("/baton.v1.Sessions/OpenSession", &v1::OpenSessionRequest { session_id })
}

fn turn() -> Call {
    let request = GenerateRequest { session_id: "s".into(), ..generate(Input::Text("a".into())) };
    Call::grpc(GENERATE, &request)
}
