//! A vLLM launch line, given to `serve` and to a cluster's workers.

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{self, GenerateRequest};
use baton_tests::grpc::greedy;
use baton_tests::models::tiny;
use baton_tests::{Cluster, Server, assert_contains};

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
        ("-tp 2", "start a worker on each GPU"),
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
