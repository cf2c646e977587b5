use std::fs;
use std::process::Command;

use baton_tests::http::COMPLETIONS;
use baton_tests::{root, run_client};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::prometheus::{Prometheus, chart_file};
use super::{Trio, long_prompt};

#[tokio::test]
async fn alerts_are_valid_and_fire_when_they_should() {
    run_client(Command::new("promtool").args(["check", "rules"]).arg(chart_file("alerts.yaml")))
        .await;
    let cases = root().join("tests/it/telemetry/alerts.yaml");
    run_client(Command::new("promtool").args(["test", "rules"]).arg(cases)).await;
}

#[tokio::test]
async fn prometheus_finds_every_series_of_the_dashboard_and_the_alerts() {
    let (trio, folder) = (Trio::start(&[]).await, TempDir::new().unwrap());
    let gateway = &trio.gateway.http;
    gateway.complete(&long_prompt(7)).await;
    gateway.complete(&long_prompt(7)).await;
    gateway.post(COMPLETIONS).json(&json!({"prompt": "a", "model": "b"})).send().await.unwrap();
    for (series, want) in [
        (r#"baton_requests_total{model="tiny",model_name="tiny",outcome="ok"}"#, 2.0),
        (r#"baton_requests_total{model="",outcome="not_found"}"#, 1.0),
        (r#"baton_prompt_tokens_total{model="tiny"}"#, 200.0),
        (r#"baton_completion_tokens_total{model="tiny"}"#, 40.0),
        ("baton_request_duration_seconds_count", 2.0),
        ("baton_requests_in_flight", 0.0),
        ("baton_etcd_reachable", 1.0),
        ("baton_workers_registered", 2.0),
    ] {
        assert_eq!(gateway.metric(series).await, want, "{series}");
    }

    let mut targets = vec![trio.cluster.etcd.address()];
    for server in [&trio.gateway, &trio.prefill, &trio.generation] {
        fs::write(folder.path().join("metrics"), server.http.metrics().await).unwrap();
        // vLLM's names are not what promtool advises.
        let check = ["-c", "grep -v vllm: metrics | promtool check metrics"];
        run_client(Command::new("sh").args(check).current_dir(&folder)).await;
        targets.push(server.http.address);
    }

    let prometheus = Prometheus::scraping(&targets).await;

    let dashboard = serde_json::from_slice(&fs::read(chart_file("dashboard.json")).unwrap());
    let mut queries = fields(&dashboard.unwrap(), "expr");
    let rules = prometheus.http.get("/api/v1/rules").send().await.unwrap().json().await.unwrap();
    let alerts = fields(&rules, "query");
    assert!(queries.len() >= 30 && alerts.len() >= 15, "{queries:?} {alerts:?}");
    // An alert has no result while all is well, so its series are asked for one by one.
    let words = alerts.iter().flat_map(|query| query.split([' ', '(', ')', '{', '[', ',']));
    let is_metric = |word: &&str| {
        (word.starts_with("baton_") || word.starts_with("etcd_")) && !word.contains("_cluster")
    };
    queries.extend(words.filter(is_metric).map(str::to_owned));
    for query in queries {
        let query = query.replace("$cluster", "test").replace("$__rate_interval", "10m");
        prometheus.wait_for(&query, |_| true).await;
    }
}

/// With `UPDATE_EXPECT=1` this writes the tables.
#[tokio::test]
async fn the_manual_has_the_metrics_as_they_are() {
    let trio = Trio::start(&[]).await;
    trio.gateway.http.complete(&long_prompt(7)).await;
    let path = root().join("docs/reference/metrics.md");
    let manual = fs::read_to_string(&path).unwrap();
    let mut want = manual.clone();
    for (name, server) in [("gateway", &trio.gateway), ("worker", &trio.generation)] {
        let page = server.http.metrics().await;
        for prefix in ["baton_", "vllm:"] {
            let marker = format!("<!-- metrics: {name} {prefix} -->\n");
            let (before, rest) = want.split_once(&marker).unwrap();
            let (_, after) = rest.split_once("\n\n").unwrap();
            want = format!("{before}{marker}{}\n{after}", table(&page, prefix));
        }
    }
    if std::env::var_os("UPDATE_EXPECT").is_some() {
        return fs::write(path, want).unwrap();
    }
    assert!(manual == want, "{path:?} is out of date; run this test with UPDATE_EXPECT=1");
}

/// A row for each metric of a `/metrics` page that has the prefix, with the labels of its first
/// sample. Those that all of vLLM's have are left out.
fn table(page: &str, prefix: &str) -> String {
    let row = |family: &str| {
        let (name, help) = family.lines().next().unwrap().split_once(' ').unwrap();
        let sample = family.lines().skip(1).find(|line| !line.starts_with('#')).unwrap_or(name);
        let help = help.trim_end_matches('.');
        let is_histogram = family.contains(&format!("# TYPE {name} histogram"));
        let kind = if is_histogram { "Histogram. " } else { "" };
        let labels = sample.split(['{', ',']).filter_map(|part| Some(part.split_once('=')?.0));
        let is_implied = |label| prefix == "vllm:" && matches!(label, "model_name" | "engine");
        let labels = Vec::from_iter(labels.filter(|&label| label != "le" && !is_implied(label)));
        let series = format!("{name}{{{}}}", labels.join(",")).replace("{}", "");
        format!("| `{series}` | {kind}{help} |\n")
    };
    let mut rows: Vec<_> =
        page.split("# HELP ").filter(|family| family.starts_with(prefix)).map(row).collect();
    rows.sort();
    format!("| Metric | Meaning |\n|---|---|\n{}", rows.concat())
}

/// The text of every field with this name, at any depth.
fn fields(value: &Value, name: &str) -> Vec<String> {
    let own = value[name].as_str().map(str::to_owned);
    let children = value.as_object().into_iter().flat_map(|object| object.values());
    let children = children.chain(value.as_array().into_iter().flatten());
    own.into_iter().chain(children.flat_map(|child| fields(child, name))).collect()
}
