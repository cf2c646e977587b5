//! Bad requests get errors that name the cause, while a good one beside them goes on untouched.

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{Chat, GenerateRequest, Sampling, Tokens};
use baton_tests::grpc::greedy;
use baton_tests::http::{CHAT, COMPLETIONS, Http, refusal};
use baton_tests::models::tiny;
use baton_tests::{Server, assert_contains, merged};
use serde_json::{Value, json};
use tonic::Code;

use crate::{ask, count};

/// Runs `mischief` while good requests follow one another, each of which must get the solo answer.
async fn beside_good_requests(mischief: impl AsyncFnOnce(&Server)) {
    let server = Server::serve(tiny(), "--max-model-len 256").await;
    let answer = async || server.grpc.generate(greedy("bystander", 200)).await.unwrap().token_ids;
    let solo = answer().await;
    let bystanders = async {
        loop {
            assert_eq!(answer().await, solo);
        }
    };
    tokio::select! {
        () = mischief(&server) => {}
        never = bystanders => never,
    }
    assert_eq!(answer().await, solo);
    server.wait_until_idle().await;
}

/// Streamed or not, the reply is a 400 that blames `param` and has `fragment` in its message.
async fn check(http: &Http, path: &str, body: Value, param: &str, fragment: &str) {
    for stream in [false, true] {
        let body = merged(json!({"stream": stream}), body.clone());
        let (status, error) = refusal(http.post(path).json(&body)).await;
        assert_eq!((status, &error["param"]), (400, &json!(param)), "{body}: {error}");
        assert_eq!(error["type"], "invalid_request_error");
        assert_contains(error["message"].as_str().unwrap(), fragment);
    }
}

#[tokio::test]
async fn bad_prompts_and_messages_are_named() {
    beside_good_requests(async |server| {
        for (prompt, fragment) in [
            (json!(""), "empty"),
            (json!([]), "empty"),
            (json!(null), "required"),
            (json!(vec![7; 256]), "256"),
            (json!("x".repeat(300)), "300 tokens"),
            (json!([7, 320]), "outside the vocabulary"),
            (json!([-1]), "token ids"),
            (json!(["a", ""]), "empty"),
        ] {
            check(&server.http, COMPLETIONS, json!({"prompt": prompt}), "prompt", fragment).await;
        }

        let image =
            json!([{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {}}]);
        let call = json!([{"role": "assistant", "content": null, "tool_calls": [{}]}]);
        let two_endings = json!({"continue_final_message": true, "add_generation_prompt": true});
        let with = |more| ask("Hi", more);
        for (body, param, fragment) in [
            (ask(image, json!({})), "messages[0].content[1].image_url.url", "required"),
            (
                ask(json!([{"type": "input_audio"}]), json!({})),
                "messages[0].content[0]",
                "input_audio",
            ),
            (ask(7, json!({})), "messages[0].content", "string"),
            (ask(Value::Null, json!({})), "messages[0].content", "required"),
            (ask("x".repeat(300), json!({})), "messages", "256"),
            (json!({"messages": []}), "messages", "empty"),
            (json!({"messages": [{"content": "Hi"}]}), "messages[0]", "role"),
            (json!({"messages": call}), "messages[0].tool_calls[0]", "function"),
            (with(json!({"tools": [{"type": "function"}]})), "tools", "name"),
            (with(two_endings), "continue_final_message", "add_generation_prompt"),
            (with(json!({"reasoning_effort": "some"})), "reasoning_effort", "minimal"),
            (with(json!({"thinking_token_budget": -2})), "thinking_token_budget", "-2"),
            (with(json!({"chat_template_kwargs": []})), "chat_template_kwargs", "object"),
            (with(json!({"max_completion_tokens": 999})), "max_completion_tokens", "256"),
            (with(json!({"top_logprobs": 2})), "top_logprobs", "logprobs: true"),
            (with(json!({"logprobs": true, "top_logprobs": 21})), "top_logprobs", "20"),
        ] {
            check(&server.http, CHAT, body, param, fragment).await;
        }
    })
    .await;
}

#[tokio::test]
async fn bad_and_unsupported_options_are_named() {
    beside_good_requests(async |server| {
        for (param, value, fragment) in [
            ("temperature", json!(-0.1), "at least 0"),
            ("temperature", json!(1e99), "temperature"),
            ("temperature", json!("hot"), "temperature"),
            ("top_p", json!(0), "above 0"),
            ("top_p", json!(1.5), "at most 1"),
            ("top_k", json!(-2), "top_k"),
            ("min_p", json!(2), "0 to 1"),
            ("repetition_penalty", json!(0), "repetition_penalty"),
            ("frequency_penalty", json!(2.5), "-2 to 2"),
            ("presence_penalty", json!(-3), "-2 to 2"),
            ("seed", json!(0.5), "integer"),
            ("max_tokens", json!(0), "at least 1"),
            ("max_tokens", json!(-1), "max_tokens"),
            ("max_tokens", json!(u32::MAX), "256"),
            ("min_tokens", json!(13), "12"),
            ("logprobs", json!(21), "20"),
            ("logit_bias", json!({"320": 1}), "outside the vocabulary"),
            ("logit_bias", json!({"7": 101}), "100"),
            ("stop_token_ids", json!([320]), "outside the vocabulary"),
            ("stop", json!([""]), "empty"),
            ("stop", json!(5), "string"),
            ("stream", json!("yes"), "boolean"),
            ("n", json!(0), "1 to 128"),
            ("best_of", json!(2), "supported only as 1"),
            ("response_format", json!({"type": "json_schema"}), "json_schema"),
            ("guided_regex", json!("a+"), "not supported"),
        ] {
            check(&server.http, COMPLETIONS, count(json!({param: value})), param, fragment).await;
        }
    })
    .await;
}

