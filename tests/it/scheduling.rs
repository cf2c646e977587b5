//! A small pool, a full queue, and clients that leave.

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, Tokens};
use baton_tests::grpc::greedy;
use baton_tests::http::{CHAT, COMPLETIONS, refusal};
use baton_tests::models::{smol, tiny};
use baton_tests::{Server, assert_contains, eventually};
use futures::future::join_all;
use serde_json::json;
use tokio::task::JoinHandle;
use tonic::Code;

use crate::ask;

const PREFILL_TOKENS: &str = "baton_prefill_tokens_total";

fn from_ids(ids: Vec<u32>, max_tokens: u32) -> GenerateRequest {
    GenerateRequest { input: Some(Input::Tokens(Tokens { ids })), ..greedy("", max_tokens) }
}

#[tokio::test]
async fn a_prompt_that_can_never_fit_the_pool_is_refused_at_once() {
    let server = Server::serve(tiny(), "--kv-cache-tokens 128").await;
    let body = |prompt_tokens| json!({"prompt": vec![7; prompt_tokens], "ignore_eos": true});

    let (status, error) = refusal(server.http.post(COMPLETIONS).json(&body(200))).await;
    assert_eq!((status, &error["param"]), (400, &json!("prompt")));
    assert_contains(error["message"].as_str().unwrap(), "128");

    let reply = server.http.call(COMPLETIONS, &body(10)).await;
    assert_eq!(reply["usage"]["completion_tokens"], 16);
}

#[tokio::test]
async fn requests_that_overfill_the_pool_all_get_their_solo_answers() {
    let (solo, crowded) = tokio::join!(
        Server::serve(tiny(), "--no-enable-prefix-caching --enforce-eager"),
        Server::serve(tiny(), "--kv-cache-tokens 256"),
    );
    let requests = (10..18).map(|first| from_ids((first..first + 20).collect(), 100));
    let answers = join_all(requests.clone().map(|request| crowded.grpc.generate(request))).await;

    for (request, answer) in requests.zip(answers) {
        let want = solo.grpc.generate(request).await.unwrap().token_ids;
        assert_eq!(want.len(), 100);
        assert_eq!(answer.unwrap().token_ids, want);
    }
    let steps = crowded.wait_until_idle().await.steps;
    assert!(steps <= 8 * 110, "{steps} steps are more than one request at a time would take");
}

#[tokio::test]
async fn a_chat_with_no_limit_fills_the_context() {
    let server = Server::serve(tiny(), "--max-model-len 512").await;
    let reply = server.http.call(CHAT, &ask("?", json!({"ignore_eos": true}))).await;
    assert_eq!(reply["usage"]["prompt_tokens"], 20);
    assert_eq!(reply["usage"]["completion_tokens"], 492);
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
}

#[derive(Clone, Copy, Debug)]
enum Client {
    Plain,
    Streamed,
    Grpc,
}

impl Client {
    /// Sends a request and reads its answer, until the task is aborted.
    fn start(self, server: &Server, prompt: Vec<u32>, max_tokens: u32) -> JoinHandle<()> {
        let (http, grpc) = (server.http.clone(), server.grpc.clone());
        let body = json!({"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": true});
        tokio::spawn(async move {
            match self {
                Self::Plain => drop(http.call(COMPLETIONS, &body).await),
                Self::Streamed => drop(http.stream(COMPLETIONS, &body).await),
                Self::Grpc => drop(grpc.generate(from_ids(prompt, max_tokens)).await),
            }
        })
    }
}

/// Leaves in the middle of the answer.
async fn leave(client: JoinHandle<()>) {
    client.abort();
    assert!(client.await.is_err_and(|error| error.is_cancelled()), "the request had ended");
}

/// The real checkpoint is slow enough that 4000 tokens leave ample time to act.
#[tokio::test]
async fn a_client_that_leaves_cancels_its_request_in_every_phase() {
    let flags = "--max-num-seqs 1 --max-num-batched-tokens 16 --no-enable-prefix-caching";
    let server = Server::serve(smol(), flags).await;
    let prefilled = async || server.http.metric(PREFILL_TOKENS).await;
    let prefill_passes = async |mark| {
        eventually("the prefill advances", async || (prefilled().await > mark).then_some(())).await;
    };

    for client in [Client::Plain, Client::Streamed, Client::Grpc] {
        let (steps_before, before) = (server.wait_until_idle().await.steps, prefilled().await);
        let decoding = client.start(&server, vec![100], 4000);
        prefill_passes(before).await;

        let queued = client.start(&server, vec![100; 4000], 1);
        server.wait_for_load(1, 1).await;
        leave(queued).await;
        server.wait_for_load(1, 0).await;
        leave(decoding).await;
        let steps = server.wait_until_idle().await.steps - steps_before;
        assert!(steps < 1000, "{client:?} went on decoding for {steps} steps");
        assert_eq!(prefilled().await, before + 1.0, "{client:?} was run from the queue");

        let prefilling = client.start(&server, vec![100; 4000], 1);
        prefill_passes(before + 1.0).await;
        leave(prefilling).await;
        server.wait_until_idle().await;
        let computed = prefilled().await - before;
        assert!(computed < 2000.0, "{client:?} went on prefilling for {computed} tokens");
    }
}

#[tokio::test]
async fn a_full_queue_refuses_at_once_and_recovers() {
    let server = Server::serve(smol(), "--max-num-seqs 1 --max-queued-tokens 64").await;
    let running = Client::Grpc.start(&server, vec![100], 4000);
    server.wait_for_load(1, 0).await;
    let queued = Client::Plain.start(&server, vec![100; 60], 1);
    server.wait_for_load(1, 1).await;

    for stream in [false, true] {
        let body = json!({"prompt": vec![100; 10], "stream": stream});
        let response = server.http.post(COMPLETIONS).json(&body).send().await.unwrap();
        assert_eq!(response.status(), 429);
        assert_eq!(response.headers()["retry-after"], "1");
        assert_contains(&response.text().await.unwrap(), "queue");
    }
    let status = server.grpc.generate(from_ids(vec![100; 10], 1)).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_eq!(server.http.metric("baton_rejections_total").await, 3.0);

    leave(running).await;
    queued.await.unwrap();
    server.grpc.generate(from_ids(vec![100; 10], 1)).await.unwrap();
}

#[tokio::test]
async fn answers_that_would_overfill_even_an_empty_queue_are_invalid() {
    let server = Server::serve(tiny(), "--max-num-seqs 1").await;
    let prompts = [7, 8, 9].map(|token| vec![token; 8000]);
    let body = json!({"prompt": prompts, "n": 128, "max_tokens": 100, "ignore_eos": true});
    let (status, error) = refusal(server.http.post(COMPLETIONS).json(&body)).await;
    assert_eq!(status, 400);
    assert_contains(error["message"].as_str().unwrap(), "queue of 2097152 tokens");
    assert_eq!(server.http.metric("baton_rejections_total").await, 0.0);
}
