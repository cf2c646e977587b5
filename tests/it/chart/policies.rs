//! The values that a platform's policies ask for.

use baton_tests::{assert_contains, merged};
use serde_json::{Value, json};

use super::kubernetes::{DEPLOYMENTS, Kubernetes, Namespace, SETS};
use super::{component, items, name, text};

/// Longer than a name that the chart would choose.
const NAME: &str = "inference-for-the-search-team";
/// Unless it is quoted, YAML reads it as something else.
const AWKWARD: &str = "a: \"b\" #c\n- {{ d }} \\ é";
const ROUTES: &str = "gateway.networking.k8s.io/v1/httproutes";
const INGRESSES: &str = "networking.k8s.io/v1/ingresses";

#[tokio::test]
async fn a_platforms_values_reach_every_object_and_pod() {
    let kubernetes = Kubernetes::start().await;
    let namespace = kubernetes.namespace("policies").await;
    namespace.create("serviceaccounts", json!({"metadata": {"name": "no"}})).await;
    let long_group = json!({"groups": {"a-long-group-one": {}}});
    let refusal = namespace.apply("cpu-trial", &merged(values(), long_group)).await;
    assert_contains(&refusal.unwrap_err(), "shorten fullnameOverride");
    namespace.apply("cpu-trial", &values()).await.unwrap();

    let pods = namespace.pods().await;
    assert_eq!(pods.len(), 6);
    pods.iter().for_each(check_pod);
    for kind in [
        DEPLOYMENTS,
        SETS,
        ROUTES,
        INGRESSES,
        "services",
        "persistentvolumeclaims",
        "configmaps",
        "policy/v1/poddisruptionbudgets",
        "networking.k8s.io/v1/networkpolicies",
        "monitoring.coreos.com/v1/servicemonitors",
    ] {
        let objects = namespace.list(kind).await;
        assert!(!objects.is_empty(), "{kind}");
        for object in objects {
            assert!(name(&object).trim_start_matches("data-").starts_with(NAME), "{object}");
            assert_eq!(object["metadata"]["labels"]["team"], "1", "{object}");
            assert!(!object["spec"]["selector"].to_string().contains("\"team\""), "{object}");
        }
    }
    assert_eq!(namespace.list("serviceaccounts").await.len(), 1);
    check_routes(&namespace).await;
    check_images(&kubernetes.namespace("images").await).await;
}

fn values() -> Value {
    let spread = json!({"topologyKey": "zone", "maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule"});
    let pod = json!({
        "podLabels": {"audited": "true"},
        "podAnnotations": {"note": AWKWARD},
        "podSecurityContext": {"supplementalGroups": [44]},
        "securityContext": {"readOnlyRootFilesystem": false},
        "initContainers": [{"name": "first", "image": "tool", "args": [AWKWARD]}],
        "schedulerName": "on",
        "topologySpreadConstraints": [spread],
    });
    json!({
        "fullnameOverride": NAME,
        "commonLabels": {"team": "1"},
        "serviceAccount": {"create": false, "name": "no"},
        "podSecurityContext": {"runAsUser": 1000, "fsGroup": null},
        "gateway": pod,
        "worker": merged(pod.clone(), json!({"servedModelName": ["one", AWKWARD]})),
        "etcd": merged(pod.clone(), json!({"storageLabels": {"team": "1"}})),
        "groups": {"ranks": {"args": ["--served_model_name", "two", "three", "--threads", "1"]}},
        "monitoring": {"serviceMonitor": true, "dashboard": true},
        "ingress": {"enabled": true, "className": "on", "hosts": ["*.example.com"]},
        "httpRoute": {"enabled": true, "parentRefs": [{"name": "edge"}], "hostnames": ["*.example.com"]},
    })
}

