//! Real client programs: grpcurl, curl and OpenAI's Python SDK.

use std::fs;
use std::process::Command;

use baton_tests::models::{SMOL, smol, tiny};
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

/// Every example in the README asks for the capital of France.
#[tokio::test]
async fn the_readme_examples_get_sensible_answers() {
    smol();
    let server = Server::serve(SMOL, "").await;
    let readme = fs::read_to_string(root().join("README.md")).unwrap();
    assert_contains(&readme, &format!("cargo run --release -- serve {SMOL}"));

    let readme = readme
        .replace("\\\n", "")
        .replace("localhost:8000", &server.http.address.to_string())
        .replace("localhost:8001", &server.grpc.address.to_string());
    for program in ["grpcurl ", "curl "] {
        let examples: Vec<_> = readme.lines().filter(|line| line.starts_with(program)).collect();
        assert!(!examples.is_empty(), "the README has no {program}example");
        for example in examples {
            let mut shell = Command::new("sh");
            shell.args(["-c", example]).env("no_proxy", "127.0.0.1");
            assert_contains(&run_client(&mut shell).await, "Paris");
        }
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
