//! Embeddings and scores through the HTTP front, beside a server on the CPU.

use baton_tests::Server;
use baton_tests::models::fixture;
use serde_json::{Value, json};

/// Far more than bf16 costs these models, and far less than the distance between two texts.
const ERROR_MAX: f64 = 0.03;

async fn values(server: &Server, is_reranker: bool, texts: &[String]) -> Vec<Vec<f64>> {
    let (route, body) = match is_reranker {
        true => ("/v1/score", json!({"queries": "people", "documents": texts})),
        false => ("/v1/embeddings", json!({"input": texts, "use_activation": true})),
    };
    let of_item = |item: &Value| match is_reranker {
        true => vec![item["score"].as_f64().unwrap()],
        false => serde_json::from_value(item["embedding"].clone()).unwrap(),
    };
    server.http.call(route, &body).await["data"].as_array().unwrap().iter().map(of_item).collect()
}

#[tokio::test]
async fn pooling_models_take_the_gpu_and_agree_with_the_cpu() {
    let text = |index: usize| format!("{index} {}", "people in a".repeat(index * 5 % 7));
    let texts = Vec::from_iter((0..300).map(text));
    for (name, is_reranker) in [
        ("roberta", false),
        ("xlm-roberta-reranker", true),
        ("qwen3-embedding", false),
        ("qwen3-classifier", true),
    ] {
        let model = fixture("pooling").join(name);
        let gpu = Server::serve(&model, "--device auto --kv-cache-tokens 16384").await;
        assert!(gpu.grpc.describe_worker().await.device.starts_with("cuda"), "{name}");
        let together = values(&gpu, is_reranker, &texts).await;
        for index in (0..texts.len()).step_by(37) {
            let alone = values(&gpu, is_reranker, &texts[index..=index]).await;
            assert_eq!(alone[0], together[index], "{name}: {}", texts[index]);
        }
        let want = values(&Server::serve(&model, "--device cpu").await, is_reranker, &texts).await;
        let errors = together.concat().into_iter().zip(want.concat()).map(|(a, b)| (a - b).abs());
        let error = errors.fold(0.0, f64::max);
        assert!(error < ERROR_MAX, "{name} is off by {error}");
    }
}
