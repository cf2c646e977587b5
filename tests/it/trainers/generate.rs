//! vLLM's route for token ids.

use baton_tests::http::{COMPLETIONS, refusal};
use baton_tests::models::{fixture, tiny};
use baton_tests::{Server, merged};
use serde_json::{Value, json};

const GENERATE: &str = "/inference/v1/generate";
const PROMPT: [u32; 5] = [5, 60, 7, 80, 9];

fn body(sampling_params: Value) -> Value {
    json!({"token_ids": PROMPT, "sampling_params": sampling_params})
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[tokio::test]
async fn it_answers_as_a_completion_without_the_models_defaults_and_rescores_exactly() {
    let flags = r#"--enable-return-routed-experts --override-generation-config {"top_k":1}"#;
    let server = Server::serve(fixture("qwen3-moe"), flags).await;
    let options = json!({"max_tokens": 20, "n": 2, "seed": 1, "logprobs": 2, "ignore_eos": true});
    let more = json!({"prompt": PROMPT, "top_k": 0, "temperature": 1, "top_p": 1, "return_token_ids": true});
    let want = server.http.call(COMPLETIONS, &merged(options.clone(), more)).await;
    let got = server.http.call(GENERATE, &merged(body(options), json!({"request_id": "a"}))).await;
    assert_eq!(got["request_id"], "generate-tokens-a");
    assert_eq!((&got["usage"], got.get("prompt_token_ids")), (&want["usage"], None));
    assert_ne!(got["choices"][0]["token_ids"], got["choices"][1]["token_ids"]);

    for (got, want) in list(&got["choices"]).iter().zip(list(&want["choices"])) {
        for field in ["index", "token_ids", "finish_reason", "routed_experts"] {
            assert_eq!(got.get(field).unwrap(), &want[field], "{field}");
        }
        let whole = [list(&json!(PROMPT)), list(&got["token_ids"])].concat();
        let scoring = json!({"max_tokens": 0, "prompt_logprobs": 2});
        let scoring = json!({"token_ids": whole, "sampling_params": scoring});
        let scored = server.http.call(GENERATE, &scoring).await;
        assert_eq!(scored["choices"][0]["routed_experts"], got["routed_experts"]);

        for (at, id) in list(&got["token_ids"]).iter().enumerate() {
            let mut position = got["logprobs"]["content"][at].clone();
            let top = position.as_object_mut().unwrap().remove("top_logprobs").unwrap();
            assert_eq!((&top[0], &position["token_id"]), (&position, id));
            assert_eq!(position["logprob"], want["logprobs"]["token_logprobs"][at]);
            let scores = scored["prompt_logprobs"][PROMPT.len() + at].as_object().unwrap();
            assert_eq!(list(&top).len(), scores.len());
            for entry in list(&top) {
                let (id, score) = (&entry["token_id"], &scores[&entry["token_id"].to_string()]);
                let (token, logprob) = (format!("token_id:{id}"), &score["logprob"]);
                let want = json!({"token_id": id, "token": token, "logprob": logprob, "rank": score["rank"]});
                assert_eq!(entry, &want);
            }
        }
    }
}

#[tokio::test]
async fn a_stream_has_every_id_and_starts_with_the_prompts_if_asked() {
    let server = Server::serve(tiny(), "--max-model-len 64").await;
    let body = body(json!({"seed": 1, "ignore_eos": true}));
    let want = server.http.call(GENERATE, &body).await["choices"][0]["token_ids"].take();
    assert_eq!(list(&want).len(), 64 - PROMPT.len());

    let events =
        server.http.stream(GENERATE, &merged(body, json!({"return_token_ids": true}))).await;
    assert_eq!(events[0]["prompt_token_ids"], json!(PROMPT));
    let ids = events.iter().flat_map(|event| list(&event["choices"][0]["token_ids"]).to_vec());
    assert_eq!(Value::from_iter(ids), want);
    assert_eq!(events.last().unwrap()["choices"][0]["finish_reason"], "length");
}

#[tokio::test]
async fn a_refusal_names_the_field() {
    let server = Server::serve(tiny(), "").await;
    for (change, param) in [
        (json!({"token_ids": []}), "token_ids"),
        (json!({"token_ids": [320]}), "token_ids"),
        (json!({"token_ids": [-1]}), "token_ids[0]"),
        (json!({"sampling_params": [1]}), "sampling_params"),
        (json!({"sampling_params": {"top_p": 2}}), "top_p"),
        (json!({"sampling_params": {"bad_words": ["a"]}}), "bad_words"),
        (json!({"sampling_params": {"extra_args": {"a": 1}}}), "extra_args"),
        (json!({"sampling_params": {"prompt_logprobs": 1}, "stream": true}), "prompt_logprobs"),
        (json!({"features": {}}), "features"),
        (json!({"output_mode": "text"}), "output_mode"),
        (json!({"kv_transfer_params": {}}), "kv_transfer_params"),
    ] {
        let body = merged(body(json!({})), change);
        let (status, error) = refusal(server.http.post(GENERATE).json(&body)).await;
        assert_eq!((status, &error["param"]), (400, &json!(param)), "{body}");
    }
}
