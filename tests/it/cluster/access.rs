//! Reaching etcd: several endpoints, TLS and passwords.

use std::process::Command;

use baton_proto::v1::OpenSessionRequest;
use baton_tests::models::tiny;
use baton_tests::{Cluster, EtcdServer, Flow, Port, Process, Proxy, Server, assert_contains};
use tempfile::TempDir;

use super::{check_serves, wait_for_members};
use crate::certificates::{SERVER_NAME, make_authority};

const PASSWORD: &str = "correct-horse-battery";

/// What a process says that has to refuse to start.
async fn refusal(mut command: Command) -> String {
    let mut process = Process::spawn(&mut command);
    assert!(!process.wait().await.success());
    process.log()
}

#[tokio::test]
async fn a_cluster_forms_past_a_dead_endpoint_and_moves_on_from_one_that_falls_silent() {
    let (cluster, dead) = (Cluster::start().await, Port::reserve());
    let first = Proxy::to(cluster.etcd.address()).await;
    let second = Proxy::to(cluster.etcd.address()).await;
    second.set(Flow::Cut);
    let flags = format!("--etcd-endpoints {},{},{}", dead.address(), first.url(), second.url());
    let (a, gateway) = tokio::join!(cluster.worker(tiny(), &flags), cluster.gateway(1, &flags));
    check_serves(&gateway).await;

    first.set(Flow::Stalled);
    second.set(Flow::Open);
    cluster.etcd.ctl("del --prefix /baton/default/members/").await;
    let b = cluster.worker(tiny(), &flags).await;
    wait_for_members(&gateway, &[&a, &b]).await;
}

#[tokio::test]
async fn etcd_over_tls_is_checked_and_shown_a_certificate() {
    let folder = TempDir::new().unwrap();
    let (ours, other) = (make_authority(&folder, "ours"), make_authority(&folder, "other"));
    let flags = format!(
        "--cert-file {ours}.crt --key-file {ours}.key --trusted-ca-file {ours}.pem \
         --client-cert-auth"
    );
    let cluster = Cluster { etcd: EtcdServer::start_with(&flags).await };
    let tls = |ca: &str, certificate: &str, key: &str| {
        format!("--etcd-ca {ca}.pem --etcd-cert {certificate}.crt --etcd-key {key}.key")
    };
    let _worker = cluster.worker(tiny(), &tls(&ours, &ours, &ours)).await;
    let named = |name| format!("{} --etcd-server-name {name}", tls(&ours, &ours, &ours));
    let gateway = cluster.gateway(1, &named(SERVER_NAME)).await;
    check_serves(&gateway).await;
    // A write reads etcd's quota, over a connection of its own.
    gateway.grpc.sessions().open_session(OpenSessionRequest::default()).await.unwrap();
    assert!(!gateway.process.log().contains("etcd's quota"));

    for (flags, cause) in [
        (tls(&other, &ours, &ours), "invalid peer certificate"),
        (named("other.test"), "not valid for name"),
        (format!("--etcd-ca {ours}.pem"), "etcd is unavailable"),
    ] {
        let mut gateway = cluster.gateway(0, &flags).await;
        gateway.process.wait_for_line(cause).await;
        assert!(!gateway.is_ready().await);
    }
    for (flags, cause) in [
        (tls(&ours, &ours, &other), "TLS settings"),
        (tls(&format!("{ours}-absent"), &ours, &ours), "cannot read --etcd-ca"),
        (format!("--etcd-cert {ours}.crt"), "--etcd-key"),
    ] {
        assert_contains(&refusal(cluster.command("gateway", &flags)).await, cause);
    }
}

#[tokio::test]
async fn a_password_outlasts_a_restart_of_etcd_and_is_never_shown() {
    let mut cluster = Cluster { etcd: EtcdServer::start_with("--bcrypt-cost 4").await };
    cluster.etcd.require_password("baton", PASSWORD, "/baton/default/").await;
    let flags = format!("--etcd-user baton --etcd-password {PASSWORD} --log-level trace");
    let (a, gateway) = tokio::join!(cluster.worker(tiny(), &flags), cluster.gateway(1, &flags));
    check_serves(&gateway).await;

    cluster.etcd.restart().await;
    let b = cluster.worker(tiny(), &flags).await;
    wait_for_members(&gateway, &[&a, &b]).await;

    let wrong = format!("--etcd-user baton --etcd-password {PASSWORD}-staple");
    let mut shown = refusal(cluster.worker_command(tiny(), &wrong)).await;
    assert_contains(&shown, "invalid user ID or password");
    assert_contains(&refusal(cluster.command("gateway", "")).await, "--etcd-user");
    let mut help = cluster.command("gateway", "--help");
    shown += &baton_tests::run_client(help.env("BATON_ETCD_PASSWORD", PASSWORD)).await;
    shown.extend([&a, &b, &gateway].map(|server: &Server| server.process.log()));
    assert!(!shown.contains(PASSWORD));
}
