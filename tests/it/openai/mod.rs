//! Several answers, echoes, tool calls and reasoning, through real clients.

mod extras;
mod grpcurl;
mod harmony;
mod prompts;
mod templates;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use baton_tests::models::{Variant, smol};
use baton_tests::{Server, assert_contains, root, run_client};

fn folder() -> PathBuf {
    root().join("tests/it/openai")
}

fn template(name: &str) -> String {
    fs::read_to_string(folder().join("templates").join(name)).unwrap()
}

/// SmolLM2 was not taught to call tools, but it follows an example in the conversation.
#[tokio::test]
async fn the_sdk_and_grpcurl_use_every_feature() {
    let model = Variant::of(smol());
    model.write("chat_template.jinja", template("hermes.jinja"));
    let server = Server::serve(&model, "--served-model-name smol --max-model-len 512").await;

    let mut python = Command::new("python3");
    python.arg(folder().join("sdk.py")).env("no_proxy", "127.0.0.1");
    python.env("OPENAI_BASE_URL", format!("http://{}/v1", server.http.address));
    assert_contains(&run_client(&mut python).await, "\nOK");

    grpcurl::answers_several_prompts(&server).await;
    grpcurl::keeps_calls_in_a_session(&server).await;
    grpcurl::is_told_what_is_wrong(&server).await;
    server.wait_until_idle().await;
}
