//! The file that `baton serve` keeps its sessions in.

use std::fs;
use std::path::Path;

use baton_proto::v1::OpenSessionRequest;
use baton_tests::grpc::greedy;
use baton_tests::models::tiny;
use baton_tests::{Port, Process, Server, assert_contains, baton};
use tempfile::TempDir;
use tonic::Code;

use super::{SESSION, get, named, open, settled_turns};

async fn serve(state_home: &Path, grpc_port: u16) -> Server {
    let mut command = baton(["serve", "--device", "cpu", "--port", "0", "--grpc-port"]);
    command.arg(grpc_port.to_string()).arg(tiny()).env("XDG_STATE_HOME", state_home);
    Server::ready(Process::spawn(&mut command)).await
}

#[tokio::test]
async fn sessions_outlive_a_kill_and_each_server_has_a_file_of_its_own() {
    let (home, port) = (TempDir::new().unwrap(), Port::reserve());
    let (home, port) = (home.path(), port.address().port());
    let (first, fixed) = tokio::join!(serve(home, 0), serve(home, port));
    let second = serve(home, 0).await;
    for (server, id) in [(&first, SESSION), (&second, SESSION), (&fixed, "fixed")] {
        open(server, id).await;
    }
    let answer = first.grpc.generate(named("one", 3)).await.unwrap();
    drop((first, fixed));

    let (restarted, fixed) = tokio::join!(serve(home, 0), serve(home, port));
    assert_eq!(settled_turns(&restarted).await, ["one"]);
    assert_eq!(restarted.grpc.generate(named("one", 3)).await.unwrap(), answer);
    assert_eq!(get(&fixed, "fixed").await.unwrap().turn_count, 0);
    assert_eq!(get(&fixed, SESSION).await.unwrap_err().code(), Code::NotFound);
    second.grpc.generate(named("one", 3)).await.unwrap();
    let (resumed, unbroken) = tokio::join!(
        restarted.grpc.generate(named("two", 8)),
        second.grpc.generate(named("two", 8))
    );
    assert_eq!(resumed.unwrap().token_ids, unbroken.unwrap().token_ids);
    assert_eq!(home.join("baton").read_dir().unwrap().count(), 3);
}

#[tokio::test]
async fn without_a_folder_serving_goes_on_and_sessions_say_why_until_there_is_one() {
    let folder = TempDir::new().unwrap();
    let home = folder.path().join("in-the-way");
    fs::write(&home, "").unwrap();
    let server = serve(&home, 0).await;
    server.grpc.generate(greedy("abc", 1)).await.unwrap();
    let error =
        server.grpc.sessions().open_session(OpenSessionRequest::default()).await.unwrap_err();
    assert_eq!(error.code(), Code::Unavailable);
    for fragment in ["in-the-way/baton/sessions-0.redb", "Not a directory", "--session-store"] {
        assert_contains(error.message(), fragment);
    }
    fs::remove_file(home).unwrap();
    open(&server, SESSION).await;
}
