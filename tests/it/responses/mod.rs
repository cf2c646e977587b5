//! `/v1/responses`, through OpenAI's SDK and across processes.

use std::fs;
use std::process::Command;

use baton_tests::http::refusal;
use baton_tests::models::{Variant, smol, tiny};
use baton_tests::{Cluster, Server, assert_contains, eventually, merged, root, run_client};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const RESPONSES: &str = "/v1/responses";

/// A sampled request of exactly 8 tokens, with `more` fields.
fn ask(input: impl Into<Value>, more: Value) -> Value {
    let options = json!({"temperature": 1, "seed": 7, "max_output_tokens": 8, "ignore_eos": true});
    merged(merged(options, json!({"input": input.into()})), more)
}

fn following(parent: &Value, input: &str) -> Value {
    ask(input, json!({"previous_response_id": parent["id"]}))
}

fn path(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

/// What the model read, as far as a response shows it, and what it wrote.
fn content(response: &Value) -> (&Value, &Value) {
    (&response["usage"]["input_tokens"], &response["output"][0]["content"])
}

/// The answer to the last of `turns`, when each request sends all before it and stores nothing.
async fn stateless(server: &Server, turns: &[&str]) -> Value {
    let (mut items, mut response) = (Vec::new(), Value::Null);
    for turn in turns {
        items.push(json!({"role": "user", "content": turn}));
        response = server.http.call(RESPONSES, &ask(items.clone(), json!({"store": false}))).await;
        items.push(response["output"][0].clone());
    }
    response
}

async fn accepted(request: RequestBuilder) -> Value {
    request.send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
}

/// The events of a stream, each of which has to be named by its type and numbered in order.
pub fn events(stream: &str) -> Vec<Value> {
    let events = stream.split_terminator("\n\n").filter(|event| !event.starts_with(':'));
    let parse = |(number, event): (usize, &str)| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let event: Value = serde_json::from_str(data).unwrap();
        assert_eq!((&event["type"], &event["sequence_number"]), (&json!(name), &json!(number)));
        event
    };
    events.enumerate().map(parse).collect()
}

#[tokio::test]
async fn the_openai_sdk_uses_every_feature() {
    let (model, folder) = (Variant::of(smol()), root().join("tests/it"));
    model.write(
        "chat_template.jinja",
        fs::read(folder.join("openai/templates/hermes.jinja")).unwrap(),
    );
    let server = Server::serve(&model, "--served-model-name smol --max-model-len 512").await;
    let mut python = Command::new("python3");
    python.arg(folder.join("responses/responses_sdk.py")).env("no_proxy", "127.0.0.1");
    python.env("OPENAI_BASE_URL", format!("http://{}/v1", server.http.address));
    assert_contains(&run_client(&mut python).await, "\nOK");
    server.wait_until_idle().await;
}

#[tokio::test]
async fn a_chain_goes_on_through_any_gateway_and_the_answer_comes_without_etcd() {
    let cluster = Cluster::start().await;
    let (_worker, one, other) =
        tokio::join!(cluster.worker(tiny(), ""), cluster.gateway(1, ""), cluster.gateway(1, ""));
    let first = one.http.call(RESPONSES, &ask("a", json!({}))).await;
    let second = other.http.call(RESPONSES, &following(&first, "b")).await;
    assert_eq!(accepted(one.http.get(&path(&second))).await, second);

    accepted(other.http.request(Method::DELETE, &path(&first))).await;
    assert_eq!(one.http.status(&path(&first)).await, 404);
    for (gateway, input) in [(&one, "c"), (&other, "d")] {
        let third = gateway.http.call(RESPONSES, &following(&second, input)).await;
        assert_eq!(content(&third), content(&stateless(gateway, &["a", "b", input]).await));
    }

    drop(cluster);
    let unstored = one.http.call(RESPONSES, &ask("a", json!({}))).await;
    assert_eq!((content(&unstored), &unstored["store"]), (content(&first), &json!(false)));
    assert_eq!(refusal(one.http.post(RESPONSES).json(&following(&second, "c"))).await.0, 503);
}

#[tokio::test]
async fn a_chain_outlives_a_kill_and_ends_when_it_expires() {
    let folder = TempDir::new().unwrap();
    let store = format!("--session-store {}", folder.path().join("store").display());
    let server = Server::serve(tiny(), &store).await;
    let first = server.http.call(RESPONSES, &ask("a", json!({}))).await;
    drop(server);

    let server = Server::serve(tiny(), &store).await;
    assert_eq!(accepted(server.http.get(&path(&first))).await, first);
    let second = server.http.call(RESPONSES, &following(&first, "b")).await;
    assert_eq!(content(&second), content(&stateless(&server, &["a", "b"]).await));
    drop(server);

    let server = Server::serve(tiny(), &format!("{store} --session-ttl 1s")).await;
    let is_gone = async || (server.http.status(&path(&second)).await == 404).then_some(());
    eventually("the response has expired", is_gone).await;
    let (status, error) = refusal(server.http.post(RESPONSES).json(&following(&second, "c"))).await;
    assert_eq!((status, &error["code"]), (400, &json!("previous_response_not_found")));
}

#[tokio::test]
async fn a_tenant_sees_only_its_own_and_is_answered_when_its_share_is_spent() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("keys.json");
    let [ada, bob] = ["ada-0123456789abcdef", "bob-0123456789abcdef"];
    let keys = json!({"keys": [{"name": "ada", "key": ada}, {"name": "bob", "key": bob}]});
    fs::write(&file, keys.to_string()).unwrap();
    let flags = format!("--api-keys-file {} --session-budget 1MiB", file.display());
    let server = Server::serve(tiny(), &flags).await;
    let post = |key, body: &Value| server.http.post(RESPONSES).bearer_auth(key).json(body);
    // A tenant that is alone has room for one of these, and the next tenant has too.
    let large = |more| merged(ask("a", json!({"user": "u".repeat(300_000)})), more);

    let first = accepted(post(ada, &large(json!({})))).await;
    assert_eq!(first["store"], true);
    for method in [Method::GET, Method::DELETE] {
        assert_eq!(
            refusal(server.http.request(method, &path(&first)).bearer_auth(bob)).await.0,
            404
        );
    }
    assert_eq!(refusal(post(bob, &following(&first, "b"))).await.0, 400);
    let reference = json!([{"type": "item_reference", "id": first["output"][0]["id"]}]);
    assert_eq!(refusal(post(bob, &ask(reference, json!({})))).await.0, 404);

    let stream = post(ada, &large(json!({"stream": true}))).send().await.unwrap().text().await;
    let second = events(&stream.unwrap()).pop().unwrap()["response"].take();
    assert_eq!((content(&second), &second["store"]), (content(&first), &json!(false)));
    assert_eq!(refusal(server.http.get(&path(&second)).bearer_auth(ada)).await.0, 404);
    assert_eq!(accepted(post(bob, &large(json!({})))).await["store"], true);
}
