//! `baton serve --model-repository`.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs};

use baton_testkit::torch;
use baton_tests::http::{COMPLETIONS, refusal};
use baton_tests::models::tiny;
use baton_tests::{Process, Server, assert_contains, baton, root, run_client};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Step::{End, Middle, Start};
use super::{add, affine, answer, assert_refused, repository_flags};

fn serve(flags: &str) -> Command {
    baton(format!("serve --port 0 --grpc-port 0 {flags}").split_whitespace())
}

#[tokio::test]
async fn triton_clients_get_what_eager_pytorch_gives() {
    // With no --libtorch, the server asks the Python on PATH.
    let path = format!("{}:{}", torch::programs().display(), env::var("PATH").unwrap());
    let mut command = serve("--model-repository");
    command.arg(torch::repository("models")).env("PATH", path);
    let mut server = Server::ready(Process::spawn(&mut command)).await;

    let mut python = Command::new(torch::programs().join("python3"));
    python.arg("-B").arg(root().join("tests/it/tensors/against_eager.py"));
    python.args([server.http.address, server.grpc.address].map(|address| address.to_string()));
    python.arg(server.process.id().to_string());
    python.env("PYTHONPATH", root().join("tools/models")).env("no_proxy", "127.0.0.1");
    assert_contains(&run_client(&mut python).await, "\nOK");

    let metric = async |series| server.http.metric(series).await;
    assert_eq!(metric(r#"baton_repository_crashes_total{model_name="accumulator"}"#).await, 2.0);
    assert_eq!(metric("baton_requests_in_flight").await, 0.0);
    assert_eq!(metric("baton_repository_sequences").await, 0.0);
    server.process.signal("TERM");
    assert!(server.process.wait().await.success());
}

#[tokio::test]
async fn a_repository_is_served_beside_a_language_model() {
    let server =
        Server::serve(tiny(), &format!("{} --served-model-name tiny", repository_flags())).await;
    assert_eq!(answer(affine(&server, 3.0)).await, Ok(3.0));
    // A request that names no model still means the language model.
    let text =
        server.http.complete(&json!({"prompt": "a", "max_tokens": 4, "temperature": 0})).await;
    let input = json!({"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]});
    let body = json!({"inputs": [input], "parameters": {"max_tokens": 4, "temperature": 0}});
    let reply = server.http.call("/v2/models/tiny/infer", &body).await;
    assert_eq!(reply["outputs"][0]["data"], json!([format!("a{text}")]));

    let index = server.http.call("/v2/repository/index", &json!({"ready": true})).await;
    let names = Value::from_iter(index.as_array().unwrap().iter().map(|it| it["name"].clone()));
    assert_eq!(names, json!(["tiny", "accumulator", "accumulator_oldest", "affine", "lookup"]));
    let unknown = server.http.post("/v2/models/afine/infer").json(&body);
    assert_refused(answer(unknown).await, 404, r#"["tiny", "accumulator", "#);
    let as_text = server.http.post(COMPLETIONS).json(&json!({"model": "affine", "prompt": "a"}));
    let (status, error) = refusal(as_text).await;
    assert_eq!(status, 400);
    assert_contains(error["message"].as_str().unwrap(), "/v2/models/affine/infer");
    let mut status = baton(["status", "--url", &server.grpc.address.to_string()]);
    assert_contains(&run_client(&mut status).await, "tiny,accumulator,accumulator_oldest,affine");

    let page = server.http.metrics().await;
    assert_contains(
        &page,
        r#"baton_requests_total{model="affine",model_name="affine",outcome="ok"} 1"#,
    );
    let manual = fs::read_to_string(root().join("docs/reference/metrics.md")).unwrap();
    for line in page.lines().filter(|line| line.starts_with("baton_repository_")) {
        assert_contains(&manual, line.split_inclusive('{').next().unwrap());
    }
}

#[tokio::test]
async fn a_sequence_belongs_to_its_tenant() {
    let folder = TempDir::new().unwrap();
    let (file, [ann, bob]) =
        (folder.path().join("keys.json"), ["the-key-of-ann", "the-key-of-bob"]);
    let keys = json!({"keys": [{"name": "ann", "key": ann}, {"name": "bob", "key": bob}]});
    fs::write(&file, keys.to_string()).unwrap();
    let mut command = serve(&repository_flags());
    let server = Server::ready(Process::spawn(command.arg("--api-keys-file").arg(file))).await;

    assert_refused(answer(affine(&server, 1.0)).await, 401, "needs an API key");
    let add = |key, step, x| answer(add(&server, 7, step, x).bearer_auth(key));
    assert_eq!(add(ann, Start, 1.0).await, Ok(1.0));
    assert_refused(add(bob, Middle, 1.0).await, 400, "must specify the START flag");
    assert_eq!(add(bob, Start, 10.0).await, Ok(10.0));
    assert_eq!(add(ann, End, 2.0).await, Ok(3.0));
    assert_eq!(add(bob, End, 20.0).await, Ok(30.0));
}

/// A repository whose `affine` waits for a second row before it runs a batch.
fn patient_repository() -> TempDir {
    let (folder, source) = (TempDir::new().unwrap(), torch::repository("models").join("affine"));
    let model = folder.path().join("affine");
    fs::create_dir(&model).unwrap();
    symlink(source.join("1"), model.join("1")).unwrap();
    let config = fs::read_to_string(source.join("config.pbtxt")).unwrap();
    let patient = "preferred_batch_size: 2 max_queue_delay_microseconds: 600000000";
    let config = config.replace("max_queue_delay_microseconds: 5000", patient);
    fs::write(model.join("config.pbtxt"), config).unwrap();
    folder
}

#[tokio::test]
async fn a_waiting_request_holds_its_tenants_place_until_it_is_abandoned_or_the_server_stops() {
    let (repository, temporary) = (patient_repository(), TempDir::new().unwrap());
    let (file, key) = (repository.path().join("keys.json"), "the-key-of-ann");
    let keys = json!({"keys": [{"name": "ann", "key": key, "max_concurrent_requests": 1}]});
    fs::write(&file, keys.to_string()).unwrap();
    let mut command = serve("--drain-timeout 100ms --model-repository");
    command.arg(repository.path()).arg("--libtorch").arg(torch::libtorch());
    command.arg("--api-keys-file").arg(file).env("TMPDIR", temporary.path());
    let mut server = Server::ready(Process::spawn(&mut command)).await;
    let send = || answer(affine(&server, 1.0).bearer_auth(key));

    let abandoned = tokio::spawn(send());
    server.wait_for_metric("baton_repository_requests_pending", 1.0).await;
    assert_refused(send().await, 429, "limit");
    abandoned.abort();
    server.wait_for_metric("baton_repository_requests_pending", 0.0).await;

    let last = tokio::spawn(send());
    server.wait_for_metric("baton_repository_requests_pending", 1.0).await;
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 1, "the unpacked package");
    server.process.signal("TERM");
    assert_eq!(last.await.unwrap().unwrap_err().0, 503);
    assert!(server.process.wait().await.success());
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}

#[tokio::test]
async fn a_start_that_cannot_work_says_why() {
    let (tiny, flags) = (tiny(), repository_flags());
    for (flags, want) in [
        (String::new(), "<MODEL>"),
        (flags.replace("pt2/models", "pt2/refused"), "proxy executor"),
        (format!("{} {flags} --served-model-name affine", tiny.display()), "--served-model-name"),
    ] {
        let mut process = Process::spawn(&mut serve(&flags));
        assert!(!process.wait().await.success());
        assert_contains(&process.log(), want);
    }
}
