//! Routing, failover, scaling from zero and keys.

use std::fs;
use std::process::Command;

use baton_tests::http::refusal;
use baton_tests::models::tiny;
use baton_tests::{Cluster, Server, eventually, root, run_client};
use serde_json::json;

use super::{EMBEDDINGS, MINI_LM, embed, model, texts};

const NAMED: &str = "--served-model-name m";

async fn wait_for_metric(server: &Server, metric: &str) {
    let is_counted = async || {
        baton_tests::http::sum_of(&server.http.metrics().await, metric).filter(|&it| it > 0.0)
    };
    eventually(metric, is_counted).await;
}

#[tokio::test]
async fn a_request_spreads_over_workers_and_outlives_one_that_dies_or_drains() {
    let cluster = Cluster::start().await;
    let (_kept, killed, drained, _generator, gateway) = tokio::join!(
        cluster.worker(MINI_LM, NAMED),
        cluster.worker(MINI_LM, NAMED),
        cluster.worker(MINI_LM, NAMED),
        cluster.worker(tiny(), "--served-model-name other"),
        cluster.gateway(4, "")
    );
    gateway.http.complete(&json!({"model": "other", "prompt": "a", "max_tokens": 1})).await;

    // Each worker's part takes several steps.
    let input = Vec::from_iter((0..48).map(|index| format!("{index} {}", "word ".repeat(240))));
    let body = json!({"model": "m", "input": input});
    let mut answers = Vec::new();
    for (worker, signal) in [(killed, "KILL"), (drained, "TERM")] {
        let failovers = async || gateway.http.metric("baton_failovers_total").await;
        let before = failovers().await;
        let stop = async {
            let has_queue = async || {
                let load = worker.grpc.describe_worker().await.load.unwrap();
                (load.requests_running + load.requests_waiting >= 8).then_some(())
            };
            eventually("the worker has prompts", has_queue).await;
            worker.process.signal(signal);
        };
        answers.push(tokio::join!(embed(&gateway, body.clone()), stop).0);
        assert!(failovers().await > before, "{signal}");
    }
    assert!(answers[0] == answers[1]);
    let alone = embed(&gateway, json!({"model": "m", "input": input[47]})).await;
    assert_eq!(alone[0], answers[0][47]);
}

#[tokio::test]
async fn a_request_waits_for_the_first_worker_and_counts_once_against_its_key() {
    let (cluster, folder) = (Cluster::start().await, tempfile::tempdir().unwrap());
    let keys = folder.path().join("keys.json");
    fs::write(
        &keys,
        json!({"keys": [{"name": "a", "key": "a-key-for-a-test", "max_concurrent_requests": 1}]})
            .to_string(),
    )
    .unwrap();
    let flags =
        format!("--api-keys-file {} --expect-model m --scale-from-zero-timeout 60", keys.display());
    let gateway = cluster.gateway(0, &flags).await;
    let request =
        || gateway.http.post(EMBEDDINGS).json(&json!({"model": "m", "input": texts(200)}));
    assert_eq!(refusal(request()).await.0, 401);

    let start_worker = async {
        wait_for_metric(&gateway, "baton_requests_awaiting_worker").await;
        assert_eq!(refusal(request().bearer_auth("a-key-for-a-test")).await.0, 429);
        // Its queue has room for only a few of the prompts at a time.
        cluster.worker(model("roberta"), &format!("{NAMED} --max-queued-tokens 300")).await
    };
    let (answer, _worker) =
        tokio::join!(request().bearer_auth("a-key-for-a-test").send(), start_worker);
    assert_eq!(answer.unwrap().status(), 200);
}

#[tokio::test]
async fn the_charts_test_asks_a_pooling_model_for_no_text() {
    let mut helm = Command::new("helm");
    helm.args(["template", "--show-only=templates/test.yaml"]).arg(root().join("charts/baton"));
    helm.arg("--values").arg(root().join("charts/baton/values/cpu-trial.yaml"));
    helm.args(["--set=pools.more.model=org/embedder", "--set=pools.more.args={--runner=pooling}"]);
    let pod = run_client(&mut helm).await;
    assert!(pod.contains("--model=") && !pod.contains("org/embedder"), "{pod}");
}