fn check_pod(pod: &Value) {
    let (labels, spec) = (&pod["metadata"]["labels"], &pod["spec"]);
    let (container, init) = (&spec["containers"][0], &spec["initContainers"][0]);
    let spread = &spec["topologySpreadConstraints"][0];
    for (got, want) in [
        (&labels["team"], json!("1")),
        (&labels["audited"], json!("true")),
        (&pod["metadata"]["annotations"]["note"], json!(AWKWARD)),
        (&spec["serviceAccountName"], json!("no")),
        (&spec["schedulerName"], json!("on")),
        (&spec["securityContext"]["runAsUser"], json!(1000)),
        (&spec["securityContext"]["fsGroup"], Value::Null),
        (&spec["securityContext"]["supplementalGroups"], json!([44])),
        (&container["securityContext"]["readOnlyRootFilesystem"], json!(false)),
        (&init["securityContext"], container["securityContext"].clone()),
        (&init["args"], json!([AWKWARD])),
        (&spread["topologyKey"], json!("zone")),
        (
            &spread["labelSelector"]["matchLabels"]["app.kubernetes.io/component"],
            json!(component(pod)),
        ),
        (&spread["labelSelector"]["matchLabels"]["baton/pool"], labels["baton/pool"].clone()),
    ] {
        assert_eq!(*got, want, "{pod}");
    }
    let values_of = |flag| -> Vec<_> {
        items(&container["args"]).iter().filter_map(|arg| text(arg).strip_prefix(flag)).collect()
    };
    if component(pod) == "gateway" {
        assert_eq!(values_of("--expect-model="), [AWKWARD, "one", "three", "two"]);
    }
    let names: &[&str] = if labels["baton/pool"] == "cpu" { &["one", AWKWARD] } else { &[] };
    assert_eq!(values_of("--served-model-name="), names);
}

async fn check_routes(namespace: &Namespace<'_>) {
    let ingress = &namespace.get(INGRESSES, NAME).await["spec"]["rules"][0];
    assert_eq!(ingress["host"], "*.example.com");
    let paths = items(&ingress["http"]["paths"]);
    assert_eq!(paths[0]["backend"]["service"], json!({"name": NAME, "port": {"name": "http"}}));
    let route = &namespace.get(ROUTES, NAME).await["spec"]["rules"][0];
    assert_eq!(route["backendRefs"], json!([{"name": NAME, "port": 8000}]));

    // No key guards /metrics.
    let want = ["/v1", "/v2", "/tokenize", "/detokenize"];
    assert!(paths.iter().map(|it| text(&it["path"])).eq(want));
    assert!(items(&route["matches"]).iter().map(|it| text(&it["path"]["value"])).eq(want));
}

async fn check_images(namespace: &Namespace<'_>) {
    let [a, b] = ["a", "b"].map(|digit| format!("sha256:{}", digit.repeat(64)));
    let pools = json!({
        "gpu": {"gpu": true},
        "own-digest": {"gpu": true, "image": {"repository": "mine", "digest": b}},
        "own-tag": {"gpu": true, "image": {"tag": "2"}},
    });
    // `image`, then the images of gateways and of the pool gpu.
    for (image, gateway, gpu) in [
        (json!({"tag": "1"}), ":1".to_owned(), ":1-cuda".to_owned()),
        (json!({"digest": a}), format!("@{a}"), format!("@{a}")),
        (json!({"digest": a, "cudaDigest": b}), format!("@{a}"), format!("@{b}")),
        (json!({"tag": a, "cudaTag": "1"}), format!("@{a}"), ":1".to_owned()),
        (json!({"tag": format!("1@{a}")}), format!(":1@{a}"), format!(":1@{a}")),
    ] {
        namespace.apply("gpu-pool", &json!({"image": image, "pools": pools})).await.unwrap();
        let deployments = namespace.list(DEPLOYMENTS).await;
        let images =
            deployments.iter().map(|it| &it["spec"]["template"]["spec"]["containers"][0]["image"]);
        let want = [
            format!("baton{gateway}"),
            format!("baton{gpu}"),
            format!("mine@{b}"),
            "baton:2".into(),
        ];
        assert_eq!(images.map(text).collect::<Vec<_>>(), want);
    }
}
