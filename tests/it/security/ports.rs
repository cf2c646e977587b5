//! Every method of every port, tried by callers who each lack one thing.

use std::collections::BTreeSet;
use std::process::Command;

use baton_net::Dialer;
use baton_tests::grpc::greedy;
use baton_tests::models::tiny;
use baton_tests::source::{declared, http_routes};
use baton_tests::{Cluster, Process, assert_contains, baton, eventually, run_client};
use futures::stream;
use reqwest::Method;
use serde_json::json;
use tempfile::TempDir;
use tonic::client::Grpc;
use tonic::{Code, Request};
use tonic_prost::ProstCodec;

use super::{Node, over_tls, secret, showing, tls_flags, write_keys};
use crate::certificates::{SERVER_NAME, make_authority};
use crate::tensors::{self, affine_body, repository_flags};

/// Whatever does not start with one of these has to be closed.
const OPEN: &[&str] = &[
    "/health",
    "/ready",
    "/metrics",
    "/v2/health/",
    "/grpc.health.v1.Health/",
    "/grpc.reflection.",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Admitted,
    Unauthenticated,
    Forbidden,
    NoConnection,
}

use Outcome::{Admitted, Forbidden, NoConnection, Unauthenticated};

/// The paths of the methods that the port's reflection lists.
async fn methods(node: &Node, ca: &str) -> BTreeSet<String> {
    let list = async |service: Option<&str>| {
        let mut grpcurl = Command::new("grpcurl");
        grpcurl.args(["-cacert", &format!("{ca}.pem"), &node.grpc.to_string(), "list"]);
        run_client(grpcurl.args(service).env("no_proxy", "127.0.0.1")).await
    };
    let mut paths = BTreeSet::new();
    for service in list(None).await.lines() {
        let path = |method: &str| format!("/{service}/{}", method.rsplit('.').next().unwrap());
        paths.extend(list(Some(service)).await.lines().map(path));
    }
    paths
}

/// The call has no message, so a method that is reached does nothing.
async fn call(node: &Node, caller: &Dialer, path: &str) -> Outcome {
    let mut grpc = Grpc::new(node.channel(caller));
    grpc.ready().await.unwrap();
    let (nothing, codec) = (Request::new(stream::empty()), ProstCodec::<(), ()>::default());
    let Err(status) = grpc.streaming(nothing, path.parse().unwrap(), codec).await else {
        return Admitted;
    };
    match status.code() {
        _ if std::error::Error::source(&status).is_some() => NoConnection,
        Code::Unauthenticated => Unauthenticated,
        Code::PermissionDenied => Forbidden,
        Code::Unimplemented => panic!("{path} is listed and not served"),
        _ => Admitted,
    }
}

/// `closed` is what `caller` gets at each path that is not open.
async fn check(
    node: &Node,
    methods: &BTreeSet<String>,
    caller: &Dialer,
    closed: fn(&str) -> Outcome,
) {
    let want = |path: &str| match closed(path) {
        Unauthenticated | Forbidden if OPEN.iter().any(|open| path.starts_with(open)) => Admitted,
        outcome => outcome,
    };
    for path in methods {
        assert_eq!(call(node, caller, path).await, want(path), "{path}");
    }
    for path in http_routes().iter().map(String::as_str).chain(["/a-future-route"]) {
        for method in [Method::GET, Method::POST] {
            let got = match node.status(caller, method, path).await {
                None => NoConnection,
                Some(401) => Unauthenticated,
                Some(_) => Admitted,
            };
            assert_eq!(got, want(path), "{path}");
        }
    }
}

