//! What one key's holder can see of another's, and keys that change.

use std::fs;
use std::sync::LazyLock;

use baton_net::Dialer;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::multiplex_request::Action;
use baton_proto::v1::multiplex_response::Event;
use baton_proto::v1::sessions_client::SessionsClient;
use baton_proto::v1::{self, GenerateRequest};
use baton_tests::grpc::greedy;
use baton_tests::http::{CHAT, COMPLETIONS, refusal};
use baton_tests::{EtcdServer, assert_contains, eventually};
use futures::channel::mpsc;
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use super::{Node, secret, showing, write_keys};
use crate::kserve;

static NOBODY: LazyLock<Dialer> = LazyLock::new(Dialer::default);

fn turn(session_id: &str) -> GenerateRequest {
    GenerateRequest { session_id: session_id.into(), ..greedy("abc", 2) }
}

async fn open(node: &Node, caller: &Dialer, session_id: &str) -> u32 {
    let request = v1::OpenSessionRequest { session_id: session_id.into() };
    let opened = SessionsClient::new(node.channel(caller)).open_session(request).await;
    opened.unwrap().into_inner().turn_count
}

/// Sends a request on a `Multiplex` call, and gives its last event.
type Multiplexed = Result<v1::Usage, Code>;

fn multiplex(
    node: &Node,
    caller: &Dialer,
) -> impl AsyncFnMut(GenerateRequest) -> Multiplexed + use<> {
    let (requests, outgoing) = mpsc::unbounded();
    let mut unopened = Some((InferenceClient::new(node.channel(caller)), outgoing));
    let mut events = None;
    async move |request| {
        if let Some((mut client, outgoing)) = unopened.take() {
            events = Some(client.multiplex(outgoing).await.unwrap().into_inner());
        }
        let action = Some(Action::Generate(request));
        requests.unbounded_send(v1::MultiplexRequest { request_id: "a".into(), action }).unwrap();
        loop {
            match events.as_mut().unwrap().message().await.unwrap().unwrap().event.unwrap() {
                Event::Response(v1::GenerateResponse { usage: Some(usage), .. }) => {
                    return Ok(usage);
                }
                Event::Response(_) => {}
                Event::Error(error) => return Err(error.code.into()),
            }
        }
    }
}

