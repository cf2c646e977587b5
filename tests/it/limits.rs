//! Requests beyond a limit, and huge ones within it.

use std::time::{Duration, Instant};

use baton_proto::inference::ModelInferRequest;
use baton_proto::v1::ChatMessage;
use baton_tests::grpc::greedy;
use baton_tests::http::{CHAT, COMPLETIONS};
use baton_tests::limits::{
    Call, Excess, GENERATE, INFER, Sender, chat_of, excesses, infer, list, strict_server,
    wide_schema,
};
use baton_tests::models::tiny;
use baton_tests::usage::cap;
use baton_tests::{Process, Server, baton};
use serde_json::json;

/// What a server may take beyond what it has when idle.
const HEADROOM_BYTES: u64 = 384 << 20;
const ATTEMPTS: usize = 10;

#[tokio::test]
async fn each_excess_is_refused_by_name_under_a_memory_cap() {
    let (server, _model) = strict_server().await;
    let solo = server.grpc.generate(greedy("a", 20)).await.unwrap().token_ids;
    let sender = Sender::new(&server);
    cap(server.process.id(), HEADROOM_BYTES, 600);

    for Excess { what, call, status, limit } in excesses() {
        println!("{what} over {}", call.front());
        let (got, message) = sender.send(&call).await.unwrap_err();
        assert!(got == status && message.contains(limit), "{got}: {message}");
        // The part of a refused batch that did fit is cancelled, but fills the queue until then.
        server.wait_until_idle().await;
    }
    assert_eq!(server.grpc.generate(greedy("a", 20)).await.unwrap().token_ids, solo);
    server.wait_until_idle().await;
}

/// With one thread for all streams, any work that is done there stops them for as long as it takes.
/// A busy machine can stop them too, but not in every attempt.
#[tokio::test]
async fn a_stream_flows_while_a_huge_request_is_read() {
    let mut command = baton(["serve", "--port", "0", "--grpc-port", "0", "--device", "cpu"]);
    command.arg(tiny()).env("TOKIO_WORKER_THREADS", "1");
    let server = Server::ready(Process::spawn(&mut command)).await;
    let sender = Sender::new(&server);

    let messages = list(r#"{"role": "user", "content": "a"}"#, 30_000);
    let message = ChatMessage { role: "user".into(), content: "a".into(), ..Default::default() };
    let tensor = ModelInferRequest { inputs: vec![Default::default()], ..Default::default() };
    let schema = json!({"structured_outputs": {"json": wide_schema(400)}});
    let stop = vec![json!("a".repeat(1023) + "b"); 64];
    for (what, call, refusal) in [
        ("text", Call::http("/tokenize", json!({"prompt": "1,".repeat(15_000)})), None),
        (
            "ids",
            Call::http(COMPLETIONS, format!(r#"{{"prompt": {}}}"#, list("7", 1 << 20))),
            Some("8192"),
        ),
        (
            "messages",
            Call::http(CHAT, format!(r#"{{"messages": {messages}, "n": 0}}"#)),
            Some("n must"),
        ),
        ("schema", Call::completion(schema), None),
        ("messages", Call::repeated(GENERATE, &chat_of(message), 130_000), Some("500000")),
        ("tensors", Call::repeated(INFER, &tensor, 400_000), Some("unexpected")),
        ("rows", Call::grpc(INFER, &infer(32, "", json!({"stop": stop}))), Some("empty")),
    ] {
        let mut attempts = Vec::new();
        while attempts.last().is_none_or(|&(pause, whole)| 3 * pause > whole) {
            assert!(attempts.len() < ATTEMPTS, "{what} over {}: {attempts:?}", call.front());
            let (pause, whole, outcome) = beside_a_stream(&server, sender.send(&call)).await;
            match (outcome, refusal) {
                (Err((_, message)), Some(fragment)) if message.contains(fragment) => {}
                (outcome, _) => assert_eq!((outcome, refusal), (Ok(()), None), "{what}"),
            }
            attempts.push((pause, whole));
        }
        println!("{what} over {}: {attempts:?}", call.front());
    }
}

/// The longest that a stream was silent during `work`, how long that took, and its outcome.
async fn beside_a_stream<T>(
    server: &Server,
    work: impl Future<Output = T>,
) -> (Duration, Duration, T) {
    let start = Instant::now();
    let (mut heard, mut pause) = (start, Duration::ZERO);
    let streams = async {
        loop {
            let stream = server.grpc.inference().generate(greedy("a", 500)).await;
            let mut stream = stream.unwrap().into_inner();
            while stream.message().await.unwrap().is_some() {
                (pause, heard) = (pause.max(heard.elapsed()), Instant::now());
            }
        }
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        never = streams => never,
    };
    (pause.max(heard.elapsed()), start.elapsed(), outcome)
}