#[tokio::test]
async fn a_wrong_or_missing_key_token_or_certificate_is_refused_on_every_port_and_method() {
    let (cluster, folder) = (Cluster::start().await, TempDir::new().unwrap());
    let (ours, other) = (make_authority(&folder, "ours"), make_authority(&folder, "other"));
    let keys = write_keys(&folder, json!([{"name": "user"}, {"name": "admin", "admin": true}]));
    let flags = format!(
        "{} {keys} --tls-server-name {SERVER_NAME} --cluster-token {} --other-cluster-token {} \
         --log-level debug,baton=trace",
        tls_flags(&ours, &ours),
        secret("token"),
        secret("next-token"),
    );
    // Ranks call each other, so a group that forms has used the token and TLS for that too.
    let rank = |rank| {
        let repository = if rank == 0 { repository_flags() } else { String::new() };
        let flags =
            format!("{flags} {repository} --data-parallel-size 2 --data-parallel-rank {rank}");
        Node::listening(Process::spawn(&mut cluster.worker_command(tiny(), &flags)))
    };
    let gateway = Node::listening(Process::spawn(&mut cluster.command("gateway", &flags)));
    let (mut gateway, mut worker, second) = tokio::join!(gateway, rank(0), rank(1));
    let (probe, certified) = (over_tls(&ours, None), over_tls(&ours, Some(&ours)));
    tokio::join!(gateway.wait_until_ready(&probe), worker.wait_until_ready(&probe));
    let answer = gateway.generate(&showing(&certified, "user"), greedy("abc", 3)).await;
    assert_eq!(answer.unwrap().token_ids.len(), 3);
    eventually("the repository has a link", async || {
        let infer =
            gateway.request(&showing(&certified, "user"), Method::POST, "/v2/models/affine/infer");
        (tensors::answer(infer.json(&affine_body(2.0))).await == Ok(2.0)).then_some(())
    })
    .await;

    let (of_gateway, of_worker) = (methods(&gateway, &ours).await, methods(&worker, &ours).await);
    for service in declared("proto/baton/v1", "\nservice ", ' ') {
        let prefix = format!("/baton.v1.{service}/");
        assert!(of_gateway.union(&of_worker).any(|path| path.starts_with(&prefix)), "{service}");
    }
    for (node, methods, right, misplaced) in
        [(&gateway, &of_gateway, "admin", "token"), (&worker, &of_worker, "token", "admin")]
    {
        check(node, methods, &showing(&certified, right), |_| Admitted).await;
        for caller in [
            certified.clone(),
            showing(&certified, "guess"),
            showing(&certified, misplaced),
            showing(&probe, right),
        ] {
            check(node, methods, &caller, |_| Unauthenticated).await;
        }
        for caller in [over_tls(&ours, Some(&other)), Dialer::default()] {
            check(node, methods, &showing(&caller, right), |_| NoConnection).await;
        }
    }
    let all_but_debug = |path: &str| if path.contains("Debug") { Forbidden } else { Admitted };
    check(&gateway, &of_gateway, &showing(&certified, "user"), all_but_debug).await;
    check(&worker, &of_worker, &showing(&certified, "next-token"), |_| Admitted).await;
    for (node, want) in [
        (&gateway, &["no_certificate", "no_key", "not_admin", "wrong_key"][..]),
        (&worker, &["no_certificate", "wrong_token"]),
    ] {
        let metrics = node.request(&probe, Method::GET, "/metrics").send().await.unwrap();
        let metrics = metrics.text().await.unwrap();
        let counted = metrics.lines().filter(|line| !line.ends_with(" 0")).filter_map(|line| {
            line.strip_prefix("baton_callers_refused_total{reason=\"")?.split('"').next()
        });
        assert_eq!(Vec::from_iter(BTreeSet::from_iter(counted)), want);
    }

    let status = |key: &str, flags: &str| {
        let mut status = baton(["status", "--url", &gateway.grpc.to_string()]);
        status.args(flags.split_whitespace()).env("BATON_API_KEY", secret(key));
        status
    };
    let tls = tls_flags(&ours, &ours);
    assert_contains(&run_client(&mut status("admin", &tls)).await, "of 2 workers ready");
    for (key, flags, cause) in [
        ("user", tls.clone(), "needs an admin key"),
        ("guess", tls.clone(), "the API key is wrong"),
        ("admin", format!("--tls-ca {ours}.pem"), "needs a client certificate"),
        ("admin", tls_flags(&other, &ours), "invalid peer certificate"),
        ("admin", format!("{tls} --tls-server-name other.test"), "not valid for name"),
        ("admin", String::new(), "https:// if it has TLS"),
    ] {
        assert_contains(&super::settings::refusal(&mut status(key, &flags)).await, cause);
    }
    [gateway, worker, second].iter().for_each(Node::assert_no_secret_is_logged);
}

