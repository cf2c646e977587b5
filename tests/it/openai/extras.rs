//! vLLM's additions to completions and chats.

use baton_proto::v1;
use baton_proto::v1::generate_request::Input;
use baton_proto::v1::generate_response::StopReason;
use baton_tests::http::{CHAT, COMPLETIONS, refusal};
use baton_tests::models::{Variant, tiny};
use baton_tests::{Server, grpc, merged};
use serde_json::{Value, json};

use super::prompts::render;
use crate::ask;

fn greedy(body: Value) -> Value {
    merged(json!({"max_tokens": 6, "temperature": 0, "ignore_eos": true}), body)
}

#[tokio::test]
async fn token_ids_and_the_prompt_s_scores_come_on_request() {
    let server = Server::serve(tiny(), "").await;
    let chat = ask("Hi", greedy(json!({"return_token_ids": true})));
    let prompt = server.http.call("/tokenize", &chat).await["tokens"].take();
    let scored = json!({"prompt_logprobs": 2});
    let reply = server.http.call(CHAT, &merged(chat.clone(), scored.clone())).await;
    let tokens = &reply["choices"][0]["token_ids"];
    assert_eq!((&reply["prompt_token_ids"], tokens.as_array().unwrap().len()), (&prompt, 6));

    let plain = greedy(json!({"prompt": prompt, "return_token_ids": true}));
    let choice =
        &server.http.call(COMPLETIONS, &merged(plain.clone(), scored.clone())).await["choices"][0];
    assert_eq!((&choice["prompt_token_ids"], &choice["token_ids"]), (&prompt, tokens));
    assert_eq!(choice["text"], reply["choices"][0]["message"]["content"]);
    assert_eq!(choice["prompt_logprobs"], reply["prompt_logprobs"]);

    let echoed =
        server.http.call(COMPLETIONS, &merged(plain, json!({"echo": true, "logprobs": 0}))).await;
    let positions = reply["prompt_logprobs"].as_array().unwrap();
    assert_eq!((positions.len(), &positions[0]), (prompt.as_array().unwrap().len(), &Value::Null));
    for (at, position) in positions.iter().enumerate().skip(1) {
        let own = &position[prompt[at].to_string()];
        assert_eq!(own["logprob"], echoed["choices"][0]["logprobs"]["token_logprobs"][at]);
        assert_eq!(own["decoded_token"], echoed["choices"][0]["logprobs"]["tokens"][at]);
        let ranks = position.as_object().unwrap().values().filter_map(|it| it["rank"].as_u64());
        assert_eq!(ranks.sum::<u64>(), 1 + 2, "{position}");
    }

    let events = server.http.stream(CHAT, &chat).await;
    assert_eq!(events[0]["prompt_token_ids"], prompt);
    assert!(events[1..].iter().all(|event| event["prompt_token_ids"].is_null()));
    let streamed = events.iter().flat_map(|it| it["choices"][0]["token_ids"].as_array().unwrap());
    assert_eq!(json!(streamed.collect::<Vec<_>>()), *tokens);
    let both = merged(merged(chat, scored), json!({"stream": true}));
    let (status, error) = refusal(server.http.post(CHAT).json(&both)).await;
    assert_eq!((status, &error["param"]), (400, &json!("prompt_logprobs")));
}

#[tokio::test]
async fn stop_reason_names_the_string_or_the_token() {
    let server = Server::serve(tiny(), "").await;
    let letter = json!({"prompt": "a", "add_special_tokens": false});
    let id = server.http.call("/tokenize", &letter).await["tokens"][0].take();
    for (more, want) in [
        (json!({"stop": ["b", "aa"]}), json!("aa")),
        (json!({"stop_token_ids": [id]}), id.clone()),
        (json!({}), Value::Null),
    ] {
        let body = ask("Hi", greedy(merged(json!({"logit_bias": {id.to_string(): 100}}), more)));
        let whole = server.http.call(CHAT, &body).await;
        for reply in [&whole, server.http.stream(CHAT, &body).await.last().unwrap()] {
            assert_eq!(reply["choices"][0].get("stop_reason"), Some(&want));
        }
    }

    let id = id.as_u64().unwrap() as u32;
    let mut request = grpc::greedy("Hi", 6);
    request.sampling.as_mut().unwrap().logit_bias = [(id, 100.0)].into();
    for (stop, stop_token_ids, want) in [
        (vec!["aa".into()], vec![], StopReason::StopString("aa".into())),
        (vec![], vec![id], StopReason::StopTokenId(id)),
    ] {
        let request = v1::GenerateRequest { stop, stop_token_ids, ..request.clone() };
        assert_eq!(server.grpc.generate(request).await.unwrap().stop_reason, Some(want));
    }
}

