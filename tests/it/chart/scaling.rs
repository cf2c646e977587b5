//! Autoscaling. The test takes the scaler's part, by what Prometheus answers to the chart's queries.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use baton_tests::http::{COMPLETIONS, Http};
use baton_tests::{baton, eventually, merged, run_client};
use futures::future::join_all;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::kubelet::Kubelet;
use super::kubernetes::{DEPLOYMENTS, Kubernetes, Namespace};
use super::{component, items, small_worker, text};
use crate::telemetry::prometheus::Prometheus;

/// Each of PromQL, its patterns and Kubernetes could take a part of it for syntax.
const MODEL: &str = r#"org/a+b.(v2) "$(POD_IP)" \d 100%"#;
const ALIAS: &str = "-short";
const SLOTS: usize = 8;
/// In seconds. The queries look back less far than this, and Prometheus keeps a last sample for longer.
const LATER: u32 = 180;

#[tokio::test]
async fn a_pool_scales_from_zero_past_one_worker_and_back() {
    let kubernetes = Kubernetes::start().await;
    check_upgrades_keep_the_size(&kubernetes).await;
    let namespace = kubernetes.namespace("keda").await;
    namespace.apply("cpu-trial", &keda_values()).await.unwrap();
    let [pool, other] = ["cpu", "other"].map(async |pool| Scaler::of(&namespace, pool).await);
    let (pool, other) = (pool.await, other.await);
    pool.scale(0).await;
    other.scale(0).await;
    let mut kubelet = Kubelet::run_all(&namespace).await;
    let targets = TempDir::new().unwrap();
    let prometheus = Prometheus::start(&scrape_config(&namespace, targets.path()).await).await;

    // Until something is scraped, KEDA must not take the pool for idle.
    assert!(pool.wants(&prometheus, 0).await.is_empty());
    discover(&kubelet, targets.path());
    let idle = pool.wait_until(&prometheus, 0, |_| true).await;
    assert_eq!(Vec::from_iter(idle.values().copied()), [0; 5], "{idle:?}");

    let gateway = Http::new(SocketAddr::from((kubelet.fronts().next().unwrap().ip, 8000)));
    let key = namespace.api_key().await;
    let ask = async |model: &str, tokens: u32| {
        let body =
            json!({"model": model, "prompt": "1,", "max_tokens": tokens, "ignore_eos": true});
        let reply = gateway.post(COMPLETIONS).bearer_auth(&key).json(&body).send().await.unwrap();
        let answer: Value = reply.json().await.unwrap();
        assert_eq!(answer["usage"]["completion_tokens"], tokens, "{answer}");
        assert_eq!(answer["model"], MODEL);
    };
    // What `helm test` runs.
    let (url, model) = (format!("--url={}:8001", gateway.address.ip()), format!("--model={MODEL}"));
    let mut bench = baton(["bench", &url, &model]);
    bench.args(
        "--requests=1 --concurrency=1 --warmup=0s --output-tokens=4 --vocab-size=256".split(' '),
    );
    let wake = async {
        eventually("both requests are held", async || {
            (gateway.metric("baton_requests_awaiting_worker").await == 2.0).then_some(())
        })
        .await;
        pool.wait_until(&prometheus, 0, |wants| wants["in-use"] == 1).await;
        pool.scale(1).await;
        kubelet.settle().await;
    };
    tokio::join!(ask(ALIAS, 2), run_client(bench.env("BATON_API_KEY", &key)), wake);
    discover(&kubelet, targets.path());

    // These fit the worker, so none has to wait.
    let load = join_all([(); SLOTS].map(async |()| {
        loop {
            ask(MODEL, 400).await;
        }
    }));
    let is_busy = |wants: &Wants| (wants["running-requests"], wants["kv-cache-usage"]) == (2, 1);
    let busy = tokio::select! {
        _ = load => unreachable!(),
        wants = pool.wait_until(&prometheus, LATER, is_busy) => wants,
    };
    assert_eq!(busy["rejections-per-second"], 0);
    assert!(busy["queued-tokens"] <= 1, "{busy:?}");
    assert_eq!(other.wait_until(&prometheus, 0, |_| true).await, idle);

    // Requests that have ended keep the pool up for a while, and then nothing does.
    pool.scale(0).await;
    kubelet.settle().await;
    pool.wait_until(&prometheus, LATER, |wants| *wants == idle).await;
    assert_eq!(pool.wait_until(&prometheus, 0, |_| true).await["in-use"], 1);
    assert_eq!(gateway.status("/ready").await, 200);

    namespace.apply("cpu-trial", &keda_values()).await.unwrap();
    assert_eq!(size(&namespace).await, 0);
}

fn keda_values() -> Value {
    let autoscaling = json!({"enabled": true, "scaler": "keda", "minReplicas": 0});
    json!({
        "keda": {"prometheusUrl": "http://prometheus:9090"},
        "monitoring": {"serviceMonitor": true},
        "worker": merged(small_worker(), json!({"autoscaling": autoscaling})),
        "pools": {
            "cpu": {"servedModelName": [MODEL, ALIAS], "args": [format!("--max-num-seqs={SLOTS}")]},
            "other": {"servedModelName": "org/a"},
        },
    })
}

