//! What a model cannot do, and what a request or a launch line gets wrong.

use baton_proto::v1;
use baton_tests::grpc::greedy;
use baton_tests::http::{CHAT, COMPLETIONS, MESSAGES, refusal};
use baton_tests::models::{Variant, tiny};
use baton_tests::{Server, assert_contains, merged};
use serde_json::{Value, json};
use tonic::Code;

use super::{EMBEDDINGS, RERANK, SCORE, embed, model, serve};

async fn check(server: &Server, route: &str, body: Value, fragment: &str) {
    let (status, error) = refusal(server.http.post(route).json(&body)).await;
    assert_eq!(status, 400, "{error}");
    assert_contains(error["message"].as_str().unwrap(), fragment);
}

#[tokio::test]
async fn a_model_says_what_it_cannot_do() {
    let (generator, embedder, reranker) = tokio::join!(
        Server::serve(tiny(), ""),
        serve("qwen3-embedding", ""),
        serve("xlm-roberta-reranker", "")
    );
    let messages = json!([{"role": "user", "content": "a"}]);
    let body = json!({"input": "a", "prompt": "a", "query": "a", "queries": "a", "documents": "a", "max_tokens": 1});
    for route in [EMBEDDINGS, RERANK, SCORE] {
        check(&generator, route, body.clone(), "--runner pooling").await;
    }
    check(&reranker, EMBEDDINGS, body.clone(), "is a reranker").await;
    for server in [&embedder, &reranker] {
        for route in [COMPLETIONS, "/v1/responses"] {
            let body = json!({if route == COMPLETIONS { "prompt" } else { "input" }: "a"});
            check(server, route, body, "generates no text").await;
        }
        for route in [CHAT, MESSAGES] {
            check(
                server,
                route,
                json!({"messages": messages, "max_tokens": 1}),
                "generates no text",
            )
            .await;
        }
        assert_eq!(
            server.grpc.generate(greedy("a", 1)).await.unwrap_err().code(),
            Code::InvalidArgument
        );
    }
    let request = v1::EmbedRequest { texts: vec!["a".into()], ..Default::default() };
    assert_eq!(
        generator.grpc.inference().embed(request).await.unwrap_err().code(),
        Code::InvalidArgument
    );
}

#[tokio::test]
async fn a_bad_request_is_refused_before_any_of_it_runs() {
    let server = serve("roberta", r#"--hf-overrides {"matryoshka_dimensions":[8]}"#).await;
    for (fault, fragment) in [
        (json!({"input": ["a", "a".repeat(99)]}), "input[1] has 101 tokens"),
        (json!({"input": "a ".repeat(1 << 20)}), "set truncate_prompt_tokens"),
        (json!({"input": []}), "input[0] is empty"),
        (json!({"input": "", "add_special_tokens": false}), "input[0] is empty"),
        (json!({"input": [[1], [999]]}), "input[1] has token id 999"),
        (json!({"input": vec!["a"; 2049]}), "1 to 2048"),
        (json!({"input": {}}), "expected a string"),
        (json!({"dimensions": 0}), "from 1 to 24"),
        (json!({"dimensions": 9}), "one of [8]"),
        (json!({"encoding_format": "bytes"}), "`float` or `base64`"),
        (json!({"embed_dtype": "float16"}), "embed_dtype"),
        (json!({"truncate_prompt_tokens": 101}), "context of 100"),
        (json!({"truncate_prompt_tokens": 2}), "no room for text"),
    ] {
        check(&server, EMBEDDINGS, merged(json!({"input": "a"}), fault), fragment).await;
    }
    for (fault, fragment) in [
        (json!({"queries": ["a", "b"]}), "2 queries for 3 documents"),
        (json!({"documents": []}), "1 to 2048"),
        (json!({"instruction": "a"}), "no template"),
        (json!({"queries": "a".repeat(1 << 20), "documents": vec!["a"; 33]}), "32 MiB"),
    ] {
        check(
            &server,
            SCORE,
            merged(json!({"queries": "a", "documents": ["a", "b", "c"]}), fault),
            fragment,
        )
        .await;
    }
    assert_eq!(server.grpc.describe_worker().await.steps, 0);
    assert_eq!(embed(&server, json!({"input": "a".repeat(98), "dimensions": 8})).await[0].len(), 8);
}

#[tokio::test]
async fn a_launch_that_cannot_work_names_its_remedy() {
    let with_module = |path: &str, class: &str| {
        let folder = Variant::of(model("roberta"));
        let kind = format!("sentence_transformers.models.{class}");
        folder.write("modules.json", json!([{"path": path, "type": kind}]).to_string());
        folder
    };
    let (dense, outside, missing) =
        (with_module("2", "Dense"), with_module("../a", "Pooling"), with_module("a", "Pooling"));
    let (encoder, reranker) = (model("roberta"), model("xlm-roberta-reranker"));
    for (folder, flags, fragment) in [
        (&*encoder, "--runner generate", "--runner pooling"),
        (&encoder, "--max-num-batched-tokens 99", "lower --max-model-len"),
        (&encoder, "--max-model-len 129", "context is 128"),
        (&encoder, "--tensor-parallel-size 2", "run several workers"),
        (&encoder, r#"--speculative-config {"method":"ngram"}"#, "drop it"),
        (&encoder, r#"--pooler-config {"dimensions":25}"#, "24 dimensions"),
        (&encoder, r#"--pooler-config {"pooling_type":"ALL"}"#, "`MEAN`"),
        (&reranker, r#"--hf-overrides {"id2label":{"0":"a","1":"b"}}"#, "2 labels"),
        (&tiny(), "--convert classify", "classifier_from_token"),
        (dense.as_ref(), "", "the module \"Dense\" is not supported"),
        (outside.as_ref(), "", "no folder inside"),
        (missing.as_ref(), "", "a/config.json is missing"),
    ] {
        let mut process = Server::spawn(folder, &format!("--port 0 --grpc-port 0 {flags}"));
        assert!(!process.wait().await.success(), "{flags}");
        assert_contains(&process.log(), fragment);
    }
}
