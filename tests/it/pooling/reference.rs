//! Against what sentence-transformers computed.

use std::fs;

use baton_tests::Server;
use baton_tests::models::Variant;
use serde_json::{Value, json};

use super::{MINI_LM, RERANKER, embed, model, score, serve};

const TOLERANCE: f32 = 1e-3;

#[track_caller]
fn assert_close(case: &str, got: &[f32], want: &[f32]) {
    assert_eq!(got.len(), want.len(), "{case}");
    let error = got.iter().zip(want).map(|(got, want)| (got - want).abs()).fold(0.0, f32::max);
    assert!(error < TOLERANCE, "{case} is off by {error}");
}

/// sentence-transformers always truncates.
async fn check(server: &Server, case: &str) {
    let reference: Value =
        serde_json::from_slice(&fs::read(model("reference.json")).unwrap()).unwrap();
    let want = &reference["cases"][case];
    let floats = |key: &str| serde_json::from_value::<Vec<f32>>(want[key].clone()).unwrap();
    let texts = &reference["texts"].as_array().unwrap()[..floats("scores").len()];
    let mut pairs =
        json!({"queries": reference["query"], "documents": texts, "truncate_prompt_tokens": -1});
    assert_close(case, &score(server, pairs.clone()).await, &floats("scores"));
    if want.get("instructed").is_some() {
        pairs["instruction"] = reference["instruction"].clone();
        assert_close(case, &score(server, pairs).await, &floats("instructed"));
    }
    if let Some(vectors) = want.get("embeddings") {
        let got = embed(server, json!({"input": texts, "truncate_prompt_tokens": -1})).await;
        let want: Vec<Vec<f32>> = serde_json::from_value(vectors.clone()).unwrap();
        assert_close(case, &got.concat(), &want.concat());
    }
}

#[tokio::test]
async fn real_checkpoints_match() {
    for name in [MINI_LM, "intfloat/e5-small-v2", RERANKER] {
        check(&serve(name, "").await, name).await;
    }
}

#[tokio::test]
async fn each_family_matches() {
    for name in
        ["roberta", "xlm-roberta", "xlm-roberta-reranker", "qwen3-embedding", "qwen3-classifier"]
    {
        check(&serve(name, "").await, name).await;
    }
    check(&serve("qwen3-reranker", "--runner pooling").await, "qwen3-reranker").await;
    let by_mean = serve("qwen3-embedding", r#"--pooler-config {"pooling_type":"MEAN"}"#).await;
    check(&by_mean, "qwen3-embedding by mean").await;
}

#[tokio::test]
async fn qwens_own_reranker_is_served_by_vllms_line() {
    let original = Variant::of(model("qwen3-reranker"));
    original.write("modules.json", "[]");
    original.write("chat_template.jinja", "{{ messages[0].content }}");
    let overrides = json!({
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": true,
    });
    let template = model("qwen3-reranker").join("chat_template.jinja");
    let flags = format!("--hf_overrides {overrides} --chat-template {}", template.display());
    check(&Server::serve(&original, &flags).await, "qwen3-reranker").await;

    // Without a template, a client may send the whole prompt in its two halves.
    let bare = Server::serve(&original, &format!("--task score --hf-overrides {overrides}")).await;
    let halves = json!({"text_1": "<|im_start|>Task: search\nQuery: a\n", "text_2": "Document: b<|im_end|>"});
    let templated = serve("qwen3-reranker", "--convert classify").await;
    assert_eq!(
        score(&bare, halves).await,
        score(&templated, json!({"text_1": "a", "text_2": "b"})).await
    );
}

#[tokio::test]
async fn files_with_a_byte_order_mark_and_crlf_are_read_alike() {
    let folder = Variant::of(model("roberta"));
    for name in ["modules.json", "sentence_bert_config.json", "tokenizer_config.json"] {
        let text = fs::read_to_string(model("roberta").join(name)).unwrap();
        folder.write(name, format!("\u{feff}{}", text.replace(',', ",\r\n")));
    }
    check(&Server::serve(&folder, "").await, "roberta").await;
}
