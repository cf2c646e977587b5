//! Text as it leaves the real checkpoint.

use baton_proto::v1::{FinishReason, GenerateRequest};
use baton_tests::Server;
use baton_tests::grpc::greedy;
use baton_tests::http::{COMPLETIONS, texts};
use baton_tests::models::smol;
use serde_json::json;

use crate::{COUNT, COUNTED, count};

#[tokio::test]
async fn characters_that_span_tokens_are_streamed_whole() {
    const CRAB: [u32; 3] = [10813, 116, 218];
    let server = Server::serve(smol(), "").await;
    let crabs = "🦀".repeat(6);
    let cut_prompt = &CRAB.repeat(7)[..19];

    for (prompt, max_tokens, want) in [
        (json!(crabs), 9, "🦀🦀🦀"),
        (json!(crabs), 8, "🦀🦀"), // the answer ends inside a character
        (json!(cut_prompt), 5, "🦀🦀"), // the prompt does
    ] {
        let body = json!({"prompt": prompt, "max_tokens": max_tokens, "temperature": 0});
        assert_eq!(texts(&server.http.stream(COMPLETIONS, &body).await).concat(), want);
        assert_eq!(server.http.complete(&body).await, want);
    }

    let answer = server.grpc.generate(greedy(&crabs, 9)).await.unwrap();
    assert_eq!((answer.text.as_str(), answer.token_ids), ("🦀🦀🦀", CRAB.repeat(3)));

    let body = json!({"prompt": crabs, "max_tokens": 4, "temperature": 0, "logprobs": 0});
    let logprobs = &server.http.call(COMPLETIONS, &body).await["choices"][0]["logprobs"];
    let tokens = [r"bytes:\xf0\x9f", r"bytes:\xa6", r"bytes:\x80", r"bytes:\xf0\x9f"];
    assert_eq!(logprobs["tokens"], json!(tokens));
    assert_eq!(logprobs["text_offset"], json!([0, 1, 1, 1]));
}

#[tokio::test]
async fn no_part_of_a_stop_string_is_ever_sent() {
    let server = Server::serve(smol(), "").await;
    for (options, want, tokens, finish) in [
        (json!({"stop": ["7, 8"]}), " 6, ", 8, "stop"),
        (json!({"stop": "7, 8", "include_stop_str_in_output": true}), " 6, 7, 8", 8, "stop"),
        (json!({"stop": "7, 8", "max_tokens": 8}), " 6, ", 8, "stop"), // on the last token
        (json!({"stop": ["9", ", 7"]}), " 6", 5, "stop"),
        (json!({"stop": " "}), "", 1, "stop"),
        (json!({"stop": ["7, 9", "9, 10"]}), COUNTED, 12, "length"), // held back, then released
        (json!({"stop": "5, 6"}), COUNTED, 12, "length"),            // begins in the prompt
        (json!({"stop": ",", "min_tokens": 4}), " 6, 7", 6, "stop"),
    ] {
        let body = count(options);
        let events = server.http.stream(COMPLETIONS, &body).await;
        assert_eq!(texts(&events).concat(), want, "{body}");
        assert_eq!(events.last().unwrap()["choices"][0]["finish_reason"], finish, "{body}");

        let reply = server.http.call(COMPLETIONS, &body).await;
        assert_eq!(reply["choices"][0]["text"], want, "{body}");
        assert_eq!(reply["choices"][0]["finish_reason"], finish, "{body}");
        assert_eq!(reply["usage"]["completion_tokens"], tokens, "{body}");
    }

    let request = GenerateRequest { stop: vec!["7, 8".into()], ..greedy(COUNT, 4000) };
    let answer = server.grpc.generate(request).await.unwrap();
    assert_eq!((answer.text.as_str(), answer.finish_reason()), (" 6, ", FinishReason::Stop));
    assert!(server.wait_until_idle().await.steps < 4000, "the worker stops too");
}
