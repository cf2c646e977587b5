use std::fs;
use std::process::Command;

use baton_tests::http::{COMPLETIONS, Http};
use baton_tests::{Port, Process, eventually, root, run_client};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Trio, long_prompt};

fn chart_file(name: &str) -> std::path::PathBuf {
    root().join("charts/baton/files").join(name)
}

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
        (r#"baton_requests_total{model="tiny",outcome="ok"}"#, 2.0),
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
        let text = server.http.get("/metrics").send().await.unwrap().text().await.unwrap();
        fs::write(folder.path().join("metrics"), text).unwrap();
        let check = ["-c", "promtool check metrics <metrics"];
        run_client(Command::new("sh").args(check).current_dir(&folder)).await;
        targets.push(server.http.address);
    }

    let targets = json!([{"targets": targets, "labels": {"baton_cluster": "test"}}]);
    let job = json!({"job_name": "baton", "scrape_interval": "1s", "static_configs": targets});
    let config = json!({"scrape_configs": [job], "rule_files": [chart_file("alerts.yaml")]});
    fs::write(folder.path().join("config"), config.to_string()).unwrap();
    let port = Port::reserve();
    let mut command = Command::new("prometheus");
    command.args(["--config.file=config", "--storage.tsdb.path=data"]).current_dir(&folder);
    let mut process =
        Process::spawn(command.arg(format!("--web.listen-address={}", port.address())));
    process.wait_for_line("Server is ready").await;
    let prometheus = Http::new(port.address());

    let dashboard = serde_json::from_slice(&fs::read(chart_file("dashboard.json")).unwrap());
    let mut queries = fields(&dashboard.unwrap(), "expr");
    let rules = prometheus.get("/api/v1/rules").send().await.unwrap().json().await.unwrap();
    let alerts = fields(&rules, "query");
    assert!(queries.len() >= 30 && alerts.len() >= 13, "{queries:?} {alerts:?}");
    // An alert has no result while all is well, so its series are asked for one by one.
    let words = alerts.iter().flat_map(|query| query.split([' ', '(', ')', '{', '[', ',']));
    let is_metric = |word: &&str| {
        (word.starts_with("baton_") || word.starts_with("etcd_")) && !word.contains("_cluster")
    };
    queries.extend(words.filter(is_metric).map(str::to_owned));
    for query in queries {
        let query = query.replace("$cluster", "test").replace("$__rate_interval", "10m");
        let mut url = reqwest::Url::parse("http://any").unwrap();
        url.query_pairs_mut().append_pair("query", &query);
        let path = format!("/api/v1/query?{}", url.query().unwrap());
        eventually(&format!("{query} has a result"), async || {
            let reply: Value = prometheus.get(&path).send().await.unwrap().json().await.unwrap();
            assert_eq!(reply["status"], "success", "{query}: {reply}");
            reply["data"]["result"].get(0).map(drop)
        })
        .await;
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
        let text = server.http.get("/metrics").send().await.unwrap().text().await.unwrap();
        let (before, rest) = want.split_once(&format!("<!-- metrics: {name} -->\n")).unwrap();
        let (_, after) = rest.split_once("\n\n").unwrap();
        want = format!("{before}<!-- metrics: {name} -->\n{}\n{after}", table(&text));
    }
    if std::env::var_os("UPDATE_EXPECT").is_some() {
        return fs::write(path, want).unwrap();
    }
    assert!(manual == want, "{path:?} is out of date; run this test with UPDATE_EXPECT=1");
}

/// A row for each metric of a `/metrics` page, with the labels of its first sample.
fn table(page: &str) -> String {
    let row = |family: &str| {
        let (name, help) = family.lines().next().unwrap().split_once(' ').unwrap();
        let sample = family.lines().skip(1).find(|line| !line.starts_with('#')).unwrap_or(name);
        let help = help.trim_end_matches('.');
        if family.contains(&format!("# TYPE {name} histogram")) {
            return format!("| `{name}` | Histogram. {help} |\n");
        }
        // Every other part is a label's value.
        let series: String = sample.split('"').step_by(2).collect();
        format!("| `{}` | {help} |\n", series.split(' ').next().unwrap().replace('=', ""))
    };
    let mut rows: Vec<_> = page.split("# HELP ").skip(1).map(row).collect();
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