#[tokio::test]
async fn a_request_s_template_variables_go_before_the_server_s() {
    let model = Variant::of(tiny());
    let template =
        "{{ enable_thinking }} {{ reasoning_effort }} {{ n }} {{ messages[0].content }}.";
    model.write("chat_template.jinja", template);
    let flags =
        r#"--default-chat-template-kwargs {"enable_thinking":false,"n":36893488147419103233}"#;
    let server = Server::serve(&model, flags).await;
    let own = json!({"enable_thinking": false, "n": 1});
    for (more, want) in [
        (json!({}), "False  36893488147419103233 Hi."),
        (json!({"reasoning_effort": "low"}), "True low 36893488147419103233 Hi."),
        (json!({"reasoning_effort": "none"}), "False none 36893488147419103233 Hi."),
        (json!({"reasoning_effort": "high", "chat_template_kwargs": own}), "False high 1 Hi."),
        (json!({"continue_final_message": true, "chat_template_kwargs": own}), "False  1 Hi"),
    ] {
        assert_eq!(render(&server.http, &ask("Hi", more)).await, want);
    }

    let message =
        v1::ChatMessage { role: "user".into(), content: "Hi".into(), ..Default::default() };
    let chat = v1::Chat {
        messages: vec![message],
        reasoning_effort: "max".into(),
        continue_final_message: true,
        chat_template_kwargs: r#"{"n": 73786976294838206467}"#.into(),
        ..Default::default()
    };
    let input = Some(Input::Chat(chat));
    let echoed =
        server.grpc.generate(v1::GenerateRequest { input, echo: true, ..grpc::greedy("", 1) });
    assert_eq!(echoed.await.unwrap().prompt_text, "True max 73786976294838206467 Hi");
}

#[tokio::test]
async fn a_template_with_an_unknown_format_of_calls_takes_only_forced_ones() {
    let server = Server::serve(tiny(), "--chat-template {{tools}}").await;
    let tool = json!({"type": "function", "function": {"name": "f"}});
    let auto = ask("Hi", json!({"tools": [tool], "max_tokens": 200}));
    let (status, error) = refusal(server.http.post(CHAT).json(&auto)).await;
    assert_eq!((status, &error["param"]), (400, &json!("tool_choice")));
    let reply = server.http.call(CHAT, &merged(auto, json!({"tool_choice": tool}))).await;
    assert_eq!(reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"], "f");
}

#[tokio::test]
async fn the_thinking_budget_leaves_room_for_an_answer() {
    let model = Variant::of(tiny());
    model.write("chat_template.jinja", "{{ messages[0].content }}<think>");
    let server = Server::serve(&model, "").await;
    for budget in [0, 5] {
        let more = json!({"thinking_token_budget": budget, "max_tokens": 60, "logprobs": true,
            "structured_outputs": {"choice": ["yes"]}, "temperature": 0});
        let reply = server.http.call(CHAT, &ask("Hi", more)).await;
        assert_eq!(reply["choices"][0]["message"]["content"], "yes", "{reply}");
        let (usage, scores) = (&reply["usage"], &reply["choices"][0]["logprobs"]["content"]);
        assert_eq!(usage["completion_tokens"], scores.as_array().unwrap().len());
        // It may have had a character to finish.
        let spent = usage["completion_tokens_details"]["reasoning_tokens"].as_u64().unwrap();
        assert!((budget..=budget + 3).contains(&spent), "{reply}");
        assert_eq!(scores[spent as usize]["logprob"], 0.0);
    }
    server.wait_until_idle().await;
}
