//! What an install and an upgrade leave in the API server.

use baton_tests::{assert_contains, merged};
use futures::future::join_all;
use serde_json::{Value, json};

use super::kubernetes::{DEPLOYMENTS, Kubernetes, Namespace, SETS};
use super::{MADE, component, items, name, text, values_files};

#[tokio::test]
async fn each_values_file_lints_installs_and_upgrades() {
    let kubernetes = Kubernetes::start().await;
    let mut seen = Vec::new();
    for file in values_files() {
        let namespace = kubernetes.namespace(&file).await;
        namespace.helm(&format!("lint --strict . -f values/{file}.yaml")).await.unwrap();
        namespace.apply(&file, &json!({})).await.unwrap();
        namespace.pods().await.iter().for_each(check_pod);
        let secrets = async || join_all(MADE.map(|name| namespace.secret(name))).await;
        let (made, sets) = (secrets().await, namespace.list(SETS).await);
        for (_, value) in made.concat() {
            assert!(!seen.contains(&value) && value.len() >= 32, "{value}");
            seen.push(value);
        }

        namespace.apply(&file, &everything_on()).await.unwrap();
        assert_eq!(secrets().await, made);
        check_groups_were_replaced(&sets, &namespace.list(SETS).await);
        let monitors = namespace.list("monitoring.coreos.com/v1/servicemonitors").await;
        let monitored: Vec<_> = monitors.iter().map(component).collect();
        if file == "inference-pool" {
            assert_eq!(monitored, ["etcd", "server"]);
            check_inference_pool(&namespace).await;
        } else {
            assert_eq!(monitored, ["etcd", "gateway", "worker"]);
        }
        let rules = namespace.list("monitoring.coreos.com/v1/prometheusrules").await;
        let first = text(&rules[0]["spec"]["groups"][0]["rules"][0]["expr"]);
        assert_contains(first, &format!("baton_cluster=\"{file}.baton\""));
        if file == "gpu-pool" {
            let refusal = namespace.apply(&file, &json!({"etcd": {"plainPeers": true}})).await;
            assert_contains(&refusal.unwrap_err(), "set etcd.plainPeers to false");
        }
    }
    check_shards(&kubernetes.namespace("shards").await).await;
    check_adapters(&kubernetes.namespace("adapters").await).await;
    check_mistakes(&kubernetes.namespace("mistakes").await).await;
}

async fn check_adapters(namespace: &Namespace<'_>) {
    let lora = json!({"enabled": true, "maxLoras": 4, "modules": {"sql": "org/$(sql)"}});
    namespace.apply("cpu-trial", &json!({"worker": {"lora": lora, "gpu": true}})).await.unwrap();
    let pods = namespace.pods().await;
    let args = |of| {
        let pod = pods.iter().find(|pod| component(pod) == of).unwrap();
        Vec::from_iter(items(&pod["spec"]["containers"][0]["args"]).iter().map(text)).join(" ")
    };
    let flags = "--enable-lora --max-lora-rank=16 --max-loras=4 --lora-modules=sql=org/$$(sql)";
    assert_contains(&args("worker"), flags);
    assert_contains(&args("gateway"), "--expect-model=sql");
}

async fn check_shards(namespace: &Namespace<'_>) {
    let by_value = json!({"tensorParallelSize": 4});
    let by_flag = json!({"tensorParallelSize": 4, "args": ["-tp", "2"]});
    for (worker, gpus, variable) in [(by_value, "4", Some("4")), (by_flag, "2", None)] {
        namespace.apply("expert-parallel", &json!({"worker": worker})).await.unwrap();
        let pods = namespace.pods().await;
        let pod = pods.iter().find(|pod| component(pod) == "worker").unwrap();
        let container = &pod["spec"]["containers"][0];
        assert_eq!(container["resources"]["limits"]["nvidia.com/gpu"], gpus);
        let set =
            items(&container["env"]).iter().find(|it| it["name"] == "BATON_TENSOR_PARALLEL_SIZE");
        assert_eq!(set.map(|it| text(&it["value"])), variable);
    }
}

fn everything_on() -> Value {
    json!({
        "commonLabels": {"release": "b"},
        "image": {"tag": "next", "pullSecrets": ["registry"]},
        "auth": {"apiKeysSecret": "keys"},
        "tls": {"secret": "tls"},
        "tracing": {"endpoint": "http://collector:4318", "headersSecret": "headers"},
        "gateway": {"autoscaling": {"enabled": true}},
        "worker": {"hfTokenSecret": "hub", "cacheVolume": {"persistentVolumeClaim": {"claimName": "models"}}},
        "networkPolicy": {"clients": [{"podSelector": {}}], "scrapers": [{"podSelector": {}}]},
        "monitoring": {"serviceMonitor": true, "rules": true, "dashboard": true, "labels": {"release": "a"}},
    })
}

