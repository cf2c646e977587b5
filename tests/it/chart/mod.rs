//! The Helm chart, against a real API server. No image is built and no container runs.

mod kubelet;
mod kubernetes;
mod objects;
mod policies;
mod running;
mod scaling;
mod upgrade;

use serde_json::{Value, json};

/// The Secrets that the chart makes.
const MADE: [&str; 4] =
    ["baton-admin-key", "baton-api-key", "baton-cluster-token", "baton-etcd-tls"];

/// The files of the chart's `values` folder, without their extension.
fn values_files() -> Vec<String> {
    let files = baton_tests::root().join("charts/baton/values").read_dir().unwrap();
    let stem = |file: std::fs::DirEntry| file.path().file_stem().unwrap().display().to_string();
    let mut files: Vec<_> = files.map(Result::unwrap).map(stem).collect();
    files.sort();
    assert_eq!(
        files,
        [
            "cpu-trial",
            "disaggregated",
            "expert-parallel",
            "gpu-pool",
            "inference-pool",
            "model-repository"
        ]
    );
    files
}

/// The values of a worker that this machine can run.
fn small_worker() -> Value {
    let env = json!({"BATON_THREADS": "1", "BATON_KV_CACHE_TOKENS": "4K"});
    json!({"model": baton_tests::models::fixture("qwen3-moe"), "gpu": false, "env": env})
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

/// The API server leaves out an empty list.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn component(object: &Value) -> &str {
    text(&object["metadata"]["labels"]["app.kubernetes.io/component"])
}
