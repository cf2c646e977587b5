//! A model's files change under a server that has loaded them, or is loading them.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use baton_tests::http::COMPLETIONS;
use baton_tests::models::fixture;
use baton_tests::speculation::pinned;
use baton_tests::{Server, assert_contains};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A copy with files of its own, where a `Variant` has links to the fixture's.
fn copy_of(model: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture(model)).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    folder
}

fn open_for_writing(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

/// In place, and with the same length.
fn overwrite(path: &Path) {
    let bytes = vec![0x3c; fs::metadata(path).unwrap().len() as usize];
    open_for_writing(path).write_all_at(&bytes, 0).unwrap();
}

fn truncate(path: &Path) {
    open_for_writing(path).set_len(0).unwrap();
}

async fn answer(server: &Server) -> [Value; 2] {
    let body = json!({"prompt": "Once", "max_tokens": 16, "ignore_eos": true, "temperature": 0,
        "logprobs": 2});
    let mut reply = server.http.call(COMPLETIONS, &body).await;
    ["choices", "system_fingerprint"].map(|field| reply[field].take())
}

async fn check_after_loading(change: fn(&Path)) {
    for (target, method, drafter) in [
        ("llama", "draft_model", Some("qwen3")),
        ("llama", "eagle3", Some("llama-eagle3")),
        ("mimo", "mtp", None),
        // It has a second table, for the inputs of its layers.
        ("gemma4-small", "ngram", None),
    ] {
        let (target, drafter) = (copy_of(target), drafter.map(copy_of));
        let config = json!({"method": method, "model": drafter.as_ref().map(TempDir::path)});
        let server = Server::serve(&target, &format!("--threads 1 {}", pinned(&config))).await;
        let want = answer(&server).await;

        let folders = || drafter.iter().chain([&target]).map(TempDir::path);
        let files = folders().flat_map(|folder| fs::read_dir(folder).unwrap());
        files.for_each(|entry| change(&entry.unwrap().path()));
        assert_eq!(answer(&server).await, want, "{method}");

        // A drafter's weights never show in an answer.
        if cfg!(target_os = "linux") {
            let maps = fs::read_to_string(format!("/proc/{}/maps", server.process.id())).unwrap();
            assert!(!maps.contains(".safetensors"), "{method} keeps a file mapped");
        }
    }
}

#[tokio::test]
async fn overwriting_the_files_of_a_loaded_model_changes_no_answer() {
    check_after_loading(overwrite).await;
}

#[tokio::test]
async fn truncating_the_files_of_a_loaded_model_changes_no_answer() {
    check_after_loading(truncate).await;
}

#[tokio::test]
async fn weights_that_change_during_the_load_end_it_with_the_reason() {
    for change in [truncate as fn(&Path), overwrite] {
        // The drafter's config is a pipe, at which the server waits with the target's weights open.
        let (target, drafter) = (copy_of("llama"), copy_of("qwen3"));
        let (weights, pipe) =
            (target.path().join("model.safetensors"), drafter.path().join("config.json"));
        let config = fs::read(&pipe).unwrap();
        fs::remove_file(&pipe).unwrap();
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());

        let drafting = pinned(&json!({"model": drafter.path()}));
        let mut process = Server::spawn(&target, &format!("--port 0 --grpc-port 0 {drafting}"));
        let message =
            format!("{}: the file changed while the model was loading", weights.display());
        // Not joined, so that a server that never opens the pipe cannot hang the test.
        std::thread::spawn(move || {
            let mut pipe = open_for_writing(&pipe);
            change(&weights);
            pipe.write_all(&config).unwrap();
        });
        assert_eq!(process.wait().await.code(), Some(1));
        assert_contains(&process.log(), &message);
    }
}
