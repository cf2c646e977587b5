//! The flags: vLLM's spellings, mistakes, and certificates that change.

use std::fs;
use std::process::Command;

use baton_net::Dialer;
use baton_tests::grpc::greedy;
use baton_tests::models::tiny;
use baton_tests::{Process, assert_contains, baton, eventually, run_client};
use reqwest::Method;
use serde_json::json;
use tempfile::TempDir;

use super::{Node, SECRET, over_tls, secret, showing, tls_flags, write_keys};
use crate::certificates::make_authority;

/// What a command says that has to fail.
pub async fn refusal(command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    assert!(!process.wait().await.success());
    assert!(!process.log().contains(SECRET));
    process.log()
}

pub fn serve(flags: &str) -> Command {
    let mut command = baton(["serve", "--device", "cpu", "--port", "0", "--grpc-port", "0"]);
    command.arg(tiny()).args(flags.split_whitespace());
    command
}

#[tokio::test]
async fn vllms_flags_secure_a_server_whose_certificate_is_renewed_while_it_runs() {
    let folder = TempDir::new().unwrap();
    let (ours, callers) = (make_authority(&folder, "ours"), make_authority(&folder, "callers"));
    let tls =
        format!("--ssl-certfile {ours}.crt --ssl_keyfile {ours}.key --ssl-ca-certs {callers}.pem");
    let (one, two, probe) = (secret("one"), secret("two"), over_tls(&ours, None));
    let models =
        async |node: &Node, caller: &Dialer| node.status(caller, Method::GET, "/v1/models").await;

    let mutual =
        Process::spawn(serve(&format!("{tls} --ssl-cert-reqs 2")).env("VLLM_API_KEY", &one));
    let (mutual, certified) = (Node::listening(mutual).await, over_tls(&ours, Some(&callers)));
    assert_eq!(models(&mutual, &showing(&certified, "one")).await, Some(200));
    assert_eq!(models(&mutual, &showing(&probe, "one")).await, Some(401));
    assert_eq!(models(&mutual, &certified).await, Some(401));

    let flags = format!("{tls} --enable-ssl-refresh --api-key {one} {two}");
    let mut node = Node::serve(&flags, &probe).await;
    for (key, want) in [("one", 200), ("two", 200), ("three", 401)] {
        assert_eq!(models(&node, &showing(&probe, key)).await, Some(want));
    }
    let mut chat = baton(["chat", "--url", &format!("https://{}", node.grpc), "--api-key", &two]);
    run_client(chat.args(["--tls-ca", &format!("{ours}.pem")])).await;

    let renewed = make_authority(&folder, "renewed");
    fs::copy(format!("{renewed}.crt"), format!("{ours}.crt")).unwrap();
    assert_contains(&node.process.wait_for_line("does not go with").await, "keeping the TLS");
    assert_eq!(models(&node, &showing(&probe, "one")).await, Some(200));
    fs::copy(format!("{renewed}.key"), format!("{ours}.key")).unwrap();
    let caller = showing(&over_tls(&renewed, None), "one");
    eventually("the new certificate is served", async || models(&node, &caller).await).await;
    node.generate(&caller, greedy("abc", 1)).await.unwrap();
}

#[tokio::test]
async fn a_mistake_stops_the_start_and_no_secret_is_shown() {
    let folder = TempDir::new().unwrap();
    let (ours, other) = (make_authority(&folder, "ours"), make_authority(&folder, "other"));
    let text = folder.path().join("text").display().to_string();
    fs::write(&text, format!("-----BEGIN {SECRET}\n")).unwrap();
    let own = format!("--tls-cert {ours}.crt --tls-key {ours}.key");
    for (flags, cause) in [
        ("--api-key=".to_owned(), "invalid --api-key"),
        (format!("--api-key {SECRET}é"), "invalid --api-key"),
        (format!("--admin-key {SECRET}é"), "invalid --admin-key"),
        (format!("--api-keys-file {text}"), "not JSON"),
        (format!("--api-keys-file {text}-absent"), "No such file"),
        (format!("--tls-cert {ours}.crt"), "--tls-key"),
        (format!("--tls-ca {ours}.pem"), "only with --tls-cert"),
        (format!("--tls-cert {text} --tls-key {ours}.key"), "no PEM certificate"),
        (format!("--tls-cert {ours}.crt --tls-key {text}"), "no unencrypted PEM private key"),
        (format!("--tls-cert {ours}.crt --tls-key {other}.key"), "does not go with"),
        (format!("{own} --tls-ca {text}"), "no PEM certificate"),
        (format!("{own} --ssl-cert-reqs 2"), "needs --ssl-ca-certs"),
    ] {
        assert_contains(&refusal(&mut serve(&flags)).await, cause);
    }
    let mut plain = baton(["status", "--url", "http://127.0.0.1:0", "--tls-ca", &text]);
    assert_contains(&refusal(&mut plain).await, "plain http beside TLS flags");

    for command in ["serve", "worker", "gateway", "chat", "status"] {
        let variables = [
            "BATON_API_KEY",
            "BATON_ADMIN_KEY",
            "BATON_CLUSTER_TOKEN",
            "BATON_OTHER_CLUSTER_TOKEN",
        ];
        let mut help = baton([command, "--help"]);
        let help = run_client(help.envs(variables.map(|name| (name, SECRET)))).await;
        assert!(help.contains("--tls-ca") && !help.contains(SECRET), "{help}");
    }
}

#[tokio::test]
async fn a_port_that_is_open_beyond_loopback_is_warned_of() {
    for (flags, warns) in [
        ("--host 0.0.0.0", true),
        ("--host 0.0.0.0 --admin-key k", true),
        ("--host 0.0.0.0 --api-key k", false),
        ("", false),
    ] {
        let mut node = Node::listening(Process::spawn(&mut serve(flags))).await;
        node.wait_until_ready(&Dialer::default()).await;
        assert_eq!(node.process.log().contains("anyone who can reach"), warns, "{flags}");
    }
}

#[tokio::test]
async fn files_that_windows_saved_are_read_and_a_slip_in_an_edit_still_revokes() {
    let folder = TempDir::new().unwrap();
    let ours = make_authority(&folder, "ours");
    let caller = |name| showing(&over_tls(&ours, Some(&ours)), name);
    let keys = write_keys(&folder, json!([{"name": "a"}, {"name": "b"}, {"name": "c"}]));
    for file in folder.path().read_dir().unwrap().map(|file| file.unwrap().path()) {
        let text = format!("\u{feff}{}", fs::read_to_string(&file).unwrap().replace('\n', "\r\n"));
        fs::write(file, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    }
    let node = Node::serve(&format!("{} {keys}", tls_flags(&ours, &ours)), &caller("a")).await;
    let models = async |name| node.status(&caller(name), Method::GET, "/v1/models").await;

    let [a, b] = ["a", "b"].map(|name| json!({"name": name, "key": secret(name)}));
    for (revoked, text) in [
        ("c", format!("\u{feff}{{\"keys\": [{a}, {b}]}}\r\n")),
        ("b", format!("{{\"keys\": [{a},]}}")),
    ] {
        assert_eq!(models(revoked).await, Some(200));
        fs::write(folder.path().join("keys.json"), text).unwrap();
        eventually("the key is revoked", async || models(revoked).await.filter(|&it| it == 401))
            .await;
        assert_eq!(models("a").await, Some(200));
    }
}
