//! Every kind of request, broken at a known token by every kind of signal.

use std::path::Path;

use baton_proto::v1::generate_request::Constraint;
use baton_proto::v1::multiplex_request::Action;
use baton_proto::v1::multiplex_response::Event;
use baton_proto::v1::{GenerateRequest, GenerateResponse, MultiplexRequest};
use baton_tests::grpc::append;
use baton_tests::http::COMPLETIONS;
use baton_tests::models::smol;
use baton_tests::{Cluster, Port, Server, eventually};
use futures::TryStreamExt;
use serde_json::{Value, json};

use super::tap::Tap;
use super::{Reader, SMALL_POOL, content, failovers, requests, sampled, story};
use crate::{COUNT, kserve};

/// Two of the second crab's three tokens are out, and the `7` of the stop string.
const CUT: usize = 5;
const KINDS: usize = 5;

fn crabs() -> GenerateRequest {
    sampled("🦀🦀🦀🦀🦀🦀", 9, 0.3)
}

fn counting() -> GenerateRequest {
    GenerateRequest { stop: vec!["7, 8".into()], ..sampled(COUNT, 12, 0.3) }
}

/// With everything whose state a new worker has to rebuild.
async fn multiplexed(gateway: &Server) -> GenerateResponse {
    let mut request = GenerateRequest {
        logprobs: Some(2),
        prompt_logprobs: Some(1),
        // The comma and the full stop.
        stop_token_ids: vec![28, 30],
        min_tokens: 10,
        ..story(16)
    };
    let sampling = request.sampling.as_mut().unwrap();
    sampling.repetition_penalty = Some(1.3);
    (sampling.frequency_penalty, sampling.presence_penalty) = (Some(1.5), Some(0.5));
    let only = MultiplexRequest { request_id: "m".into(), action: Some(Action::Generate(request)) };
    let call = gateway.grpc.inference().multiplex(futures::stream::iter([only])).await;
    let events: Vec<_> = call.unwrap().into_inner().try_collect().await.unwrap();
    let mut answer = GenerateResponse::default();
    for event in events {
        let Some(Event::Response(mut response)) = event.event else { panic!("{event:?}") };
        answer.prompt_logprobs.append(&mut response.prompt_logprobs);
        append(&mut answer, response);
    }
    content(answer)
}

/// The text and the log-probabilities.
async fn over_http(gateway: &Server) -> (String, Vec<Value>) {
    let body = json!({"prompt": "The sea", "max_tokens": 12, "ignore_eos": true, "seed": 3,
        "temperature": 1, "logprobs": 1});
    let events = gateway.http.stream(COMPLETIONS, &body).await;
    let scores =
        events.iter().filter_map(|e| e["choices"][0]["logprobs"]["token_logprobs"].as_array());
    (baton_tests::http::texts(&events).concat(), scores.flatten().cloned().collect())
}

/// The history of a new sequence.
async fn over_kserve(gateway: &Server) -> Vec<u32> {
    kserve::extend(gateway, true, 12, "history").await.unwrap().uint_contents
}

pub async fn tapped_worker(cluster: &Cluster) -> (Server, Tap) {
    tapped(cluster, smol(), "").await
}

/// A worker of `model` that gateways reach through a tap.
pub async fn tapped(cluster: &Cluster, model: &Path, flags: &str) -> (Server, Tap) {
    let port = Port::reserve();
    let tap = Tap::to(port.address());
    let (port, host) = (port.address().port(), tap.address);
    let flags = format!("{SMALL_POOL} {flags} --grpc-port {port} --advertise-host {host}");
    (cluster.worker(model, &flags).await, tap)
}

#[tokio::test]
async fn an_answer_under_a_schema_is_the_same_and_valid_after_a_kill() {
    let cluster = Cluster::start().await;
    let (worker, tap) = tapped_worker(&cluster).await;
    let gateway = cluster.gateway(1, "").await;
    let digit = json!({"type": "integer", "minimum": 0, "maximum": 9});
    let schema = json!({"type": "array", "items": digit, "minItems": 5, "maxItems": 5});
    let constraint = Some(Constraint::JsonSchema(schema.to_string()));
    let request = GenerateRequest { constraint, ..story(300) };
    let want = content(gateway.grpc.generate(request.clone()).await.unwrap());

    tap.cut_after(CUT);
    let mut reader = Reader::open(&gateway, request).await;
    reader.read(CUT - reader.answer.token_ids.len()).await;
    let _successor = cluster.worker(smol(), SMALL_POOL).await;
    gateway.wait_for_workers(2).await;
    worker.process.signal("KILL");
    let got = reader.finish().await;
    assert_eq!((&got, failovers(&gateway).await), (&want, 1));
    let digits: [u8; 5] = serde_json::from_str(&got.text).unwrap();
    assert!(digits.iter().all(|&digit| digit <= 9), "{digits:?}");
}

#[tokio::test]
async fn a_signal_within_a_character_or_a_stop_string_changes_no_kind_of_answer() {
    let cluster = Cluster::start().await;
    let (mut worker, mut tap) = tapped_worker(&cluster).await;
    let gateway = cluster.gateway(1, "").await;
    let plain = async |request| content(gateway.grpc.generate(request).await.unwrap());
    let want = tokio::join!(plain(crabs()), plain(counting()));
    let want_others =
        tokio::join!(multiplexed(&gateway), over_http(&gateway), over_kserve(&gateway));
    assert_eq!((want.0.text.as_str(), want.1.text.as_str()), ("🦀🦀🦀", " 6, "));
    assert_eq!((want_others.0.prompt_logprobs.len(), want_others.1.1.len()), (3, 12));
    assert_eq!(want_others.2.len(), 13);

    for (round, signal) in (1..).zip(["KILL", "TERM", "STOP"]) {
        tap.cut_after(CUT);
        let broken = async {
            let mut crabs = Reader::open(&gateway, crabs()).await;
            let mut counting = Reader::open(&gateway, counting()).await;
            for (reader, text) in [(&mut crabs, "🦀"), (&mut counting, " 6, ")] {
                reader.read(CUT - reader.answer.token_ids.len()).await;
                assert_eq!((reader.answer.token_ids.len(), &*reader.answer.text), (CUT, text));
            }
            eventually("every stream is at the cut", async || {
                let listed = requests(&gateway).await;
                let at_cut = listed.iter().filter(|r| r.completion_tokens as usize == CUT);
                (at_cut.count() == KINDS).then_some(())
            })
            .await;
            let successor = tapped_worker(&cluster).await;
            gateway.wait_for_workers(2).await;
            worker.process.signal(signal);
            (successor, tokio::join!(crabs.finish(), counting.finish()))
        };
        let ((successor, got), multiplexed, http, kserve) =
            tokio::join!(broken, multiplexed(&gateway), over_http(&gateway), over_kserve(&gateway));
        assert_eq!((&got, &(multiplexed, http, kserve)), (&want, &want_others), "after {signal}");
        assert_eq!(failovers(&gateway).await as usize, round * KINDS);
        gateway.wait_for_workers(1).await;
        (worker, tap) = successor;
    }
}
