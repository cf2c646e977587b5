//! The native API through its generated client.

use std::collections::BTreeMap;

use baton_proto::v1::multiplex_request::{Action, Cancel};
use baton_proto::v1::multiplex_response::Event;
use baton_proto::v1::{self, FinishReason, GenerateRequest, GenerateResponse};
use baton_tests::Server;
use baton_tests::grpc::{append, greedy};
use baton_tests::models::{smol, tiny};
use futures::{TryStreamExt, stream};
use tonic::Code;

use crate::{COUNT, COUNTED};

#[tokio::test]
async fn a_stream_opens_with_its_identity_and_closes_with_its_usage() {
    let server = Server::serve(tiny(), "--served-model-name tiny").await;
    let mut client = server.grpc.inference();
    let model = client.list_models(v1::ListModelsRequest {}).await.unwrap().into_inner().models;
    let [model] = &model[..] else { panic!("{model:?}") };
    assert_eq!((model.name.as_str(), model.vocab_size), ("tiny", 320));

    let request = GenerateRequest { request_id: "mine".into(), ..greedy("abc", 50) };
    let stream = client.generate(request).await.unwrap().into_inner();
    let responses: Vec<_> = stream.try_collect().await.unwrap();
    let (first, rest) = responses.split_first().unwrap();
    assert_eq!((first.request_id.as_str(), &first.fingerprint), ("mine", &model.fingerprint));
    assert!(first.seed.is_some() && rest.iter().all(|response| response.seed.is_none()));

    let (last, before) = responses.split_last().unwrap();
    let usage = v1::Usage { prompt_tokens: 3, completion_tokens: 50, ..Default::default() };
    assert_eq!((last.finish_reason(), last.usage), (FinishReason::Length, Some(usage)));
    assert!(before.iter().all(|response| response.usage.is_none()));
    assert_eq!(responses.iter().map(|response| response.token_ids.len()).sum::<usize>(), 50);
}

#[tokio::test]
async fn text_survives_tokenizing_and_detokenizing() {
    let server = Server::serve(tiny(), "").await;
    let text = "naïve 🦀\n<|im_end|>";
    let input = Some(v1::tokenize_request::Input::Text(text.into()));
    let mut client = server.grpc.inference();
    let tokens = client.tokenize(v1::TokenizeRequest { input, ..Default::default() }).await;
    let token_ids = tokens.unwrap().into_inner().token_ids;
    let back = client.detokenize(v1::DetokenizeRequest { token_ids, ..Default::default() }).await;
    assert_eq!(back.unwrap().into_inner().text, text);
}

#[tokio::test]
async fn a_duplicate_a_bad_request_and_a_cancel_disturb_nothing_else_on_the_call() {
    let server = Server::serve(smol(), "").await;
    let requests = [
        ("count", Action::Generate(greedy(COUNT, 12))),
        ("count", Action::Generate(greedy("duplicate", 12))),
        ("empty", Action::Generate(greedy("", 12))),
        ("long", Action::Generate(greedy("a", 4000))),
        ("long", Action::Cancel(Cancel {})),
        ("unknown", Action::Cancel(Cancel {})),
        ("crabs", Action::Generate(greedy(&"🦀".repeat(6), 9))),
    ]
    .map(|(id, action)| v1::MultiplexRequest { request_id: id.into(), action: Some(action) });
    let call = server.grpc.inference().multiplex(stream::iter(requests)).await;
    let mut events = call.unwrap().into_inner();

    let mut answers = BTreeMap::<String, GenerateResponse>::new();
    let mut errors = Vec::new();
    while let Some(event) = events.message().await.unwrap() {
        match event.event.unwrap() {
            Event::Response(next) => append(answers.entry(event.request_id).or_default(), next),
            Event::Error(error) => errors.push((event.request_id, Code::from(error.code))),
        }
    }
    errors.sort_by(|a, b| a.0.cmp(&b.0));
    let want = [
        ("count", Code::AlreadyExists),
        ("empty", Code::InvalidArgument),
        ("long", Code::Cancelled),
    ];
    assert_eq!(errors, want.map(|(id, code)| (id.to_owned(), code)));
    assert_eq!(answers["count"].text, COUNTED);
    assert_eq!(answers["crabs"].text, "🦀🦀🦀");
    assert!(server.wait_until_idle().await.steps < 4000);
}
