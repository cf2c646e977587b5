//! Answers under a constraint.

use std::process::Command;

use baton_proto::v1::generate_request::{Constraint, Input};
use baton_proto::v1::{Chat, ChatMessage, FinishReason, GenerateRequest};
use baton_tests::grpc::greedy;
use baton_tests::http::{CHAT, COMPLETIONS};
use baton_tests::models::{SMOL, Variant, smol, tiny};
use baton_tests::{Server, assert_contains, merged, root, run_client};
use serde_json::{Value, json};
use tonic::Code;

use crate::ask;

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

#[tokio::test]
async fn a_model_reasons_and_then_its_answer_fits() {
    let model = Variant::of(tiny());
    model.write("chat_template.jinja", "{# <think> #}{{ messages[0].content }}");
    let server = Server::serve(&model, "").await;
    let tokens = async |text: &str| -> Vec<u32> {
        let body = json!({"prompt": text, "add_special_tokens": false});
        serde_json::from_value(server.http.call("/tokenize", &body).await["tokens"].take()).unwrap()
    };
    let generate = async |prompt: &str, resumed: &[u32]| {
        let message =
            ChatMessage { role: "user".into(), content: prompt.into(), ..Default::default() };
        let request = GenerateRequest {
            input: Some(Input::Chat(Chat { messages: vec![message], ..Default::default() })),
            constraint: Some(Constraint::Regex("[0-9]{3}".into())),
            resume_token_ids: resumed.to_vec(),
            ..greedy("", resumed.len() as u32 + 40)
        };
        server.grpc.generate(request).await
    };

    // Random weights never close their reasoning, so the resumed tokens do.
    for (prompt, opening) in [("Hi", "<think>"), ("Hi<think>\n", "")] {
        let thinking = generate(prompt, &tokens(&format!("{opening}So")).await).await.unwrap();
        assert_eq!((thinking.text.as_str(), thinking.finish_reason()), ("", FinishReason::Length));
        assert_ne!(thinking.reasoning, "");

        let thought = tokens(&format!("{opening}So</think>")).await;
        let whole = generate(prompt, &thought).await.unwrap();
        assert_eq!((whole.text.len(), whole.finish_reason()), (3, FinishReason::Stop));
        assert!(whole.text.parse::<u32>().is_ok(), "{}", whole.text);
        // This is what a failover sends to the next worker.
        let (had, rest) = whole.token_ids.split_at(2);
        assert_eq!(generate(prompt, &[&thought, had].concat()).await.unwrap().token_ids, rest);
    }
    let turned_off = generate("Hi<think></think>", &tokens("<think>").await).await;
    assert_contains(turned_off.unwrap_err().message(), "does not fit");

    let tool = json!({"type": "function", "function": {"name": "f"}});
    let forced = json!({"tools": [tool], "tool_choice": "required", "max_tokens": 9});
    let reply = server.http.call(CHAT, &ask("Hi<think>", forced)).await;
    assert!(reply["choices"][0]["message"]["reasoning"].is_string(), "{reply}");
}

#[tokio::test]
async fn a_forced_tool_is_lenient_unless_it_is_strict() {
    let server = Server::serve(tiny(), "").await;
    let tags = json!({"const": ["a"], "uniqueItems": true});
    let more = json!({"properties": {"tags": tags}, "required": ["tags"]});
    let parameters = json!({"type": null, "properties": {}, "required": null, "allOf": [more]});
    let body = |strict| {
        let function = json!({"name": "f", "parameters": parameters, "strict": strict});
        let tool = json!({"type": "function", "function": function});
        ask("Hi", json!({"tools": [tool], "tool_choice": tool, "max_tokens": 400}))
    };
    let reply = server.http.call(CHAT, &body(false)).await;
    let call = &reply["choices"][0]["message"]["tool_calls"][0]["function"];
    let arguments: Value = serde_json::from_str(call["arguments"].as_str().unwrap()).unwrap();
    assert_eq!(arguments, json!({"tags": ["a"]}));

    let (status, error) =
        baton_tests::http::refusal(server.http.post(CHAT).json(&body(true))).await;
    assert_eq!(status, 400);
    assert_contains(error["message"].as_str().unwrap(), "uniqueItems");
}
