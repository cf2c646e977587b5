//! `baton chat` through a pipe and in a terminal.

use std::process::{Command, Output, Stdio};

use baton_proto::v1::session_turn::Input;
use baton_proto::v1::{GetSessionRequest, SessionTurn};
use baton_tests::models::smol;
use baton_tests::{PATIENCE, Server, assert_contains, baton, root, run_client};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

fn chat(server: &Server, flags: &str) -> Command {
    let mut command = baton(["chat", "--url", &server.name(), "--temperature", "0"]);
    command.args(flags.split_whitespace());
    command
}

async fn piped(command: Command, input: &str) -> Output {
    let mut command = tokio::process::Command::from(command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    timeout(PATIENCE, child.wait_with_output()).await.unwrap().unwrap()
}

/// What each turn of the session added, as `role: content`.
async fn sent(server: &Server, session_id: &str) -> Vec<String> {
    let request = GetSessionRequest { session_id: session_id.into(), first_turn: 0 };
    let turns = server.grpc.sessions().get_session(request).await.unwrap().into_inner().turns;
    let messages = turns.into_iter().flat_map(|SessionTurn { input, .. }| match input {
        Some(Input::Chat(chat)) => chat.messages,
        other => panic!("{other:?} is no chat"),
    });
    messages.map(|message| format!("{}: {}", message.role, message.content)).collect()
}

#[tokio::test]
async fn a_chat_works_through_a_pipe_and_in_a_terminal() {
    let server = Server::serve(smol(), "").await;

    let asked = piped(chat(&server, ""), "\nWhat is the capital of France?").await;
    assert_eq!(String::from_utf8_lossy(&asked.stdout), "The capital of France is Paris.\n");
    assert!(asked.status.success() && asked.stderr.is_empty(), "{asked:?}");

    let flags = "--session kept --system-prompt Rhyme --max-tokens 1";
    for input in ["a\n/reset\nb\n/exit\nc\n", "d\n"] {
        assert!(piped(chat(&server, flags), input).await.status.success());
    }
    assert_eq!(sent(&server, "kept").await, ["system: Rhyme", "user: b", "user: d"]);

    let refused = piped(chat(&server, "--model absent"), "a\n").await;
    assert!(!refused.status.success());
    assert_contains(&String::from_utf8_lossy(&refused.stderr), "\"absent\" is not served");

    let typed = chat(&server, "--session typed");
    let mut python = Command::new("python3");
    python.arg(root().join("tests/it/terminal_chat.py"));
    run_client(python.arg(typed.get_program()).args(typed.get_args())).await;
    assert_eq!(sent(&server, "typed").await, ["user: What is the capital of France?"]);
    server.wait_until_idle().await;
}
