//! Real client programs: grpcurl, OpenAI's Python SDK, and a reader of the OpenAPI document.

use std::process::Command;

use baton_tests::models::{SMOL, fixture, smol, tiny};
use baton_tests::source::http_routes;
use baton_tests::{Server, assert_contains, root, run_client};

#[tokio::test]
async fn grpcurl_finds_its_way_by_reflection() {
    let server = Server::serve(tiny(), "--served-model-name tiny").await;
    let address = server.grpc.address.to_string();
    for (args, fragment) in [
        ("list", "baton.v1.Inference"),
        ("list", "baton.v1.Debug"),
        ("describe baton.v1.GenerateRequest", "max_tokens"),
        ("grpc.health.v1.Health/Check", "\"SERVING\""),
        ("baton.v1.Inference/ListModels", "\"tiny\""),
        ("baton.v1.Debug/DescribeWorker", "BATCH_MODE_UNIFORM"),
    ] {
        let mut grpcurl = Command::new("grpcurl");
        grpcurl.args(["-plaintext", &address]).args(args.split(' '));
        assert_contains(&run_client(&mut grpcurl).await, fragment);
    }
}

#[tokio::test]
async fn the_openai_sdk_works_unchanged() {
    let server = Server::serve(smol(), &format!("--served-model-name {SMOL}")).await;
    let mut python = Command::new("python3");
    python.arg(root().join("tests/it/openai_sdk.py")).env("no_proxy", "127.0.0.1");
    python.env("OPENAI_BASE_URL", format!("http://{}/v1", server.http.address));
    assert_contains(&run_client(&mut python).await, "\nOK");
}

#[tokio::test]
async fn the_openapi_document_is_true() {
    let server = Server::serve(tiny(), "--served-model-name tiny").await;
    let version = server.http.get("/version").send().await.unwrap().text().await.unwrap();
    assert_eq!(version, format!(r#"{{"version":"{}"}}"#, env!("CARGO_PKG_VERSION")));

    let mut python = Command::new("python3");
    let pooling = Server::serve(fixture("pooling/roberta"), "").await;
    python.arg(root().join("tests/it/openapi.py"));
    python.args([&server, &pooling].map(|it| it.http.address.to_string()));
    assert_contains(&run_client(python.args(http_routes())).await, "\nOK");
}
