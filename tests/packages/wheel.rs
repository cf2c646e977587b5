//! The wheel, in a fresh environment outside the checkout.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use baton_tests::http::CHAT;
use baton_tests::models::smol;
use baton_tests::{Process, Server, assert_contains, root, run_client};
use serde_json::json;
use tempfile::TempDir;

use crate::QUESTION;

pub async fn check(wheel: &Path) {
    assert_contains(&wheel.to_string_lossy(), "-py3-none-manylinux_2_");
    let home = TempDir::with_prefix("a home ").unwrap();
    let venv = home.path().canonicalize().unwrap().join("venv");
    install(wheel, &venv).await;

    // As pipx and uv put it on `PATH`. It gets no variable, so no library path either.
    let link = home.path().join("baton");
    symlink(venv.join("bin/baton"), &link).unwrap();
    let baton = |args: &str| {
        let mut command = Command::new(&link);
        command.args(args.split(' ')).current_dir(&home).env_clear();
        command
    };
    // Python's part is over.
    for entry in venv.join("bin").read_dir().unwrap().map(Result::unwrap) {
        if entry.file_name() != "baton" {
            fs::remove_file(entry.path()).unwrap();
        }
    }

    let report = run_client(&mut baton("collect-env")).await;
    assert_contains(&report, &format!("NVRTC: 13.0 at {}/lib/python3", venv.display()));
    assert_contains(&report, "compiles kernels");

    let mut serve = baton("serve --device cpu --port 0 --grpc-port 0");
    let server = Server::ready(Process::spawn(serve.arg(smol()))).await;
    let messages = json!([{"role": "user", "content": QUESTION}]);
    let answer = server.http.call(CHAT, &json!({"messages": messages, "temperature": 0})).await;
    assert_contains(answer["choices"][0]["message"]["content"].as_str().unwrap(), "Paris");
    println!("The wheel finds NVRTC beside itself, and serves a model");
}

/// Of the `cuda` extra this installs only NVRTC, which is an eighth of its size.
async fn install(wheel: &Path, venv: &Path) {
    run_client(Command::new("python3").args(["-m", "venv"]).arg(venv)).await;
    let pip = async |args: &[&str]| {
        run_client(Command::new(venv.join("bin/python")).args(["-m", "pip"]).args(args)).await
    };
    let report = pip(&["install", "--no-index", "--report", "-", wheel.to_str().unwrap()]).await;

    let extra = fs::read_to_string(root().join("packaging/cuda-requirements.txt")).unwrap();
    let extra: Vec<_> = extra.lines().filter(|line| line.starts_with("nvidia-")).collect();
    for requirement in &extra {
        assert_contains(&report, &format!(r#""{requirement}; extra == \"cuda\"""#));
    }
    pip(&["install", extra.iter().find(|line| line.contains("nvrtc")).unwrap()]).await;
}