#[tokio::test]
async fn a_tenant_neither_reaches_anothers_session_nor_hits_its_cache() {
    let (etcd, folder) = (EtcdServer::start().await, TempDir::new().unwrap());
    let store = format!("--session-store {}", etcd.url());
    let before_keys = Node::serve(&store, &NOBODY).await;
    open(&before_keys, &NOBODY, "old").await;
    before_keys.generate(&NOBODY, turn("old")).await.unwrap();
    drop(before_keys);

    let keys = json!([{"name": "a"}, {"name": "b"}, {"name": "a", "key": secret("a-too")}]);
    let flags = format!("{store} {} --api-key {}", write_keys(&folder, keys), secret("unnamed"));
    let node = Node::serve(&flags, &NOBODY).await;
    let [a, a_too, b, unnamed] = ["a", "a-too", "b", "unnamed"].map(|name| showing(&NOBODY, name));
    assert_eq!((open(&node, &unnamed, "old").await, open(&node, &a, "old").await), (1, 0));

    open(&node, &a, "s").await;
    node.generate(&a, turn("s")).await.unwrap();
    let (mut of_b, id) = (SessionsClient::new(node.channel(&b)), || "s".to_owned());
    let fork = v1::ForkSessionRequest { session_id: id(), ..Default::default() };
    for refused in [
        of_b.get_session(v1::GetSessionRequest { session_id: id(), first_turn: 0 }).await.err(),
        of_b.fork_session(fork).await.err(),
        of_b.reset_session(v1::ResetSessionRequest { session_id: id() }).await.err(),
        node.generate(&b, turn("s")).await.err(),
        node.generate(&b, turn("../a/s")).await.err(),
    ] {
        assert_eq!(refused.map(|status| status.code()), Some(Code::NotFound));
    }
    assert_eq!(multiplex(&node, &b)(turn("s")).await, Err(Code::NotFound));
    assert_eq!(open(&node, &b, "s").await, 0);
    of_b.close_session(v1::CloseSessionRequest { session_id: id() }).await.unwrap();
    assert_eq!(open(&node, &a_too, "s").await, 1);

    let sequence = async |caller, starts| {
        let output = kserve::extend_over(node.channel(caller), starts, 2, "num_input_tokens").await;
        output.map(|output| output.uint_contents[0]).map_err(|status| status.code())
    };
    let first = sequence(&a, true).await.unwrap();
    assert_eq!(sequence(&b, false).await, Err(Code::InvalidArgument));
    assert_eq!(sequence(&b, true).await, Ok(first));
    assert_eq!(sequence(&a, false).await, Ok(2 * first + 2));

    for front in ["Generate", "Multiplex", COMPLETIONS, CHAT] {
        let prompt = format!("{front} ").repeat(20);
        let is_cached = async |caller| match front {
            "Generate" => {
                let answer = node.generate(caller, greedy(&prompt, 1)).await.unwrap();
                answer.usage.unwrap().cached_tokens > 0
            }
            "Multiplex" => {
                multiplex(&node, caller)(greedy(&prompt, 1)).await.unwrap().cached_tokens > 0
            }
            path => {
                let mut body = json!({"prompt": prompt, "max_tokens": 1});
                if path == CHAT {
                    body = crate::ask(&*prompt, json!({"max_tokens": 1}));
                }
                let reply = node.request(caller, Method::POST, path).json(&body).send().await;
                let reply: Value = reply.unwrap().json().await.unwrap();
                reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0
            }
        };
        for (caller, want) in [(&a, false), (&a_too, true), (&b, false), (&unnamed, false)] {
            assert_eq!(is_cached(caller).await, want, "{front}");
        }
    }
}

#[tokio::test]
async fn keys_and_limits_follow_their_file_and_a_bad_file_changes_nothing() {
    let folder = TempDir::new().unwrap();
    let flag = write_keys(&folder, json!([{"name": "a"}, {"name": "b"}]));
    let mut node = Node::serve(&format!("{flag} --log-level trace"), &NOBODY).await;
    let [a, b, c] = ["a", "b", "c"].map(|name| showing(&NOBODY, name));
    let mut long_call = multiplex(&node, &a);
    long_call(greedy("abc", 1)).await.unwrap();

    let path = folder.path().join("keys.json");
    fs::write(&path, json!({"keys": [secret("c")]}).to_string()).unwrap();
    assert_contains(&node.process.wait_for_line("keys[0]").await, "keeping the API keys");
    fs::remove_file(path).unwrap();
    assert_contains(&node.process.wait_for_line("No such file").await, "keeping the API keys");
    node.generate(&a, greedy("abc", 1)).await.unwrap();

    write_keys(&folder, json!([{"name": "b", "max_concurrent_requests": 1}, {"name": "c"}]));
    eventually("the new key works", async || node.generate(&c, greedy("abc", 1)).await.ok()).await;
    assert_eq!(long_call(greedy("abc", 1)).await, Err(Code::Unauthenticated));
    let (status, error) = refusal(node.request(&a, Method::GET, "/v1/models")).await;
    assert_eq!((status, &error["code"]), (401, &json!("invalid_api_key")));

    let complete = |n| {
        let body = json!({"prompt": "abc", "max_tokens": 1, "n": n});
        node.request(&b, Method::POST, COMPLETIONS).json(&body)
    };
    assert_eq!(refusal(complete(2)).await.0, 400);
    for _ in 0..3 {
        assert_eq!(complete(1).send().await.unwrap().status(), 200);
    }
    node.assert_no_secret_is_logged();
}
