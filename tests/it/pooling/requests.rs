//! What a request can ask for, over HTTP and gRPC.

use std::process::Command;

use baton_proto::v1;
use baton_tests::models::fixture;
use baton_tests::{Server, assert_contains, merged, root, run_client};
use serde_json::json;

use super::{EMBEDDINGS, MINI_LM, RERANK, RERANKER, SCORE, embed, score, serve, texts};

#[tokio::test]
async fn the_openai_sdk_gets_embeddings() {
    let server = serve(MINI_LM, "").await;
    let mut python = Command::new("python3");
    python.arg(root().join("tests/it/pooling/embeddings_sdk.py")).env("no_proxy", "127.0.0.1");
    python.env("OPENAI_BASE_URL", format!("http://{}/v1", server.http.address));
    assert_contains(&run_client(&mut python).await, "\nOK");
}

#[tokio::test]
async fn bits_depend_on_no_batch_chunk_cache_thread_or_shard() {
    let pooling = |name| fixture("pooling").join(name);
    for (model, flags, other) in [
        (pooling("roberta"), "", "--threads 1 --max-num-batched-tokens 100 --max-num-seqs 3"),
        (pooling("qwen3-embedding"), "", "--max-num-batched-tokens 7 --kv-cache-tokens 128"),
        (fixture("qwen3.5"), "--convert embed", "--max-num-batched-tokens 19"),
        (fixture("gemma3"), "--runner pooling", "--tensor-parallel-size 2"),
    ] {
        let (server, texts) = (Server::serve(&model, flags).await, texts(150));
        let together = embed(&server, json!({"input": texts})).await;
        for (text, vector) in texts.iter().zip(&together).step_by(13) {
            assert_eq!(
                embed(&server, json!({"input": text})).await[0],
                *vector,
                "{model:?}: {text}"
            );
        }
        let other = Server::serve(&model, &format!("{flags} {other}")).await;
        assert!(embed(&other, json!({"input": texts})).await == together, "{model:?}");
        other.wait_until_idle().await;
    }
}

#[tokio::test]
async fn prompts_are_packed_with_no_padding_and_counted_once() {
    let server = serve("roberta", "--served-model-name m").await;
    let answer = server.http.call(EMBEDDINGS, &json!({"input": texts(40)})).await;
    let tokens = answer["usage"]["prompt_tokens"].as_f64().unwrap();
    let steps = server.wait_until_idle().await.recent_steps;
    assert!(steps.iter().all(|step| step.descriptor.unwrap().num_tokens == step.num_tokens));
    for (metric, want) in [
        ("vllm:iteration_tokens_total_sum", tokens),
        (r#"baton_prompt_tokens_total{model_name="m"}"#, tokens),
        (r#"baton_requests_total{model_name="m",outcome="ok"}"#, 1.0),
        ("baton_requests_in_flight", 0.0),
    ] {
        assert_eq!(server.http.metric(metric).await, want, "{metric}");
    }
}

#[tokio::test]
async fn truncation_keeps_special_tokens_and_a_template() {
    let server = serve("roberta", "").await;
    let huge = format!("ab{}yz", "-".repeat(4 << 20));
    for (side, kept) in [("right", "ab-"), ("left", "-yz")] {
        let cut = json!({"input": huge, "truncate_prompt_tokens": 5, "truncation_side": side});
        assert_eq!(embed(&server, cut).await, embed(&server, json!({"input": kept})).await);
    }
    let cut = embed(&server, json!({"input": [7, 8, 9], "truncate_prompt_tokens": 2})).await;
    assert_eq!(cut, embed(&server, json!({"input": [[7, 8]]})).await);

    let server = serve("qwen3-reranker", "--runner pooling").await;
    let short = json!({"queries": "q", "documents": "abcd"});
    let whole = server.http.call(SCORE, &short).await;
    let long = json!({"queries": "q", "documents": format!("abcd{}", "é".repeat(999))});
    for limit in [
        json!({"truncate_prompt_tokens": whole["usage"]["total_tokens"]}),
        json!({"max_tokens_per_doc": 5}),
    ] {
        assert_eq!(
            server.http.call(SCORE, &merged(long.clone(), limit)).await["data"],
            whole["data"]
        );
    }
}

#[tokio::test]
async fn a_reranker_orders_documents_alike_on_every_route() {
    let server = serve(RERANKER, "").await;
    let query = "What is the capital of France?";
    let documents = ["Pandas eat bamboo.", "Paris is the capital of France.", "Lyon is in France."];
    let scores = score(&server, json!({"text_1": query, "text_2": documents})).await;
    assert_eq!(score(&server, json!({"queries": ([query; 3]), "items": documents})).await, scores);

    let objects = documents.map(|text| json!({"text": text}));
    for route in [RERANK, "/v2/rerank", "/rerank"] {
        let body = json!({"query": query, "documents": objects, "top_n": 2});
        let answer = server.http.call(route, &body).await;
        let results = answer["results"].as_array().unwrap();
        assert_eq!(results.len(), 2);
        for (result, at) in results.iter().zip([1, 2]) {
            assert_eq!((&result["index"], &result["document"]), (&json!(at), &objects[at]));
            assert_eq!(result["relevance_score"].as_f64().unwrap() as f32, scores[at]);
        }
    }
    let body = json!({"queries": query, "documents": documents[2], "use_activation": true});
    assert!((score(&server, body).await[0] - 1.0 / (1.0 + (-scores[2]).exp())).abs() < 1e-6);

    let (query, documents) = (query.to_owned(), Vec::from(documents.map(String::from)));
    let pairs = v1::ScoreRequest {
        queries: vec![query.clone()],
        documents: documents.clone(),
        ..Default::default()
    };
    assert_eq!(server.grpc.inference().score(pairs).await.unwrap().into_inner().scores, scores);
    let request = v1::RerankRequest { query, documents, top_n: 1, ..Default::default() };
    let ranked = server.grpc.inference().rerank(request).await.unwrap().into_inner().results;
    assert_eq!(ranked, [v1::RankedDocument { index: 1, score: scores[1] }]);
}

#[tokio::test]
async fn grpc_gives_the_embeddings_of_http() {
    let server = serve("xlm-roberta", "").await;
    let options = v1::PoolingOptions {
        truncate_prompt_tokens: Some(9),
        truncate_left: true,
        request_id: "mine".into(),
        ..Default::default()
    };
    let request = v1::EmbedRequest {
        texts: texts(5),
        dimensions: Some(8),
        options: Some(options),
        ..Default::default()
    };
    let answer = server.grpc.inference().embed(request).await.unwrap().into_inner();
    let body = json!({"input": texts(5), "dimensions": 8, "truncate_prompt_tokens": 9, "truncation_side": "left"});
    let vectors = Vec::from_iter(answer.embeddings.into_iter().map(|it| it.values));
    assert_eq!(vectors, embed(&server, body).await);
    assert_eq!(answer.info.unwrap().request_id, "mine");
}
