//! The shapes of the HTTP API.

use baton_tests::http::{CHAT, COMPLETIONS, texts};
use baton_tests::models::{smol, tiny};
use baton_tests::{Server, merged};
use serde_json::{Value, json};

use crate::{COUNT, COUNTED, ask, count};

#[tokio::test]
async fn only_the_last_event_of_a_stream_has_usage() {
    let server = Server::serve(smol(), "").await;
    let with_usage = json!({"stream_options": {"include_usage": true}});
    let mut events = server.http.stream(COMPLETIONS, &count(with_usage.clone())).await;
    let last = events.pop().unwrap();
    let usage = json!({
        "prompt_tokens": 14, "completion_tokens": 12, "total_tokens": 26,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0},
    });
    assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &usage));
    assert_eq!(texts(&events).concat(), COUNTED);
    assert!(events.iter().all(|event| event["usage"].is_null() && event["id"] == last["id"]));
    let finishes = events.iter().map(|event| event["choices"][0]["finish_reason"].as_str());
    assert_eq!(finishes.flatten().collect::<Vec<_>>(), ["length"]);

    let events = server.http.stream(COMPLETIONS, &count(json!({}))).await;
    assert!(events.iter().all(|event| event["usage"].is_null() && event["choices"][0].is_object()));

    let chat = ask("What is the capital of France?", json!({"max_completion_tokens": 3}));
    server.http.call(CHAT, &chat).await;
    let mut events = server.http.stream(CHAT, &merged(chat, with_usage)).await;
    let last = events.pop().unwrap();
    assert_eq!((&last["choices"], &last["usage"]["total_tokens"]), (&json!([]), &json!(40)));
    assert_eq!(last["usage"]["prompt_tokens_details"]["cached_tokens"], 32);
    assert!(events.iter().all(|event| event["usage"].is_null()));
}

#[track_caller]
fn assert_is_logprob(value: &Value) {
    assert!(value.as_f64().is_some_and(|logprob| (-9999.0..=0.0).contains(&logprob)), "{value}");
}

#[tokio::test]
async fn logprobs_are_finite_when_sampling_leaves_one_candidate() {
    let server = Server::serve(tiny(), "").await;
    for narrow in [
        json!({"temperature": 1, "top_p": 0.01}),
        json!({"temperature": 1e-4}),
        json!({"temperature": 1, "top_k": 1}),
        json!({"logit_bias": {"100": 100}}),
    ] {
        let narrow = merged(narrow, json!({"max_tokens": 6, "ignore_eos": true, "seed": 1}));

        let body = count(merged(narrow.clone(), json!({"logprobs": 5})));
        let logprobs = &server.http.call(COMPLETIONS, &body).await["choices"][0]["logprobs"];
        for at in 0..6 {
            let top = logprobs["top_logprobs"][at].as_object().unwrap();
            assert!(matches!(top.len(), 5 | 6), "{logprobs}");
            top.values().for_each(assert_is_logprob);
            assert_eq!(
                top[logprobs["tokens"][at].as_str().unwrap()],
                logprobs["token_logprobs"][at]
            );
        }

        let body = ask("Hi", merged(narrow, json!({"logprobs": true, "top_logprobs": 5})));
        let positions =
            |reply: &Value| reply["choices"][0]["logprobs"]["content"].as_array().unwrap().clone();
        let whole = positions(&server.http.call(CHAT, &body).await);
        assert_eq!(whole.len(), 6);
        for position in &whole {
            let top = position["top_logprobs"].as_array().unwrap();
            assert_eq!(top.len(), 5);
            top.iter().chain([position]).for_each(|token| assert_is_logprob(&token["logprob"]));
        }
        let events = server.http.stream(CHAT, &body).await;
        assert_eq!(events.iter().flat_map(positions).collect::<Vec<_>>(), whole);
    }
}

#[tokio::test]
async fn equivalent_spellings_of_a_request_get_the_same_answer() {
    let server = Server::serve(tiny(), "--served-model-name tiny").await;
    let ids = server.http.call("/tokenize", &json!({"prompt": COUNT})).await["tokens"].take();
    let choices = async |more| {
        let body = count(merged(json!({"logprobs": 1}), more));
        server.http.call(COMPLETIONS, &body).await["choices"].take()
    };
    let want = choices(json!({})).await;
    for same in [
        json!({"prompt": ids}),
        json!({"prompt": [COUNT]}),
        json!({"prompt": [ids]}),
        json!({"model": "tiny", "user": "someone", "a_field_of_the_future": {"a": [1]}}),
        json!({"model": null, "stop": null, "seed": null, "n": null, "stream": null,
               "logit_bias": null, "stream_options": null, "top_p": null, "suffix": null}),
        json!({"n": 1, "best_of": 1, "echo": false, "response_format": {"type": "text"},
               "stop": [], "top_k": -1, "seed": -5}),
    ] {
        assert_eq!(choices(same.clone()).await, want, "{same}");
    }

    let prompt = async |message| {
        let body = json!({"messages": [message], "tools": [], "tool_choice": "none"});
        let tokens = server.http.call("/tokenize", &body).await;
        server.http.call("/detokenize", &tokens).await["prompt"].take()
    };
    let want = "<|im_start|>system\n{{ a }}\nb<|im_end|>\n<|im_start|>assistant\n";
    let parts = json!([{"type": "text", "text": "{{ a }}"}, {"type": "text", "text": "b"}]);
    assert_eq!(prompt(json!({"role": "system", "content": "{{ a }}\nb"})).await, want);
    assert_eq!(prompt(json!({"role": "developer", "content": parts, "name": null})).await, want);
}

#[tokio::test]
async fn request_ids_are_echoed_or_made_up() {
    let server = Server::serve(tiny(), "").await;
    for body in [count(json!({})), count(json!({"stream": true})), count(json!({"n": 2}))] {
        let request = server.http.post(COMPLETIONS).header("x-request-id", "mine").json(&body);
        assert_eq!(request.send().await.unwrap().headers()["x-request-id"], "mine");
    }
    let response = server.http.post(COMPLETIONS).json(&count(json!({}))).send().await.unwrap();
    let id = format!("cmpl-{}", response.headers()["x-request-id"].to_str().unwrap());
    assert_eq!(response.json::<Value>().await.unwrap()["id"], id);
}

#[tokio::test]
async fn models_health_and_metrics_describe_the_server() {
    let server = Server::serve(tiny(), "--served-model-name org/tiny --max-model-len 100").await;
    let get = async |path| server.http.get(path).send().await.unwrap();
    let models: Value = get("/v1/models").await.json().await.unwrap();
    assert_eq!(models["data"][0]["id"], "org/tiny");
    assert_eq!(models["data"][0]["max_model_len"], 100);
    assert_eq!(get("/v1/models/org/tiny").await.status(), 200);
    assert_eq!(get("/v1/models/other").await.status(), 404);
    assert_eq!(get("/health").await.status(), 200);

    server.http.complete(&json!({"prompt": vec![7; 20]})).await;
    server.wait_until_idle().await;
    for (name, want) in [
        ("baton_prefill_tokens_total", 20.0),
        ("baton_requests_running", 0.0),
        ("baton_requests_waiting", 0.0),
        ("baton_queued_tokens", 0.0),
        ("baton_kv_cache_usage_ratio", 0.0),
        ("baton_preemptions_total", 0.0),
        ("baton_rejections_total", 0.0),
    ] {
        assert_eq!(server.http.metric(name).await, want, "{name}");
    }
}
