//! Sessions in `baton serve`.

use std::fs;
use std::process::Command;

use baton_proto::v1::multiplex_request::Action;
use baton_proto::v1::multiplex_response::Event;
use baton_proto::v1::{self, MultiplexRequest};
use baton_tests::models::tiny;
use baton_tests::{EtcdServer, Server, assert_contains, eventually, root, run_client};
use futures::{TryStreamExt, stream};
use tonic::Code;

use super::{SESSION, get, named, open, settled_turns};

#[tokio::test]
async fn the_examples_in_the_manual_work() {
    let server = Server::serve(tiny(), "--max-model-len 256").await;
    let manual = fs::read_to_string(root().join("docs/reference/sessions.md")).unwrap();
    let manual =
        manual.replace("\\\n", "").replace("localhost:8001", &server.grpc.address.to_string());
    let mut printed = String::new();
    for example in manual.lines().filter(|line| line.starts_with("grpcurl ")) {
        printed +=
            &run_client(Command::new("sh").args(["-c", example]).env("no_proxy", "127.0.0.1"))
                .await;
    }
    for fragment in ["FINISH_REASON_", r#""content": "Hi""#, r#""turnCount": 2"#] {
        assert_contains(&printed, fragment);
    }
    assert_eq!(get(&server, "retry").await.unwrap().turn_count, 1);
    assert_eq!(get(&server, "demo").await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn multiplex_carries_turns_and_each_refusal_has_its_code() {
    let server = Server::serve(tiny(), "").await;
    let unopened = server.grpc.generate(named("one", 3)).await;
    assert_eq!(unopened.unwrap_err().code(), Code::NotFound);
    open(&server, SESSION).await;

    let action = Some(Action::Generate(named("one", 3)));
    let requests = stream::iter([MultiplexRequest { request_id: "mine".into(), action }]);
    let events = server.grpc.inference().multiplex(requests).await.unwrap().into_inner();
    let events: Vec<_> = events.try_collect().await.unwrap();
    assert!(
        matches!(&events.last().unwrap().event, Some(Event::Response(it)) if it.usage.is_some())
    );
    assert_eq!(settled_turns(&server).await, ["one"]);

    for (source, turn_count, copy, want) in [
        ("", None, "", Code::InvalidArgument),
        (SESSION, Some(2), "", Code::InvalidArgument),
        (SESSION, None, SESSION, Code::AlreadyExists),
        ("unopened", None, "", Code::NotFound),
    ] {
        let (session_id, new_session_id) = (source.into(), copy.into());
        let request = v1::ForkSessionRequest { session_id, turn_count, new_session_id };
        assert_eq!(server.grpc.sessions().fork_session(request).await.unwrap_err().code(), want);
    }
}

#[tokio::test]
async fn a_turn_that_is_cancelled_over_multiplex_frees_its_session_before_it_says_so() {
    let etcd = EtcdServer::start().await;
    let server = Server::serve(tiny(), &format!("--session-store {}", etcd.url())).await;
    open(&server, SESSION).await;
    let (requests, sent) = futures::channel::mpsc::unbounded();
    let mut events = server.grpc.inference().multiplex(sent).await.unwrap().into_inner();
    let send = |action| {
        let request = MultiplexRequest { request_id: "mine".into(), action: Some(action) };
        requests.unbounded_send(request).unwrap();
    };
    let mut next = async || events.message().await.unwrap().unwrap().event.unwrap();
    for round in 0..20 {
        send(Action::Generate(named("endless", 8000)));
        // In the other rounds the cancel comes while the turn is beginning.
        if round % 2 == 0 {
            let first = next().await;
            assert!(matches!(first, Event::Response(_)), "{first:?}");
        }
        send(Action::Cancel(Default::default()));
        let error = loop {
            if let Event::Error(error) = next().await {
                break error;
            }
        };
        assert_eq!(Code::from(error.code), Code::Cancelled, "{error:?}");
        assert!(!get(&server, SESSION).await.unwrap().busy, "round {round}");
    }
}

#[tokio::test]
async fn a_replay_has_the_log_probabilities() {
    let server = Server::serve(tiny(), "").await;
    open(&server, SESSION).await;
    let request =
        v1::GenerateRequest { logprobs: Some(2), prompt_logprobs: Some(1), ..named("one", 3) };
    let answer = server.grpc.generate(request.clone()).await.unwrap();
    let scored = answer.usage.unwrap().prompt_tokens as usize - 1;
    assert_eq!((answer.logprobs.len(), answer.prompt_logprobs.len()), (3, scored));
    assert_eq!(server.grpc.generate(request).await.unwrap(), answer);
}

#[tokio::test]
async fn an_idle_session_is_swept_from_etcd_unasked() {
    let etcd = EtcdServer::start().await;
    let server =
        Server::serve(tiny(), &format!("--session-store {} --session-ttl 1s", etcd.url())).await;
    let keys = async || etcd.ctl("get --prefix --keys-only /baton/default/sessions/").await;
    open(&server, SESSION).await;
    assert_contains(&keys().await, "/accounts/");
    let is_swept = async || (!keys().await.contains("/heads/")).then_some(());
    eventually("the session is swept", is_swept).await;
    assert_eq!(get(&server, SESSION).await.unwrap_err().code(), Code::NotFound);
}
