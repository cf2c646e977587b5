//! A vLLM launch line, given to `serve` and to a cluster's workers.

mod recipes;

use std::fs;

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{self, GenerateRequest};
use baton_tests::grpc::greedy;
use baton_tests::http::COMPLETIONS;
use baton_tests::models::tiny;
use baton_tests::{Cluster, Process, Server, assert_contains, baton};
use serde_json::{Value, json};
use tempfile::TempDir;

const LINE: &str = r#"--served-model-name first second --dtype bfloat16 --trust-remote-code -tp 1
    --enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes
    --reasoning-parser qwen3 --chat-template {{messages[0].content}}! --swap_space 4
    --hf-overrides {"max_position_embeddings":512} --override-generation-config {"top_k":1}"#;

async fn models(server: &Server) -> Vec<v1::Model> {
    let listed = server.grpc.inference().list_models(v1::ListModelsRequest {}).await;
    listed.unwrap().into_inner().models
}

async fn check_honoured(server: &Server) {
    let listed = models(server).await.into_iter().map(|model| (model.name, model.max_model_len));
    assert_eq!(listed.collect::<Vec<_>>(), [("first".into(), 512), ("second".into(), 512)]);
    assert!(server.http.get("/v1/models/second").send().await.unwrap().status().is_success());

    let plain = server.grpc.generate(greedy("Hi!", 8)).await.unwrap();
    for model in ["first", "second"] {
        let request = GenerateRequest { model: model.into(), sampling: None, ..greedy("Hi!", 8) };
        assert_eq!(server.grpc.generate(request).await.unwrap().token_ids, plain.token_ids);
    }

    let hi = v1::ChatMessage { role: "user".into(), content: "Hi".into(), ..Default::default() };
    let input = Some(Input::Chat(v1::Chat { messages: vec![hi], ..Default::default() }));
    let chat = server.grpc.generate(GenerateRequest { input, ..greedy("", 1) }).await.unwrap();
    assert_eq!(chat.usage.unwrap().prompt_tokens, 3, "the prompt is `Hi!`");
}

#[tokio::test]
async fn a_vllm_line_is_honoured_by_serve_and_by_a_cluster() {
    let cluster = Cluster::start().await;
    let (server, _worker, gateway) = tokio::join!(
        Server::serve(tiny(), LINE),
        cluster.worker(tiny(), LINE),
        cluster.gateway(1, "")
    );
    check_honoured(&server).await;
    check_honoured(&gateway).await;
    assert_contains(&server.process.log(), "change nothing here: --trust-remote-code");
}

#[tokio::test]
async fn what_changes_the_model_changes_its_fingerprint() {
    let fingerprint =
        async |flags| models(&Server::serve(tiny(), flags).await).await.remove(0).fingerprint;
    let original = fingerprint("").await;
    for (flags, changes) in [
        ("--served-model-name a b --dtype auto --trust-remote-code", false),
        (r#"--hf-overrides {"rope_theta":5000}"#, true),
        ("--chat-template {{messages}}", true),
        ("--tool-call-parser mistral", true),
    ] {
        assert_eq!(fingerprint(flags).await != original, changes, "{flags}");
    }
}

#[tokio::test]
async fn what_cannot_be_done_is_refused_with_advice() {
    for (flags, advice) in [
        ("-pp 2", "with --tensor-parallel-size"),
        ("--lora-modules a=b c=d", "needs --enable-lora"),
        ("-q fp8", "need a Hopper GPU"),
        ("--kv-cache-dtype fp8", "need a Hopper GPU"),
        ("--tool-call-parser pythonic", "use one of hermes"),
        ("--chat-template {%if", "--chat-template does not compile"),
        (r#"--hf-overrides {"hidden_size":"wide"}"#, "with its overrides"),
    ] {
        let mut server = Server::spawn(tiny(), &format!("--port 0 --grpc-port 0 {flags}"));
        assert!(!server.wait().await.success());
        assert_contains(&server.log(), advice);
    }
}

#[tokio::test]
async fn a_config_file_sets_the_model_the_key_and_the_root_path() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("vllm.yaml");
    let settings = "port: 0\napi-key: of-file\nroot_path: /team/llm/\nmax-model-len: 0.5k";
    fs::write(&file, format!("model: {}\n{settings}", tiny().display())).unwrap();
    let mut command = baton(["serve", "--grpc-port=0", "--device=cpu", "--config"]);
    command.arg(&file).args(["--disable-fastapi-docs", "--no-enforce-eager"]);
    command.env("BATON_API_KEY", "of-variable").env("BATON_ENFORCE_EAGER", "true");
    let server = Server::ready(Process::spawn(&mut command)).await;
    assert!(!server.process.log().contains("graphs=0"));

    let get = async |path: &str, key| server.http.get(path).bearer_auth(key).send().await.unwrap();
    for root in ["", "/team/llm"] {
        for (path, key, want) in [
            ("/health", "none", 200),
            ("/v1/models", "of-file", 200),
            ("/v1/models", "of-variable", 401),
            ("/openapi.json", "of-file", 404),
        ] {
            assert_eq!(get(&format!("{root}{path}"), key).await.status(), want, "{root}{path}");
        }
    }
    let models: Value = get("/team/llm/v1/models", "of-file").await.json().await.unwrap();
    assert_eq!(models["data"][0]["max_model_len"], 500);
}

#[tokio::test]
async fn the_context_fits_the_pool_and_json_is_compact_if_the_line_says_so() {
    let flags = "--max-model-len -1 --kv-cache-tokens 1K --root-path /llm
        --structured-outputs-config.backend xgrammar
        --structured-outputs-config.disable_any_whitespace true";
    let server = Server::serve(tiny(), flags).await;
    assert_eq!(models(&server).await[0].max_model_len, 1024);
    let document = server.http.get("/llm/openapi.json").send().await.unwrap();
    assert_eq!(document.json::<Value>().await.unwrap()["servers"], json!([{"url": "/llm"}]));

    let space = server.http.call("/tokenize", &json!({"prompt": " "})).await;
    let space = space["tokens"].as_array().unwrap().last().unwrap().to_string();
    let body = json!({"prompt": "a", "max_tokens": 50, "temperature": 0, "logit_bias": {space: 100},
        "structured_outputs": {"json": {"const": {"a": [1, "b c"]}}}});
    let answer = server.http.call(&format!("/llm{COMPLETIONS}"), &body).await;
    assert_eq!(answer["choices"][0]["text"], r#"{"a":[1,"b c"]}"#);
}

#[tokio::test]
async fn a_model_and_its_drafter_come_from_the_download_dir() {
    let cache = TempDir::new().unwrap();
    let commit = "0".repeat(40);
    for name in ["model", "drafter"] {
        let repository = cache.path().join(format!("models--org--{name}"));
        fs::create_dir_all(repository.join("snapshots")).unwrap();
        fs::create_dir_all(repository.join("refs")).unwrap();
        fs::write(repository.join("refs/main"), &commit).unwrap();
        std::os::unix::fs::symlink(tiny(), repository.join("snapshots").join(&commit)).unwrap();
    }
    let mut command = baton(["serve", "org/model", "--port=0", "--grpc-port=0", "--device=cpu"]);
    command.args(["--spec-model", "org/drafter", "--download-dir"]).arg(cache.path());
    let server = Server::ready(Process::spawn(command.env("HF_HUB_OFFLINE", "1"))).await;
    assert_eq!(models(&server).await[0].name, "org/model");
}
