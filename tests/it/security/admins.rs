//! Who may act on other callers and on the workers.

use baton_net::Dialer;
use baton_proto::v1::debug_client::DebugClient;
use baton_proto::v1::{CancelRequestRequest, DrainWorkerRequest, ListRequestsRequest};
use baton_tests::grpc::greedy;
use baton_tests::models::tiny;
use baton_tests::{Cluster, Process, assert_contains, baton, run_client};
use tempfile::TempDir;
use tonic::Code;

use super::settings::refusal;
use super::{Node, secret, showing, tls_flags};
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
