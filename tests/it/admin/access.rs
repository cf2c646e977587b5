//! Who may call them, and whom they reach.

use baton_proto::v1::ResetPrefixCacheRequest;
use baton_proto::v1::admin_client::AdminClient;
use baton_tests::models::tiny;
use baton_tests::{Cluster, Server, assert_contains, eventually};
use serde_json::json;
use tonic::Code;

use super::{KEY, SECRETS, post, try_post};

const ROUTES: &[&str] = &[
    "POST /reset_prefix_cache",
    "POST /update_weights_from_disk",
    "GET /get_world_size",
    "POST /init_weight_transfer_engine",
    "POST /start_weight_update",
    "POST /update_weights",
    "POST /finish_weight_update",
    "POST /shutdown_weight_transfer_engine",
    "POST /pause",
    "POST /resume",
    "GET /is_paused",
    "POST /sleep",
    "POST /wake_up",
    "GET /is_sleeping",
    "POST /v1/load_lora_adapter",
    "POST /v1/unload_lora_adapter",
];

#[tokio::test]
async fn only_an_admin_key_opens_them_even_on_loopback() {
    for (flags, callers) in [
        (String::new(), &[(None, 403), (Some(KEY), 403)][..]),
        ("--allowed-origins *".into(), &[(None, 403)]),
        ("--api-key plain".into(), &[(None, 401), (Some("plain"), 403)]),
        (format!("--admin-key {KEY} --root-path /a"), &[(None, 403), (Some("other"), 403)]),
    ] {
        let server = Server::serve(tiny(), &flags).await;
        for (method, path) in ROUTES.iter().filter_map(|route| route.split_once(' ')) {
            let path = if flags.contains("/a") { &format!("/a{path}") } else { path };
            for &(key, want) in callers {
                let request = server.http.request(method.parse().unwrap(), path);
                let request = key.into_iter().fold(request, |it, key| it.bearer_auth(key));
                assert_eq!(request.send().await.unwrap().status(), want, "{path} with {flags}");
            }
        }
        let mut grpc = AdminClient::new(server.grpc.channel.clone());
        assert!(grpc.reset_prefix_cache(ResetPrefixCacheRequest::default()).await.is_err());
    }
}

#[tokio::test]
async fn a_worker_takes_them_only_with_a_token() {
    let cluster = Cluster::start().await;
    let (open, closed, gateway) = tokio::join!(
        cluster.worker(tiny(), "--served-model-name open"),
        cluster.worker(tiny(), "--served-model-name closed --cluster-token the-token"),
        cluster.gateway(2, SECRETS),
    );
    for (worker, want) in [(&open, Code::PermissionDenied), (&closed, Code::Unauthenticated)] {
        let mut client = AdminClient::new(worker.grpc.channel.clone());
        let refusal = client.reset_prefix_cache(ResetPrefixCacheRequest::default()).await;
        assert_eq!(refusal.unwrap_err().code(), want);
    }
    for (query, want, message) in [
        ("?model=open", 403, "--cluster-token"),
        ("", 400, "model is missing"),
        ("?model=other", 404, "not served"),
        ("?model=closed&reset_running_requests=perhaps", 400, "true or false"),
    ] {
        let path = format!("/reset_prefix_cache{query}");
        let (status, body) = try_post(&gateway, &path, json!({})).await;
        assert_eq!(status, want, "{body}");
        assert_contains(body["error"]["message"].as_str().unwrap(), message);
    }
    let report = post(&gateway, "/reset_prefix_cache?model=closed").await;
    assert_eq!(report["workers"], json!([{"worker": closed.name(), "success": true}]));
}

#[tokio::test]
async fn a_call_reaches_every_role_and_rank_and_names_a_worker_that_it_missed() {
    let cluster = Cluster::start().await;
    let worker = async |flags| cluster.worker(tiny(), &format!("{SECRETS} {flags}")).await;
    let (prefill, _generation, _first, _second, gateway) = tokio::join!(
        worker("--role prefill"),
        worker("--role generation"),
        worker("--data-parallel-size 2 --data-parallel-rank 0"),
        worker("--data-parallel-size 2 --data-parallel-rank 1"),
        cluster.gateway(2, SECRETS),
    );
    eventually("all four answer", async || {
        let (status, body) = try_post(&gateway, "/reset_prefix_cache", json!({})).await;
        (status == 200 && body["workers"].as_array()?.len() == 4).then_some(())
    })
    .await;

    prefill.process.signal("STOP");
    let (status, body) = try_post(&gateway, "/reset_prefix_cache", json!({})).await;
    assert_eq!((status, &body["success"]), (503, &json!(false)), "{body}");
    for entry in body["workers"].as_array().unwrap() {
        assert_eq!(entry["success"], entry["worker"] != prefill.name(), "{body}");
    }
}
