//! The gRPC front on a real socket, before a scripted worker.

use std::future::pending;

use baton_gateway::testing::{EOS, FINGERPRINT, MODEL, ScriptedWorker, output, soon, tokens};
use baton_gateway::{Gateway, Sessions};
use baton_proto::v1::generate_request::Input;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::multiplex_request::{Action, Cancel};
use baton_proto::v1::multiplex_response::Event;
use baton_proto::v1::{self, GenerateRequest, MultiplexRequest, MultiplexResponse};
use futures::TryStreamExt;
use futures::channel::mpsc;
use tokio::net::TcpListener;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Streaming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::convert::PROMPT_LOGPROBS_PER_RESPONSE;
use super::multiplex::IN_FLIGHT_MAX;

type Client = InferenceClient<Channel>;

async fn connect(gateway: Gateway) -> Channel {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let roster = tokio::sync::watch::Sender::default().subscribe();
    let cluster = super::Cluster { name: String::new(), roster };
    let sessions = Sessions::new(gateway, baton_sessions::Store::in_memory(Default::default()));
    tokio::spawn(super::serve(listener, sessions, cluster, std::time::Duration::MAX, pending()));
    Endpoint::from_shared(url).unwrap().connect().await.unwrap()
}

async fn start() -> (Client, ScriptedWorker) {
    let (gateway, worker) = ScriptedWorker::with_gateway().await;
    (Client::new(connect(gateway).await), worker)
}

fn ask(text: &str) -> GenerateRequest {
    GenerateRequest { input: Some(Input::Text(text.into())), ..Default::default() }
}

#[tokio::test]
async fn the_first_response_allows_a_replay_and_the_last_has_the_usage() {
    let (mut client, mut worker) = start().await;
    let request = GenerateRequest { request_id: "mine".into(), ..ask("Hi") };
    let (call, (id, sent)) = tokio::join!(soon(client.generate(request)), worker.accept());
    let mut responses = call.unwrap().into_inner();

    worker.say(id, "a").await;
    let first = v1::GenerateResponse {
        text: "a".into(),
        token_ids: tokens("a"),
        request_id: "mine".into(),
        seed: Some(sent.sampling.seed),
        fingerprint: FINGERPRINT.into(),
        ..Default::default()
    };
    assert_eq!(soon(responses.message()).await.unwrap(), Some(first));

    worker.say_last(id, "").await;
    let last = v1::GenerateResponse {
        token_ids: vec![EOS],
        finish_reason: v1::FinishReason::Stop.into(),
        usage: Some(v1::Usage {
            prompt_tokens: 2,
            cached_tokens: 0,
            completion_tokens: 2,
            reasoning_tokens: 0,
        }),
        ..Default::default()
    };
    assert_eq!(soon(responses.try_collect::<Vec<_>>()).await.unwrap(), [last]);
}

#[tokio::test]
async fn refusals_have_their_codes() {
    let (mut client, _worker) = start().await;
    for (request, code, fragment) in [
        (GenerateRequest::default(), Code::InvalidArgument, "set text, tokens, chat or prompts"),
        (ask(""), Code::InvalidArgument, "prompt is empty"),
        (GenerateRequest { model: "other".into(), ..ask("Hi") }, Code::NotFound, MODEL),
        // Quoted whole, this name would not fit a header.
        (GenerateRequest { model: "é".repeat(50_000), ..ask("Hi") }, Code::NotFound, "the model"),
    ] {
        let status = soon(client.generate(request)).await.unwrap_err();
        assert_eq!(status.code(), code);
        assert!(status.message().contains(fragment), "{status}");
    }
}

#[tokio::test]
async fn leaving_a_silent_call_cancels_its_request() {
    let (mut client, mut worker) = start().await;
    let (call, (id, _)) = tokio::join!(soon(client.generate(ask("Hi"))), worker.accept());
    drop(call.unwrap());
    assert_eq!(worker.expect_cancel().await, id);
}

#[tokio::test]
async fn a_long_prompts_logprobs_are_spread_over_responses() {
    let (mut client, mut worker) = start().await;
    let positions = 2 * PROMPT_LOGPROBS_PER_RESPONSE + 1;
    let request = GenerateRequest { prompt_logprobs: Some(0), ..ask(&"x".repeat(positions + 1)) };
    let (call, (id, _)) = tokio::join!(soon(client.generate(request)), worker.accept());
    let prompt_logprobs = vec![v1::LinkLogprobs::default(); positions];
    worker.step(vec![v1::LinkOutput { prompt_logprobs, ..output(id, &[EOS]) }]).await;

    let responses: Vec<_> = soon(call.unwrap().into_inner().try_collect()).await.unwrap();
    let shape = |r: &v1::GenerateResponse| (r.prompt_logprobs.len(), r.token_ids.len());
    let full = (PROMPT_LOGPROBS_PER_RESPONSE, 0);
    assert_eq!(responses.iter().map(shape).collect::<Vec<_>>(), [full, full, (1, 1)]);
}

