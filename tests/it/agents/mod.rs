//! Agent frameworks and SDKs at their defaults, and the APIs that they use.

mod messages;

use std::fs;
use std::process::Command;

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{self, GenerateRequest, Sampling};
use baton_tests::http::{CHAT, MESSAGES};
use baton_tests::models::{Variant, smol, tiny};
use baton_tests::{Server, assert_contains, merged, root, run_client};
use serde_json::json;

/// Runs a script of this folder against SmolLM2. The clients send no sampling settings, so the
/// server's make every answer the same each time.
async fn run(script: &str) {
    let tests = root().join("tests/it");
    let template = ["agents/examples.jinja", "openai/templates/hermes.jinja"];
    let model = Variant::of(smol());
    let template = template.map(|name| fs::read_to_string(tests.join(name)).unwrap());
    model.write("chat_template.jinja", template.concat());
    model.edit("generation_config.json", |config| config["temperature"] = 0.into());
    let flags = "--served-model-name smol --max-model-len 512 --api-key key";
    let server = Server::serve(&model, flags).await;

    let url = format!("http://{}", server.http.address);
    let mut python = Command::new("python3");
    python.arg(tests.join("agents").join(script)).env("no_proxy", "127.0.0.1");
    python.env("OPENAI_BASE_URL", format!("{url}/v1")).env("OPENAI_API_KEY", "key");
    python.env("ANTHROPIC_BASE_URL", url).env("ANTHROPIC_API_KEY", "key");
    // Or the Agents SDK would upload each run to OpenAI.
    python.env("OPENAI_AGENTS_DISABLE_TRACING", "1");
    assert_contains(&run_client(&mut python).await, "\nOK");
}

#[tokio::test]
async fn each_client_finishes_a_tool_loop_and_a_structured_answer() {
    run("clients.py").await;
}

#[tokio::test]
async fn replies_and_events_have_the_types_of_the_sdks() {
    run("wire.py").await;
}

#[tokio::test]
async fn one_request_gives_the_same_text_through_every_api() {
    let server = Server::serve(tiny(), "").await;
    let turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")];
    let message = |(role, content): (&str, &str)| v1::ChatMessage {
        role: role.into(),
        content: content.into(),
        ..Default::default()
    };
    let want = server.grpc.generate(GenerateRequest {
        input: Some(Input::Chat(v1::Chat {
            messages: turns.map(message).into(),
            ..<_>::default()
        })),
        max_tokens: Some(32),
        sampling: Some(Sampling { temperature: Some(0.8), seed: Some(7), ..Default::default() }),
        ..Default::default()
    });
    let want = want.await.unwrap();
    assert_eq!(want.token_ids.len(), 32);

    let all = turns.map(|(role, content)| json!({"role": role, "content": content}));
    let (system, rest) = (turns[0].1, &all[1..]);
    for (path, body, text) in [
        (CHAT, json!({"messages": all, "max_tokens": 32}), "/choices/0/message/content"),
        (
            MESSAGES,
            json!({"system": system, "messages": rest, "max_tokens": 32}),
            "/content/0/text",
        ),
        (
            "/v1/responses",
            json!({"instructions": system, "input": rest, "max_output_tokens": 32}),
            "/output/0/content/0/text",
        ),
    ] {
        let body = merged(body, json!({"temperature": 0.8, "seed": 7}));
        let reply = server.http.call(path, &body).await;
        assert_eq!(reply.pointer(text), Some(&json!(want.text)), "{path}");
    }
}
