//! What a refused request leaves behind.

use baton_proto::inference::ModelInferRequest;
use baton_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::multiplex_request::Action;
use baton_proto::v1::sessions_client::SessionsClient;
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::{GenerateRequest, GetSessionRequest, GetTextFilesRequest, MultiplexRequest};
use baton_tests::grpc::greedy;
use baton_tests::http::{CHAT, COMPLETIONS, MESSAGES};
use baton_tests::models::tiny;
use baton_tests::{Server, eventually};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::Request;

/// Every refused request that has room for it has it, and the log must not.
const PRIVATE: &str = "swordfish";

struct Witness {
    server: Server,
    refusals: Vec<String>,
}

impl Witness {
    async fn start() -> Self {
        let server = Server::serve(tiny(), "--api-key key --log-format json").await;
        Self { server, refusals: Vec::new() }
    }

    /// Checks that there has been exactly one more refusal, as `front reason request_id field`.
    async fn check(&mut self, want: &str) {
        self.refusals.push(want.to_owned());
        let lines = eventually(&format!("the log has {want}"), async || {
            let log = self.server.process.log();
            assert!(!log.contains(PRIVATE), "{log}");
            let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            let lines = lines.filter(|line| line["message"] == "request refused").map(|line| {
                let words = ["front", "reason", "request_id", "field"].map(|it| line[it].as_str());
                Vec::from_iter(words.into_iter().flatten()).join(" ")
            });
            Some(Vec::from_iter(lines)).filter(|lines| lines.len() >= self.refusals.len())
        })
        .await;
        assert_eq!(lines, self.refusals);
        let reason = |line: &str| line.split(' ').nth(1).unwrap().to_owned();
        let alike = lines.iter().filter(|line| reason(line) == reason(want)).count();
        let series = format!(r#"baton_refusals_total{{reason="{}"}}"#, reason(want));
        assert_eq!(self.server.http.metric(&series).await, alike as f64);
        assert_eq!(self.server.http.metric("baton_refusals_total").await, lines.len() as f64);
    }
}

#[tokio::test]
async fn every_refusal_over_http_leaves_a_count_and_a_line() {
    let mut witness = Witness::start().await;
    let http = witness.server.http.clone();
    let body = |value: Value| value.to_string();
    let fine = body(json!({"prompt": PRIVATE, "max_tokens": 1}));
    http.post(COMPLETIONS).bearer_auth("key").body(fine.clone()).send().await.unwrap();
    http.post(COMPLETIONS).body(fine.clone()).send().await.unwrap();
    witness.check("http no_key").await;
    http.post(MESSAGES).bearer_auth(PRIVATE).body(fine).send().await.unwrap();
    witness.check("http wrong_key").await;

    for (path, body, want) in [
        (COMPLETIONS, PRIVATE.to_owned(), "malformed id"),
        (MESSAGES, format!(r#"{{"{PRIVATE}": NaN}}"#), "malformed id"),
        (COMPLETIONS, " ".repeat((32 << 20) + 1), "too_large id"),
        ("/swordfish", String::new(), "unsupported id"),
        ("/version", String::new(), "unsupported id"),
        (CHAT, body(json!({"messages": [{"role": 7}]})), "invalid id messages"),
        (
            COMPLETIONS,
            body(json!({"prompt": "a", "logit_bias": {PRIVATE: []}})),
            "invalid id logit_bias",
        ),
        (COMPLETIONS, body(json!({"prompt": "a", "top_p": 7, "n": 3})), "invalid id top_p"),
        (COMPLETIONS, body(json!({"prompt": vec![1; 99_999]})), "context_length id prompt"),
        ("/tokenize", body(json!({"prompt": "a", "model": PRIVATE})), "unknown_model id model"),
        ("/v1/responses", body(json!({"input": "a", "model": PRIVATE})), "unknown_model id model"),
    ] {
        let request = http.post(path).bearer_auth("key").header("x-request-id", "id").body(body);
        assert!(request.send().await.unwrap().status().is_client_error());
        witness.check(&format!("http {want}")).await;
    }

    let long = format!("GET / HTTP/1.1\r\nlong: {}", "a".repeat((32 << 10) - 22));
    for (head, want) in [("swordfish\r\n\r\n", "http malformed"), (&long, "http too_large")] {
        let mut connection = TcpStream::connect(http.address).await.unwrap();
        connection.write_all(head.as_bytes()).await.unwrap();
        assert!(connection.read(&mut [0; 16]).await.unwrap() > 0);
        witness.check(want).await;
    }
}

fn with_key<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", "Bearer key".parse().unwrap());
    request
}

#[tokio::test]
async fn every_refusal_over_grpc_and_kserve_leaves_a_count_and_a_line() {
    let mut witness = Witness::start().await;
    let channel = witness.server.grpc.channel.clone();
    let mut inference = InferenceClient::new(channel.clone());
    let fine = GenerateRequest { request_id: "id".into(), ..greedy(PRIVATE, 1) };
    let unknown = GenerateRequest { model: PRIVATE.into(), ..fine.clone() };
    let large = greedy(&"a".repeat(16 << 20), 1);

    inference.generate(with_key(fine.clone())).await.unwrap();
    inference.generate(fine.clone()).await.unwrap_err();
    witness.check("grpc no_key").await;
    inference.generate(with_key(unknown.clone())).await.unwrap_err();
    witness.check("grpc unknown_model id model").await;
    inference.generate(with_key(large.clone())).await.unwrap_err();
    witness.check("grpc too_large").await;
    let session = GetSessionRequest { session_id: PRIVATE.into(), ..Default::default() };
    SessionsClient::new(channel.clone()).get_session(with_key(session)).await.unwrap_err();
    witness.check("grpc not_found").await;
    let files = with_key(GetTextFilesRequest::default());
    WorkerClient::new(channel.clone()).get_text_files(files).await.unwrap_err();
    witness.check("grpc unsupported").await;

    for (action, want) in [
        (None, "grpc invalid id"),
        (Some(Action::Generate(unknown)), "grpc unknown_model id model"),
        (Some(Action::Generate(large)), "grpc too_large"),
    ] {
        let requests = stream::iter([MultiplexRequest { request_id: "id".into(), action }]);
        let call = inference.multiplex(with_key(requests)).await;
        assert_eq!(call.unwrap().into_inner().count().await, 1);
        witness.check(want).await;
    }

    let mut kserve = GrpcInferenceServiceClient::new(channel);
    for (model, want) in [("", "kserve invalid id"), (PRIVATE, "kserve unknown_model id model")] {
        let request =
            ModelInferRequest { id: "id".into(), model_name: model.into(), ..Default::default() };
        kserve.model_infer(with_key(request.clone())).await.unwrap_err();
        witness.check(want).await;
        let call = kserve.model_stream_infer(with_key(stream::iter([request]))).await;
        assert_eq!(call.unwrap().into_inner().count().await, 1);
        witness.check(want).await;
    }
}