#[tokio::test]
async fn health_follows_readiness() {
    let (gateway, worker) = ScriptedWorker::with_gateway().await;
    let mut client = HealthClient::new(connect(gateway.clone()).await);
    let mut updates = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    let mut wait_for = async |status: ServingStatus| {
        while soon(updates.message()).await.unwrap().unwrap().status() != status {}
    };
    wait_for(ServingStatus::Serving).await;
    drop(worker);
    wait_for(ServingStatus::NotServing).await;
    let _successor = ScriptedWorker::join(&gateway).await;
    wait_for(ServingStatus::Serving).await;
}

/// The client's side of a `Multiplex` call.
struct Multiplexed {
    requests: mpsc::UnboundedSender<MultiplexRequest>,
    responses: Streaming<MultiplexResponse>,
}

impl Multiplexed {
    async fn open() -> (Self, ScriptedWorker) {
        let (mut client, worker) = start().await;
        let (requests, stream) = mpsc::unbounded();
        let responses = soon(client.multiplex(stream)).await.unwrap().into_inner();
        (Self { requests, responses }, worker)
    }

    fn send(&self, id: &str, action: Option<Action>) {
        self.requests.unbounded_send(MultiplexRequest { request_id: id.into(), action }).unwrap();
    }

    fn generate(&self, id: &str, prompt: &str) {
        self.send(id, Some(Action::Generate(ask(prompt))));
    }

    fn cancel(&self, id: &str) {
        self.send(id, Some(Action::Cancel(Cancel {})));
    }

    /// Checks the next event's id, and its text or its error's code.
    async fn expect(&mut self, id: &str, want: Result<&str, Code>) {
        let response = soon(self.responses.message()).await.unwrap().unwrap();
        let got = match response.event.as_ref().unwrap() {
            Event::Response(part) => Ok(part.text.as_str()),
            Event::Error(error) => Err(Code::from(error.code)),
        };
        assert_eq!((response.request_id.as_str(), got), (id, want));
    }
}

#[tokio::test]
async fn a_bad_multiplexed_request_fails_alone() {
    let (mut call, mut worker) = Multiplexed::open().await;
    call.generate("a", "Hi");
    let (a, _) = worker.accept().await;

    call.generate("a", "again");
    call.expect("a", Err(Code::AlreadyExists)).await;
    call.generate("b", "");
    call.expect("b", Err(Code::InvalidArgument)).await;
    call.generate("", "Hi");
    call.expect("", Err(Code::InvalidArgument)).await;
    call.send("b", None);
    call.expect("b", Err(Code::InvalidArgument)).await;

    // The answer outlasts the client's side of the call.
    call.requests.close_channel();
    worker.say_last(a, "done").await;
    call.expect("a", Ok("done")).await;
    assert_eq!(soon(call.responses.message()).await.unwrap(), None);
}

#[tokio::test]
async fn a_multiplexed_id_is_free_once_its_request_is_cancelled_or_finished() {
    let (mut call, mut worker) = Multiplexed::open().await;
    call.cancel("a");
    call.generate("a", "Hi");
    let (cancelled, _) = worker.accept().await;
    call.cancel("a");
    call.expect("a", Err(Code::Cancelled)).await;
    assert_eq!(worker.expect_cancel().await, cancelled);

    for text in ["second", "third"] {
        call.generate("a", "Hi");
        let (id, _) = worker.accept().await;
        worker.say(cancelled, "late").await;
        worker.say_last(id, text).await;
        call.expect("a", Ok(text)).await;
    }
}

#[tokio::test]
async fn a_multiplex_call_is_bounded_and_leaving_it_cancels_all_its_requests() {
    let (mut call, mut worker) = Multiplexed::open().await;
    let mut ids = Vec::new();
    for index in 0..IN_FLIGHT_MAX {
        call.generate(&index.to_string(), "Hi");
        ids.push(worker.accept().await.0);
    }
    call.generate("one more", "Hi");
    call.expect("one more", Err(Code::ResourceExhausted)).await;

    drop(call);
    let mut cancelled = Vec::new();
    for _ in &ids {
        cancelled.push(worker.expect_cancel().await);
    }
    cancelled.sort_unstable();
    assert_eq!(cancelled, ids);
}
