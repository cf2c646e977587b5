//! Who may act on other callers and on the workers.

use baton_net::Dialer;
use baton_proto::v1::debug_client::DebugClient;
use baton_proto::v1::sessions_client::SessionsClient;
use baton_proto::v1::{self, CancelRequestRequest, DrainWorkerRequest, ListRequestsRequest};
use baton_tests::grpc::greedy;
use baton_tests::models::tiny;
use baton_tests::{Cluster, Process, assert_contains, baton, eventually, run_client};
use reqwest::Method;
use serde_json::json;
use tempfile::TempDir;
use tonic::Code;

use super::settings::refusal;
use super::{Node, secret, showing, tls_flags, write_keys};
use crate::certificates::make_authority;

/// An admin's calls name nothing, and so change nothing.
async fn is_admin(node: &Node, caller: &Dialer) -> bool {
    let mut debug = DebugClient::new(node.channel(caller));
    let errors = [
        debug.list_requests(ListRequestsRequest::default()).await.err(),
        debug.cancel_request(CancelRequestRequest::default()).await.err(),
        debug.drain_worker(DrainWorkerRequest::default()).await.err(),
    ];
    match errors.map(|error| error.map_or(Code::Ok, |error| error.code())) {
        [Code::Ok, Code::InvalidArgument, Code::InvalidArgument] => true,
        [Code::PermissionDenied, Code::PermissionDenied, Code::PermissionDenied] => false,
        codes => panic!("{codes:?}"),
    }
}

#[tokio::test]
async fn only_an_admin_key_lists_cancels_and_drains_unless_the_server_is_local_and_has_no_keys() {
    let plain = format!("--api-key {}", secret("plain"));
    let admin = format!("--admin-key {}", secret("admin"));
    for (flags, callers) in [
        (String::new(), &[("unknown", true)][..]),
        ("--host 0.0.0.0".to_owned(), &[("unknown", false)]),
        (plain.clone(), &[("plain", false)]),
        (admin.clone(), &[("unknown", false), ("admin", true)]),
        (format!("{plain} {admin}"), &[("plain", false), ("admin", true)]),
    ] {
        let node = Node::serve(&flags, &Dialer::default()).await;
        for &(key, want) in callers {
            let caller = showing(&Dialer::default(), key);
            assert_eq!(is_admin(&node, &caller).await, want, "{key} with {flags}");
            node.generate(&caller, greedy("abc", 1)).await.unwrap();
            let mut status = baton(["status", "--url", &node.grpc.to_string()]);
            let table = run_client(status.env("BATON_API_KEY", secret(key))).await;
            assert_contains(&table, "1 of 1 workers ready");
        }
    }
}

#[tokio::test]
async fn one_tenants_forks_leave_room_for_another_and_an_admin_sees_and_frees_them() {
    let (folder, nobody) = (TempDir::new().unwrap(), Dialer::default());
    let keys = write_keys(&folder, json!([{"name": "greedy"}, {"name": "modest"}]));
    let flags = format!("{keys} --admin-key {} --session-budget 8000", secret("admin"));
    let node = Node::serve(&flags, &nobody).await;
    let channel = |name| node.channel(&showing(&nobody, name));
    let open = async |name| {
        let request = v1::OpenSessionRequest { session_id: "s".into() };
        SessionsClient::new(channel(name)).open_session(request).await.unwrap();
    };
    open("greedy").await;
    let refusal = loop {
        let fork = v1::ForkSessionRequest { session_id: "s".into(), ..Default::default() };
        if let Err(refusal) = SessionsClient::new(channel("greedy")).fork_session(fork).await {
            break refusal;
        }
    };
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    open("modest").await;
    let turn = v1::GenerateRequest { session_id: "s".into(), ..greedy("abc", 3) };
    node.generate(&showing(&nobody, "modest"), turn).await.unwrap();

    let mut admin = DebugClient::new(channel("admin"));
    let before =
        admin.describe_sessions(v1::DescribeSessionsRequest {}).await.unwrap().into_inner();
    let [most, least] = &before.tenants[..] else { panic!("{before:?}") };
    assert_eq!((&*most.tenant, most.sessions, before.budget_bytes), ("greedy", 13, 8000));
    assert_eq!(before.used_bytes, most.stored_bytes + least.stored_bytes);
    let close = v1::CloseTenantSessionsRequest { tenant: "greedy".into() };
    let denied = DebugClient::new(channel("modest")).close_tenant_sessions(close.clone()).await;
    assert_eq!(denied.unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(admin.close_tenant_sessions(close).await.unwrap().into_inner().closed, 13);
    let line = format!("\nbaton_sessions_used_bytes {}\n", least.stored_bytes);
    eventually(&line, async || {
        let metrics = node.request(&nobody, Method::GET, "/metrics").send().await.unwrap();
        metrics.text().await.unwrap().contains(&line).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_worker_beyond_loopback_needs_a_token_or_mutual_tls() {
    let (cluster, folder) = (Cluster::start().await, TempDir::new().unwrap());
    let ours = make_authority(&folder, "ours");
    let tls = tls_flags(&ours, &ours);
    let worker = |flags: &str| {
        let flags = format!("--host 0.0.0.0 --advertise-host 127.0.0.1 {flags}");
        cluster.worker_command(tiny(), &flags)
    };
    for flags in ["", "--api-key k", &format!("{tls} --no-tls-client-auth")] {
        let log = refusal(&mut worker(flags)).await;
        assert!(log.contains("--no-cluster-token") && !log.contains("listening"), "{log}");
    }
    for flags in ["--cluster-token t", "--no-cluster-token", &tls] {
        Node::listening(Process::spawn(&mut worker(flags))).await;
    }
}
