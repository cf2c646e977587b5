//! A real Prometheus.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use baton_tests::http::Http;
use baton_tests::{Port, Process, eventually, root};
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn chart_file(name: &str) -> PathBuf {
    root().join("charts/baton/files").join(name)
}

pub struct Prometheus {
    pub http: Http,
    _process: Process,
    _folder: TempDir,
    _port: Port,
}

impl Prometheus {
    /// With the chart's rules. The targets have the label `baton_cluster="test"`.
    pub async fn scraping(targets: &[SocketAddr]) -> Self {
        let targets = json!([{"targets": targets, "labels": {"baton_cluster": "test"}}]);
        let job = json!({"job_name": "baton", "scrape_interval": "1s", "static_configs": targets});
        Self::start(&json!({"scrape_configs": [job], "rule_files": [chart_file("alerts.yaml")]}))
            .await
    }

    pub async fn start(config: &Value) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), Port::reserve());
        fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let mut command = Command::new("prometheus");
        command.args(["--config.file=config", "--storage.tsdb.path=data"]).current_dir(&folder);
        let mut process =
            Process::spawn(command.arg(format!("--web.listen-address={}", port.address())));
        process.wait_for_line("Server is ready").await;
        Self { http: Http::new(port.address()), _process: process, _folder: folder, _port: port }
    }

    /// The values of the query's results at a Unix time, or now.
    pub async fn query(&self, query: &str, time: Option<f64>) -> Vec<f64> {
        let mut url = reqwest::Url::parse("http://any").unwrap();
        let time = time.map(|time| ("time", time.to_string()));
        url.query_pairs_mut().append_pair("query", query).extend_pairs(time);
        let path = format!("/api/v1/query?{}", url.query().unwrap());
        let reply: Value = self.http.get(&path).send().await.unwrap().json().await.unwrap();
        assert_eq!(reply["status"], "success", "{query}: {reply}");
        let value = |result: &Value| result["value"][1].as_str().unwrap().parse().unwrap();
        reply["data"]["result"].as_array().unwrap().iter().map(value).collect()
    }

    /// Waits until one of the query's results has a value that is `wanted`.
    pub async fn wait_for(&self, query: &str, wanted: impl Fn(f64) -> bool) {
        eventually(&format!("{query} has the wanted result"), async || {
            self.query(query, None).await.into_iter().any(&wanted).then_some(())
        })
        .await;
    }
}