#[tokio::test]
async fn a_gateway_links_only_to_a_worker_of_its_cluster_that_it_trusts_and_that_trusts_it() {
    let (cluster, folder) = (Cluster::start().await, TempDir::new().unwrap());
    let (ours, other) = (make_authority(&folder, "ours"), make_authority(&folder, "other"));
    let (tls, token) = (tls_flags(&ours, &ours), format!("--cluster-token {}", secret("token")));
    let start = |mut command: Command| Node::listening(Process::spawn(&mut command));
    let mut worker = start(cluster.worker_command(tiny(), &format!("{tls} {token}"))).await;
    worker.wait_until_ready(&over_tls(&ours, None)).await;
    // As a record would that outlives its worker, when another cluster's gets the address.
    let astray = format!("{tls} --cluster b --advertise-host {}", worker.grpc);
    let _astray = start(cluster.worker_command(tiny(), &astray)).await;

    for (flags, cause) in [
        (tls.clone(), "cluster token is missing or wrong"),
        (format!("{tls} {token}-guess"), "cluster token is missing or wrong"),
        (format!("{tls} {token} --cluster b"), "belongs to another --cluster"),
        (format!("{} {token}", tls_flags(&other, &ours)), "invalid peer certificate"),
        (format!("{tls} {token} --tls-server-name other.test"), "not valid for name"),
        (format!("--tls-ca {ours}.pem --no-tls-client-auth {token}"), "client certificate"),
    ] {
        let mut gateway = start(cluster.command("gateway", &flags)).await;
        assert_contains(&gateway.process.wait_for_line("no link to a worker").await, cause);
        gateway.assert_no_secret_is_logged();
    }

    let flags = format!("{tls} {token} --no-tls-client-auth --log-level trace");
    let (mut gateway, client) =
        (start(cluster.command("gateway", &flags)).await, over_tls(&ours, None));
    gateway.wait_until_ready(&client).await;
    gateway.generate(&client, greedy("abc", 3)).await.unwrap();
    gateway.assert_no_secret_is_logged();
}

#[tokio::test]
async fn pages_are_handed_off_with_the_token_over_mutual_tls() {
    let (cluster, folder) = (Cluster::start().await, TempDir::new().unwrap());
    let ours = make_authority(&folder, "ours");
    let flags = format!("{} --cluster-token {}", tls_flags(&ours, &ours), secret("token"));
    let worker = |role| {
        let mut command = cluster.worker_command(tiny(), &format!("{flags} --role {role}"));
        Node::listening(Process::spawn(&mut command))
    };
    let mut gateway =
        cluster.command("gateway", &format!("{flags} --remote-prefill-min-tokens 32"));
    let gateway = Node::listening(Process::spawn(&mut gateway));
    let (gateway, _prefill, generation) =
        tokio::join!(gateway, worker("prefill"), worker("generation"));

    let client = over_tls(&ours, Some(&ours));
    let is_one = async |node: &Node, series: &str| {
        let reply = node.request(&client, Method::GET, "/metrics").send().await.unwrap();
        baton_tests::http::sum_of(&reply.text().await.unwrap(), series) == Some(1.0)
    };
    for role in ["prefill", "generation"] {
        let series = format!(r#"baton_workers{{role="{role}"}}"#);
        eventually(&series, async || is_one(&gateway, &series).await.then_some(())).await;
    }
    gateway.generate(&client, greedy(&"abc ".repeat(50), 3)).await.unwrap();
    assert!(is_one(&generation, r#"baton_handoffs_total{outcome="ok"}"#).await);
}
