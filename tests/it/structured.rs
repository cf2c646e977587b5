//! Answers under a constraint.

use std::process::Command;

use baton_proto::v1::generate_request::Constraint;
use baton_proto::v1::{FinishReason, GenerateRequest};
use baton_tests::grpc::greedy;
use baton_tests::http::COMPLETIONS;
use baton_tests::models::{SMOL, smol, tiny};
use baton_tests::{Server, assert_contains, merged, root, run_client};
use serde_json::{Value, json};
use tonic::Code;

fn one_boolean() -> Value {
    json!({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"],
        "additionalProperties": false})
}

/// The choice of a greedy completion that has to fit [`one_boolean`].
async fn complete_one_boolean(server: &Server, more: Value) -> Value {
    let body = json!({"prompt": "a", "max_tokens": 200, "temperature": 0,
        "structured_outputs": {"json": one_boolean()}});
    let choice = server.http.call(COMPLETIONS, &merged(body, more)).await["choices"][0].take();
    let answer: Value = serde_json::from_str(choice["text"].as_str().unwrap()).unwrap();
    assert!(answer == json!({"ok": true}) || answer == json!({"ok": false}), "{answer}");
    assert_eq!(choice["finish_reason"], "stop");
    choice
}

#[tokio::test]
async fn the_openai_sdk_gets_answers_that_a_validator_accepts() {
    let server = Server::serve(smol(), &format!("--served-model-name {SMOL}")).await;
    let mut python = Command::new("python3");
    python.arg(root().join("tests/it/structured.py")).env("no_proxy", "127.0.0.1");
    python.env("OPENAI_BASE_URL", format!("http://{}/v1", server.http.address));
    assert_contains(&run_client(&mut python).await, "\nOK");
}

#[tokio::test]
async fn a_model_that_ranks_whitespace_first_still_completes_its_answer() {
    let server = Server::serve(tiny(), "").await;
    let space = server.http.call("/tokenize", &json!({"prompt": " "})).await;
    let space = space["tokens"].as_array().unwrap().last().unwrap().to_string();
    let more = json!({"logit_bias": {space: 100}, "ignore_eos": true});
    let choice = complete_one_boolean(&server, more).await;
    assert_contains(choice["text"].as_str().unwrap(), &format!("{{{}\"ok\"", " ".repeat(24)));
}

#[tokio::test]
async fn alternatives_are_finite_where_a_schema_leaves_one_token() {
    let server = Server::serve(tiny(), "").await;
    let choice = complete_one_boolean(&server, json!({"logprobs": 5})).await;
    let list = |name| choice["logprobs"][name].as_array().unwrap();
    assert!(list("token_logprobs").len() > 5);
    let alternatives =
        list("top_logprobs").iter().flat_map(|top| top.as_object().unwrap().values());
    for logprob in alternatives.chain(list("token_logprobs")) {
        assert!((-9999.0..=0.0).contains(&logprob.as_f64().unwrap()));
    }
}

#[tokio::test]
async fn grpcurl_sets_each_kind_of_constraint() {
    let server = Server::serve(tiny(), "").await;
    for (constraint, want) in [
        (json!({"json_object": true, "max_tokens": 1}), "{"),
        (json!({"json_schema": r#"{"const": "yes"}"#}), "\"yes\""),
        (json!({"regex": "(ab){2}"}), "abab"),
        (json!({"choice": {"texts": ["only"]}}), "only"),
    ] {
        let request = merged(json!({"text": "a"}), constraint).to_string();
        let mut grpcurl = Command::new("grpcurl");
        grpcurl.args(["-plaintext", "-d", &request, &server.grpc.address.to_string()]);
        let printed = run_client(grpcurl.arg("baton.v1.Inference/Generate")).await;
        let responses = serde_json::Deserializer::from_str(&printed).into_iter::<Value>();
        let texts = responses.filter_map(|it| Some(it.unwrap()["text"].as_str()?.to_owned()));
        assert_eq!(texts.collect::<String>(), want);
    }
}

#[tokio::test]
async fn resumed_tokens_give_the_same_answer_or_a_refusal() {
    let server = Server::serve(tiny(), "").await;
    let generate = async |constraint, resumed: &[u32]| {
        let (constraint, resume_token_ids) = (Some(constraint), resumed.to_vec());
        server
            .grpc
            .generate(GenerateRequest { constraint, resume_token_ids, ..greedy("a", 50) })
            .await
    };
    let regex = || Constraint::Regex("[a-z]{4}-[0-9]{4}".into());
    let whole = generate(regex(), &[]).await.unwrap();
    assert_eq!((whole.text.len(), whole.finish_reason()), (9, FinishReason::Stop));
    for cut in 1..whole.token_ids.len() {
        let (had, rest) = whole.token_ids.split_at(cut);
        assert_eq!(generate(regex(), had).await.unwrap().token_ids, rest);
    }
    for (constraint, cause) in [
        (Constraint::JsonObject(true), "does not fit"),
        (Constraint::JsonSchema("{".into()), "not valid JSON"),
    ] {
        let refusal = generate(constraint, &whole.token_ids[..2]).await.unwrap_err();
        assert_eq!(refusal.code(), Code::InvalidArgument);
        assert_contains(refusal.message(), cause);
    }
    server.wait_until_idle().await;
}