#[tokio::test]
async fn bad_bodies_and_routes_get_an_error_body() {
    beside_good_requests(async |server| {
        let post = |body: &str| server.http.post(COMPLETIONS).body(body.to_owned());
        for (request, want_status, fragment) in [
            (post(r#"{"prompt": "a", "temperature": NaN}"#), 400, "temperature must be a finite"),
            (post("{\"prompt\": \"é\",\n\"top_p\": -Infinity}"), 400, "top_p must be a finite"),
            (post(r#"{"prompt": "\ud800"}"#), 400, "prompt"),
            (post(r#"{"prompt": "a"} x"#), 400, "JSON object"),
            (post("[1]"), 400, "JSON object"),
            (post(""), 400, "JSON object"),
            (post(&" ".repeat((32 << 20) + 1)), 413, "32 MiB"),
            (post(r#"{"prompt": "a", "model": "other"}"#), 404, "\"other\""),
            (server.http.post("/detokenize").body(r#"{"tokens": [320]}"#), 400, "320"),
            (server.http.get(COMPLETIONS), 405, "GET"),
            (server.http.get("/completions"), 404, "/v1/completions"),
        ] {
            let (status, error) = refusal(request).await;
            assert_eq!(status, want_status, "{error}");
            assert_contains(error["message"].as_str().unwrap(), fragment);
        }
    })
    .await;
}

#[tokio::test]
async fn bad_grpc_requests_are_named() {
    let good = || greedy("a", 4);
    let input = |input| GenerateRequest { input, ..good() };
    let ids = |ids| input(Some(Input::Tokens(Tokens { ids })));
    let sampling = |set: fn(&mut Sampling)| {
        let mut request = good();
        set(request.sampling.as_mut().unwrap());
        request
    };
    beside_good_requests(async |server| {
        for (request, fragment) in [
            (input(None), "text"),
            (greedy("", 4), "empty"),
            (input(Some(Input::Chat(Chat::default()))), "empty"),
            (ids(vec![7; 300]), "256"),
            (ids(vec![u32::MAX]), "outside the vocabulary"),
            (greedy("a", 256), "max_tokens"),
            (sampling(|s| s.temperature = Some(f32::NAN)), "temperature"),
            (sampling(|s| s.temperature = Some(f32::INFINITY)), "temperature"),
            (sampling(|s| s.top_p = Some(f32::NAN)), "top_p"),
            (sampling(|s| s.min_p = Some(f32::NAN)), "min_p"),
            (sampling(|s| s.repetition_penalty = Some(f32::NAN)), "repetition_penalty"),
            (sampling(|s| s.frequency_penalty = Some(f32::NAN)), "frequency_penalty"),
            (sampling(|s| s.presence_penalty = Some(f32::NAN)), "presence_penalty"),
            (sampling(|s| s.logit_bias = [(7, f32::NAN)].into()), "logit_bias"),
        ] {
            let status = server.grpc.generate(request).await.unwrap_err();
            assert_eq!(status.code(), Code::InvalidArgument, "{status}");
            assert_contains(status.message(), fragment);
        }
        let unknown = GenerateRequest { model: "other".into(), ..good() };
        assert_eq!(server.grpc.generate(unknown).await.unwrap_err().code(), Code::NotFound);
    })
    .await;
}

#[tokio::test]
async fn fields_of_grpc_and_of_vllm_are_obeyed_or_refused() {
    let server = Server::serve(tiny(), "").await;
    let body = |more| merged(json!({"prompt": "a", "ignore_eos": true}), more);
    for (name, value) in [
        ("session_id", json!("s")),
        ("turn_id", json!("t")),
        ("resume_token_ids", json!([7])),
        ("regex", json!("a")),
        ("logprob_token_ids", json!([7])),
    ] {
        check(&server.http, COMPLETIONS, body(json!({name: value})), name, name).await;
        check(&server.http, CHAT, ask("a", json!({name: value})), name, name).await;
    }
    let reply = server.http.call(COMPLETIONS, &body(json!({"max_completion_tokens": 3}))).await;
    assert_eq!(reply["usage"]["completion_tokens"], 3);

    let pinned = body(json!({"fingerprint": reply["system_fingerprint"], "session_id": ""}));
    server.http.call(COMPLETIONS, &pinned).await;
    let other = body(json!({"fingerprint": "0".repeat(64)}));
    assert_eq!(refusal(server.http.post(COMPLETIONS).json(&other)).await.0, 503);
}

#[tokio::test]
async fn too_much_for_the_context_has_the_code_and_the_words_that_clients_match() {
    let server = Server::serve(tiny(), "--max-model-len 256").await;
    for (path, body) in [
        (COMPLETIONS, json!({"prompt": vec![7; 256]})),
        (COMPLETIONS, json!({"prompt": vec![7; 200], "max_tokens": 57})),
        (COMPLETIONS, json!({"prompt": "1,".repeat(100_000)})),
        (CHAT, ask("1,".repeat(200), json!({}))),
        (CHAT, ask("1,".repeat(100_000), json!({"stream": true}))),
    ] {
        let (status, error) = refusal(server.http.post(path).json(&body)).await;
        assert_eq!((status, &error["code"]), (400, &json!("context_length_exceeded")), "{error}");
        assert_contains(error["message"].as_str().unwrap(), "maximum context length is 256 tokens");
    }
}