fn check_pod(pod: &Value) {
    let spec = &pod["spec"];
    assert_eq!(spec["enableServiceLinks"], false, "{pod}");
    if component(pod) == "etcd" {
        return;
    }
    let container = &spec["containers"][0];
    let variable = |name: &str| {
        text(&items(&container["env"]).iter().find(|it| it["name"] == name).unwrap()["value"])
    };
    let drain: u64 = variable("BATON_DRAIN_TIMEOUT").trim_end_matches('s').parse().unwrap();
    let pre_stop = container["lifecycle"]["preStop"]["sleep"]["seconds"].as_u64().unwrap_or(0);
    assert!(spec["terminationGracePeriodSeconds"].as_u64().unwrap() >= pre_stop + drain + 5);
    if component(pod) != "worker" {
        assert_eq!(variable("BATON_MAX_CONNECTION_AGE"), "300s");
    }
    // Only readiness may wait for a download, or for the rest of a group.
    for probe in ["startupProbe", "livenessProbe"] {
        assert_eq!(container[probe]["httpGet"]["path"], "/health");
    }
    assert_contains(text(&container["image"]), concat!(":", env!("CARGO_PKG_VERSION")));
    let has_gpu = container["resources"]["limits"]["nvidia.com/gpu"] == "1";
    assert_eq!(has_gpu, text(&container["image"]).ends_with("-cuda"), "{pod}");
    assert_eq!(has_gpu, component(pod) != "gateway" && variable("BATON_DEVICE") == "cuda");
}

fn check_groups_were_replaced(before: &[Value], after: &[Value]) {
    assert_eq!(before.len(), after.len());
    for set in before {
        let is_kept = after.iter().any(|now| now["metadata"]["uid"] == set["metadata"]["uid"]);
        assert_eq!(is_kept, component(set) == "etcd", "{}", name(set));
    }
}

async fn check_inference_pool(namespace: &Namespace<'_>) {
    let pool =
        &namespace.get("inference.networking.k8s.io/v1/inferencepools", "baton").await["spec"];
    let [deployment] = &namespace.list(DEPLOYMENTS).await[..] else { panic!("there are gateways") };
    let pod = &deployment["spec"]["template"];
    for (label, value) in pool["selector"]["matchLabels"].as_object().unwrap() {
        assert_eq!(pod["metadata"]["labels"][label], *value);
    }
    assert_eq!(pool["selector"]["matchLabels"]["app.kubernetes.io/component"], "server");
    let http = &pod["spec"]["containers"][0]["ports"][0];
    assert_eq!(pool["targetPorts"], json!([{"number": http["containerPort"]}]));
    let route = namespace.get("gateway.networking.k8s.io/v1/httproutes", "baton").await;
    let backend =
        json!({"group": "inference.networking.k8s.io", "kind": "InferencePool", "name": "baton"});
    assert_eq!(route["spec"]["rules"][0]["backendRefs"], json!([backend]));
}

async fn check_mistakes(namespace: &Namespace<'_>) {
    namespace.apply("cpu-trial", &json!({})).await.unwrap();
    let scaling = |more| json!({"worker": {"autoscaling": merged(json!({"enabled": true}), more)}});
    let serving = |more| merged(json!({"mode": "serve"}), more);
    for (values, complaint) in [
        (json!({"worker": {"replica": 2}}), "replica"),
        (json!({"pools": {"cpu": {"role": "decode"}}}), "/pools/cpu/role"),
        (json!({"etcd": {"members": 2}}), "/etcd/members"),
        (json!({"etcd": {"members": 3}}), "etcd.members was 1"),
        (json!({"auth": {"anonymous": true, "apiKeySecret": "key"}}), "have no key"),
        (json!({"groups": {"cpu": {}}}), "both a pool and a group"),
        (json!({"networkPolicy": {"clients": [{"podSelector": {}}]}}), "scrapers narrowed"),
        (json!({"fullnameOverride": "other"}), "would lose its keys and sessions"),
        (json!({"commonLabels": {"app.kubernetes.io/name": "a"}}), "finds its pods by the label"),
        (json!({"image": {"digest": "abc"}}), "/image/digest"),
        (json!({"httpRoute": {"enabled": true}}), "needs parentRefs"),
        (json!({"inferencePool": {"enabled": true}}), "set mode: serve"),
        (json!({"groups": {"a": {"autoscaling": {"enabled": true}}}}), "cannot have autoscaling"),
        (json!({"worker": {"model": "", "autoscaling": {"enabled": true}}}), "has no model"),
        (scaling(json!({"minReplicas": 0})), "only with scaler: keda"),
        (scaling(json!({"scaler": "keda"})), "needs keda.prometheusUrl"),
        (
            serving(scaling(json!({"scaler": "keda", "minReplicas": 0}))),
            "gateways of mode: cluster",
        ),
        (serving(json!({"groups": {"a": {}}})), "needs mode: cluster"),
        (serving(json!({"pools": {"a": {"model": "b"}}})), "the same served names"),
    ] {
        assert_contains(&namespace.apply("cpu-trial", &values).await.unwrap_err(), complaint);
    }

    let external = json!({"endpoints": ["https://a:2379"], "caSecret": "a", "clientSecret": "b", "userSecret": "c"});
    let values = json!({
        "etcd": {"external": external},
        "auth": {"clusterTokenSecret": "mine", "adminKeySecret": "mine", "anonymous": true},
        "worker": {"gpu": true},
        "pools": {"cpu": {"replicas": 0, "gpu": false}},
    });
    namespace.apply("cpu-trial", &values).await.unwrap();
    assert!(namespace.list(SETS).await.is_empty());
    assert!(namespace.list("secrets").await.iter().all(|secret| !MADE.contains(&name(secret))));
    let pool = &namespace.list(DEPLOYMENTS).await[1]["spec"];
    assert_eq!(pool["replicas"], 0);
    assert!(!text(&pool["template"]["spec"]["containers"][0]["image"]).ends_with("-cuda"));
}
