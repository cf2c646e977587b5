use std::fs;
use std::os::unix::fs::symlink;

use baton_repository::{ErrorKind, Model, Options, Repository};
use baton_testkit::{eventually, torch};
use rustix::process::{Signal, getuid};

use crate::harness::*;

async fn crash(model: &Model) {
    let before = model.statistics().crashes;
    signal(model, Signal::KILL);
    eventually("the crash is noticed", async || {
        (model.statistics().crashes > before).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_crash_ends_its_sequences_and_no_other_model() {
    let (model, other) = tokio::join!(serve("accumulator", &[]), serve("accumulator", &[]));
    for (model, id) in [(&model, 1), (&model, 2), (&other, 1)] {
        assert_sum(model.infer(step(id, "start", 1.0)).await, 1.0);
    }
    signal(&model, Signal::STOP);
    let in_hand = [model.infer(step(1, "", 1.0)), model.infer(step(1, "", 1.0))];
    crash(&model).await;
    for request in in_hand.into_iter().chain([model.infer(step(2, "", 1.0))]) {
        assert_fails(request.await, ErrorKind::SequenceLost, "the model's process crashed");
    }
    assert_sum(other.infer(step(1, "", 1.0)).await, 2.0);
    assert_sum(model.infer(step(1, "start", 5.0)).await, 5.0);
    assert_sum(model.infer(step(1, "", 1.0)).await, 6.0);
}

#[tokio::test]
async fn a_crash_leaves_no_registration_with_openmp() {
    let model = serve("accumulator", &[]).await;
    assert_sum(model.infer(step(1, "start", 1.0)).await, 1.0);
    let (pid, user) = (children(model.name())[0].as_raw_pid(), getuid().as_raw());
    let registration = format!("/dev/shm/__KMP_REGISTERED_LIB_{pid}_{user}");
    assert!(fs::exists(&registration).unwrap());
    crash(&model).await;
    assert!(!fs::exists(&registration).unwrap());
}

#[tokio::test]
async fn a_cancelled_request_ends_its_sequence() {
    let model = serve("accumulator", &[]).await;
    assert_sum(model.infer(step(1, "start", 1.0)).await, 1.0);
    signal(&model, Signal::STOP);
    let (cancelled, next) = (model.infer(step(1, "", 1.0)), model.infer(step(1, "", 1.0)));
    drop(cancelled);
    signal(&model, Signal::CONT);
    assert_fails(next.await, ErrorKind::SequenceLost, "cancelled");
}

#[tokio::test]
async fn a_restart_runs_the_package_that_was_loaded() {
    let folder = Folder::new("lookup", &[]);
    let model = folder.serve().await;
    fs::remove_file(folder.path("1/model.pt2")).unwrap();
    crash(&model).await;
    assert_eq!(model.infer(lookup(&[3])).await.unwrap().outputs[0].1, looked_up(&[3]));
}

#[tokio::test]
async fn a_model_that_cannot_start_again_says_so_until_it_can() {
    // A link would be resolved at the start, so this is a copy, whose neighbours are links.
    let (folder, libraries) = (Folder::new("lookup", &[]), tempfile::tempdir().unwrap());
    for entry in fs::read_dir(torch::libtorch()).unwrap().map(Result::unwrap) {
        symlink(entry.path(), libraries.path().join(entry.file_name())).unwrap();
    }
    let libtorch = libraries.path().join("libtorch.so");
    let install = || fs::copy(torch::libtorch().join("libtorch.so"), &libtorch).unwrap();
    fs::remove_file(&libtorch).unwrap();
    install();
    let options = Options { libtorch: Some(libraries.path().into()), ..folder.options() };
    let repository = Repository::load(options).await.unwrap();
    let model = &repository.models()[0];

    fs::remove_file(&libtorch).unwrap();
    crash(model).await;
    assert_fails(
        model.infer(lookup(&[3])).await,
        ErrorKind::Unavailable,
        "cannot start: cannot load",
    );
    assert!(!model.is_ready());
    install();
    eventually("it is ready", async || model.is_ready().then_some(())).await;
    assert_eq!(model.infer(lookup(&[3])).await.unwrap().outputs[0].1, looked_up(&[3]));
}

#[tokio::test]
async fn dropping_a_model_ends_its_process() {
    let folder = Folder::new("affine", &[]);
    let model = folder.serve().await;
    signal(&model, Signal::STOP);
    drop(model);
    eventually("it has gone", async || children(&folder.name).is_empty().then_some(())).await;
}

#[tokio::test]
async fn closing_a_repository_answers_its_requests_and_removes_its_files() {
    let folder = Folder::new("lookup", &[NO_HURRY]);
    let repository = Repository::load(folder.options()).await.unwrap();
    let model = &repository.models()[0];
    let maps = format!("/proc/{}/maps", children(&folder.name)[0].as_raw_nonzero());
    let maps = fs::read_to_string(maps).unwrap();
    let library = maps.split_whitespace().find(|it| it.contains("/baton-pt2-")).unwrap();
    let waiting = model.infer(lookup(&[3]));
    assert!(fs::exists(library).unwrap());

    repository.close();
    assert!(!fs::exists(library).unwrap() && !model.is_ready());
    for request in [waiting, model.infer(lookup(&[3]))] {
        assert_fails(request.await, ErrorKind::Unavailable, "the server is stopping");
    }
}
