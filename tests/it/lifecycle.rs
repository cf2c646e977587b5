//! Starting and stopping.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use baton_tests::http::COMPLETIONS;
use baton_tests::models::{Variant, smol, tiny};
use baton_tests::{Server, assert_contains};
use serde_json::json;

use crate::count;

/// The server exits with an error that has each of `fragments`.
async fn check_refused_start(model: impl AsRef<Path>, flags: &str, fragments: &[&str]) {
    let mut process = Server::spawn(model, flags);
    assert_eq!(process.wait().await.code(), Some(1));
    let log = process.log();
    let error = &log[log.to_lowercase().rfind("error: ").expect("an error is printed")..];
    for fragment in fragments {
        assert_contains(error, fragment);
    }
}

#[tokio::test]
async fn a_folder_that_cannot_be_served_is_refused_with_the_cause() {
    let weights = fs::read(tiny().join("model.safetensors")).unwrap();
    let config = fs::read_to_string(tiny().join("config.json")).unwrap();
    let unknown_family = config.replace("Llama", "Mamba").replace("llama", "mamba");
    for (file, contents, fragments) in [
        (
            "model.safetensors",
            &weights[..weights.len() - 1],
            &["model.safetensors", "truncated"][..],
        ),
        ("model.safetensors", &weights[..20], &["model.safetensors", "truncated"]),
        ("tokenizer.json", b"{\"model\":", &["tokenizer.json"]),
        ("config.json", unknown_family.as_bytes(), &["amba"]),
    ] {
        let model = Variant::of(tiny());
        model.write(file, contents);
        check_refused_start(&model, "--port 0 --grpc-port 0", fragments).await;
    }
}

#[tokio::test]
async fn a_port_in_use_is_named_with_its_flag() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for (flag, other) in [("--port", "--grpc-port"), ("--grpc-port", "--port")] {
        let flags = format!("{flag} {port} {other} 0");
        check_refused_start(tiny(), &flags, &[&port, "in use", flag]).await;
    }
}

#[tokio::test]
async fn reserving_more_than_the_pool_is_refused_at_start() {
    let flags = "--port 0 --grpc-port 0 --reserve-kv --kv-cache-tokens 256 --max-num-seqs 4 \
                 --max-model-len 65";
    check_refused_start(tiny(), flags, &["--max-model-len", "64"]).await;
}

#[tokio::test]
async fn sigterm_lets_a_running_answer_finish() {
    let mut server = Server::serve(smol(), "").await;
    let request = server.http.post(COMPLETIONS).json(&count(json!({"stream": true})));
    let stream = request.send().await.unwrap();
    server.process.signal("TERM");

    assert_contains(&stream.text().await.unwrap(), r#""finish_reason":"length""#);
    assert_eq!(server.process.wait().await.code(), Some(0));
}