/// What the Prometheus Operator makes of the ServiceMonitors, with files for its discovery of pods.
async fn scrape_config(namespace: &Namespace<'_>, targets: &Path) -> Value {
    let monitors = namespace.list("monitoring.coreos.com/v1/servicemonitors").await;
    let job = |monitor: &Value| {
        let rules = monitor["spec"]["endpoints"][0]["relabelings"].to_string();
        let rules =
            rules.replace("targetLabel", "target_label").replace("sourceLabels", "source_labels");
        json!({
            "job_name": component(monitor),
            "scrape_interval": "500ms",
            "file_sd_configs": [{"files": [targets.join(component(monitor)).with_extension("json")]}],
            "relabel_configs": serde_json::from_str::<Value>(&rules).unwrap(),
        })
    };
    json!({"scrape_configs": monitors.iter().map(job).collect::<Vec<_>>()})
}

fn discover(kubelet: &Kubelet<'_>, targets: &Path) {
    for (component, port) in [("gateway", 8000), ("worker", 8100)] {
        let groups = kubelet.pods_of(component).map(|pod| {
            let pool = pod.manifest["metadata"]["labels"]["baton/pool"].as_str().unwrap_or("");
            let labels = json!({"__meta_kubernetes_pod_label_baton_pool": pool});
            json!({"targets": [format!("{}:{port}", pod.ip)], "labels": labels})
        });
        let file = targets.join(component).with_extension("json");
        fs::write(file, Value::from_iter(groups).to_string()).unwrap();
    }
}

async fn size(namespace: &Namespace<'_>) -> Value {
    namespace.get(DEPLOYMENTS, "baton-worker-cpu").await["spec"]["replicas"].take()
}

/// A release that Helm 3 installed goes on without server-side apply.
async fn check_upgrades_keep_the_size(kubernetes: &Kubernetes) {
    for is_server_side in [true, false] {
        let namespace = kubernetes.namespace(&format!("server-side-{is_server_side}")).await;
        let upgrade = async |is_scaled: bool| {
            let values =
                json!({"pools": {"cpu": {"replicas": 3, "autoscaling": {"enabled": is_scaled}}}});
            let chart = format!(". --server-side={is_server_side}");
            namespace.apply_chart(&chart, "cpu-trial", &values).await.unwrap();
            size(&namespace).await
        };
        assert_eq!([upgrade(false).await, upgrade(true).await], [3, 3]);
        namespace.scale("baton-worker-cpu", 4).await;
        assert_eq!(upgrade(true).await, 4);

        let scaler =
            namespace.get("autoscaling/v2/horizontalpodautoscalers", "baton-worker-cpu").await;
        let pods = items(&scaler["spec"]["metrics"]).iter().filter_map(|metric| metric.get("pods"));
        let targets =
            pods.map(|it| (text(&it["metric"]["name"]), text(&it["target"]["averageValue"])));
        let want = [
            ("baton_queued_tokens", "8192"),
            ("vllm:kv_cache_usage_perc", "700m"),
            ("vllm:num_requests_running", "24"),
        ];
        assert_eq!(targets.collect::<Vec<_>>(), want);
    }
}

/// The number of workers that each trigger asks for. One whose query has no result is left out.
type Wants = BTreeMap<String, u32>;

/// What KEDA does with a ScaledObject.
struct Scaler<'a> {
    namespace: &'a Namespace<'a>,
    spec: Value,
}

impl<'a> Scaler<'a> {
    async fn of(namespace: &'a Namespace<'a>, pool: &str) -> Self {
        let name = format!("baton-worker-{pool}");
        Self {
            namespace,
            spec: namespace.get("keda.sh/v1alpha1/scaledobjects", &name).await["spec"].take(),
        }
    }

    async fn scale(&self, workers: u32) {
        self.namespace.scale(text(&self.spec["scaleTargetRef"]["name"]), workers).await;
    }

    /// As of `later_seconds` from now, if nothing changes until then.
    async fn wants(&self, prometheus: &Prometheus, later_seconds: u32) -> Wants {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
        let mut wants = Wants::new();
        for trigger in items(&self.spec["triggers"]) {
            let query = text(&trigger["metadata"]["query"]);
            let threshold: f64 = text(&trigger["metadata"]["threshold"]).parse().unwrap();
            let totals = prometheus.query(query, Some(now + f64::from(later_seconds))).await;
            assert!(totals.len() <= 1, "{query}: {totals:?}");
            let workers = |total: &f64| {
                (text(&trigger["name"]).to_owned(), (total / threshold).ceil() as u32)
            };
            wants.extend(totals.first().map(workers));
        }
        wants
    }

    /// Every query also has to have a result, which it lacks after a scrape that timed out.
    async fn wait_until(
        &self,
        prometheus: &Prometheus,
        later_seconds: u32,
        is_met: impl Fn(&Wants) -> bool,
    ) -> Wants {
        let is_met =
            |wants: &Wants| wants.len() == items(&self.spec["triggers"]).len() && is_met(wants);
        let probe = async || Some(self.wants(prometheus, later_seconds).await).filter(is_met);
        eventually("the triggers ask for what is expected", probe).await
    }
}
