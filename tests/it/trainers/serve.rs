//! One server's reports, on each of its fronts.

use std::process::Command;

use baton_proto::v1::GenerateRequest;
use baton_proto::v1::generate_request::Input;
use baton_testkit::torch;
use baton_tests::http::{CHAT, COMPLETIONS, refusal};
use baton_tests::models::{fixture, tiny};
use baton_tests::{Server, assert_contains, grpc, merged, root, run_client};
use futures::future::join_all;
use serde_json::{Value, json};

use super::{BOTH, answer, routed};
use crate::ask;

#[tokio::test]
async fn experts_and_processed_log_probabilities_agree_with_transformers() {
    let models = ["qwen3-moe", "deepseek-v3", "qwen3.5-moe"].map(fixture);
    let servers = join_all(models.iter().map(|model| Server::serve(model, BOTH))).await;
    let mut python = Command::new(torch::programs().join("python3"));
    python.arg(root().join("tests/it/trainers/against_transformers.py"));
    for (model, server) in models.iter().zip(&servers) {
        python.arg(model).arg(server.http.address.to_string());
    }
    python.env("no_proxy", "127.0.0.1").env("OMP_NUM_THREADS", "1");
    assert_contains(&run_client(&mut python).await, "\nOK");
}

#[tokio::test]
async fn experts_are_whole_after_a_cache_hit_and_a_resume() {
    let server = Server::serve(fixture("qwen3-moe"), BOTH).await;
    let request = routed(70, 20);
    // It leaves pages in the cache, but no experts for them.
    let plain = GenerateRequest { routed_experts_prompt_start: None, ..request.clone() };
    assert_eq!(server.grpc.generate(plain).await.unwrap().routed_experts, None);
    let (want, cached) = answer(&server, &request).await;
    assert_eq!((cached, answer(&server, &request).await), (0, (want.clone(), 64)));

    let all = want.routed_experts.unwrap();
    let later = GenerateRequest { routed_experts_prompt_start: Some(37), ..request.clone() };
    let resumed = GenerateRequest { resume_token_ids: want.token_ids[..5].to_vec(), ..request };
    for (request, start) in [(later, 37), (resumed, 74)] {
        let got = answer(&server, &request).await.0.routed_experts.unwrap();
        let skipped = (start * all.layers * all.top_k) as usize;
        assert_eq!((got.start, &got.ids[..]), (start, &all.ids[skipped..]));
    }

    // These have frames of their own on the link.
    let long = routed(1500, 2);
    let (want, _) = answer(&server, &long).await;
    assert!(want.routed_experts.as_ref().unwrap().ids.len() > 16 << 10);
    assert_eq!(answer(&server, &long).await, (want, 1488));
}

#[tokio::test]
async fn json_has_the_very_floats_of_grpc_and_tokens_as_ids() {
    let server = Server::serve(tiny(), "").await;
    let request = GenerateRequest { logprobs: Some(2), echo: true, ..grpc::greedy("Hello", 8) };
    let want = server.grpc.generate(request.clone()).await.unwrap();
    let text = json!({"prompt": "Hello"});
    assert_eq!(server.http.call("/tokenize", &text).await["tokens"], json!(want.prompt_token_ids));
    let by_ids = Input::Tokens(baton_proto::v1::Tokens { ids: want.prompt_token_ids.clone() });
    let again = server.grpc.generate(GenerateRequest { input: Some(by_ids), ..request }).await;
    assert_eq!(again.unwrap().logprobs, want.logprobs);

    let options = json!({
        "max_tokens": 8, "temperature": 0, "ignore_eos": true, "return_token_ids": true,
        "return_tokens_as_token_ids": true,
    });
    let body = merged(options.clone(), json!({"prompt": want.prompt_token_ids, "logprobs": 2}));
    let got = server.http.call(COMPLETIONS, &body).await["choices"][0].take();
    assert_eq!(got.get("routed_experts"), None);
    for (at, want) in want.logprobs.iter().enumerate() {
        let (got, chosen) = (&got["logprobs"], want.chosen.as_ref().unwrap());
        assert_eq!(got["tokens"][at], format!("token_id:{}", chosen.token_id));
        assert_eq!(got["token_logprobs"][at], f64::from(chosen.logprob));
        let top =
            want.top.iter().map(|it| (format!("token_id:{}", it.token_id), f64::from(it.logprob)));
        assert_eq!(got["top_logprobs"][at], Value::from_iter(top));
    }

    let chat = ask("Hi", merged(options, json!({"logprobs": true, "top_logprobs": 1})));
    let mut tokens = 0;
    for event in server.http.stream(CHAT, &chat).await {
        let choice = &event["choices"][0];
        for (at, id) in choice["token_ids"].as_array().unwrap().iter().enumerate() {
            let (position, name) = (&choice["logprobs"]["content"][at], format!("token_id:{id}"));
            assert!(position["token"] == name && position["top_logprobs"][0]["token"] == name);
            let logprob = position["logprob"].as_f64().unwrap();
            assert_eq!(f64::from(logprob as f32), logprob);
            tokens += 1;
        }
    }
    assert_eq!(tokens, 8);
}

#[tokio::test]
async fn what_cannot_be_reported_is_refused() {
    let mut dense = Server::spawn(tiny(), "--port 0 --grpc-port 0 --enable-return-routed-experts");
    assert!(!dense.wait().await.success());
    assert_contains(
        &dense.log(),
        "--enable-return-routed-experts needs a mixture-of-experts model",
    );

    let model = fixture("qwen3-moe");
    let (off, on) = tokio::join!(Server::serve(&model, ""), Server::serve(&model, BOTH));
    let in_session = GenerateRequest { session_id: "a".into(), ..routed(5, 1) };
    for (server, request, fragment) in [
        (&off, routed(5, 1), "start its workers with --enable-return-routed-experts"),
        (&on, in_session, "a session does not keep routed experts"),
    ] {
        assert_contains(server.grpc.generate(request).await.unwrap_err().message(), fragment);
    }
    for start in [json!(4), json!(-1)] {
        let body = json!({"prompt": [1, 2, 3], "routed_experts_prompt_start": start});
        let (status, error) = refusal(on.http.post(COMPLETIONS).json(&body)).await;
        assert_eq!((status, &error["param"]), (400, &json!("routed_experts_prompt_start")));
    }
}
