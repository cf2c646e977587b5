//! The pods of each values file as real processes, on the CPU and with a tiny model.

use baton_tests::models::fixture;
use baton_tests::{Server, assert_contains, eventually, merged};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use super::kubelet::{Kubelet, Pod, pod_ip};
use super::kubernetes::{Kubernetes, Namespace, RELEASE};
use super::{component, name, values_files};

const KEY: &str = "the-clients-key";
const TENANTS_KEY: &str = "the-tenants-key";
/// The file that is also run with keys and TLS, since it has every kind of call.
const SECURED: &str = "disaggregated";
/// The file whose etcd has one member, which dials no other.
const ONE_ETCD: &str = "cpu-trial";

#[tokio::test]
async fn the_pods_of_each_values_file_answer_pass_helm_test_and_stop_cleanly() {
    let model = fixture("qwen3-moe");
    let (kubernetes, plain) = tokio::join!(Kubernetes::start(), Server::serve(&model, ""));
    // Long enough to go to a prefill worker.
    let request =
        json!({"prompt": vec![7; 1100], "max_tokens": 8, "temperature": 0, "ignore_eos": true});
    let want = plain.http.complete(&request).await;

    for file in values_files() {
        let namespace = kubernetes.namespace(&file).await;
        let env = json!({"BATON_THREADS": "1", "BATON_KV_CACHE_TOKENS": "4K"});
        let mut values = json!({"worker": {"model": model, "gpu": false, "env": env}});
        if file == SECURED {
            values = merged(values, secure(&namespace).await);
        }
        if file != ONE_ETCD {
            values = merged(values, certify_etcd_members(&namespace).await);
        }
        namespace.apply(&file, &values).await.unwrap();
        let mut kubelet = Kubelet::run_all(&namespace).await;

        let scheme = if file == SECURED { "https" } else { "http" };
        let pods = |kind| kubelet.pods.iter().filter(move |pod| component(&pod.manifest) == kind);
        let gateway = format!("{scheme}://{}:8000", pods("gateway").next().unwrap().ip);
        eventually("the gateway has every worker", async || {
            let linked = total(&kubernetes, &gateway, "baton_workers{").await;
            (linked == pods("worker").count()).then_some(())
        })
        .await;
        let url = format!("{gateway}/v1/completions");
        let key = match file.as_str() {
            SECURED => TENANTS_KEY.to_owned(),
            _ => namespace.secret("baton-api-key").await.remove(0).1,
        };
        let post = |key| kubernetes.client.post(&url).bearer_auth(key).json(&request).send();
        let answer: Value = post(key.as_str()).await.unwrap().json().await.unwrap();
        assert_eq!(answer["choices"][0]["text"], want, "{file}: {answer}");
        assert_eq!(post("another").await.unwrap().status(), 401);
        check_etcd_is_closed(&kubernetes, pods("etcd").next().unwrap()).await;
        let mut hand_offs = 0;
        for worker in pods("worker").map(|pod| format!("{scheme}://{}:8100", pod.ip)) {
            hand_offs += total(&kubernetes, &worker, r#"baton_handoffs_total{outcome="ok"}"#).await;
        }
        assert_eq!(hand_offs, usize::from(file == "disaggregated"));
        kubelet.helm_test().await.unwrap();

        for pod in kubelet.pods.iter_mut().filter(|pod| component(&pod.manifest) == "worker") {
            check_stops(pod).await;
        }
        assert_contains(&kubelet.helm_test().await.unwrap_err(), "Failed");
        for pod in kubelet.pods.iter_mut().filter(|pod| component(&pod.manifest) == "gateway") {
            check_stops(pod).await;
        }
    }
}

/// The sum of a process's series that `selector` selects.
async fn total(kubernetes: &Kubernetes, origin: &str, selector: &str) -> usize {
    let reply = kubernetes.client.get(format!("{origin}/metrics")).send().await.unwrap();
    baton_tests::http::sum_of(&reply.text().await.unwrap(), selector).unwrap_or(0.0) as usize
}

/// The client has no certificate.
async fn check_etcd_is_closed(kubernetes: &Kubernetes, etcd: &Pod) {
    for (scheme, port) in [("http", 2379), ("https", 2379), ("http", 2380), ("https", 2380)] {
        let url = format!("{scheme}://{}:{port}/version", etcd.ip);
        let reply = kubernetes.client.get(&url).send().await;
        assert!(!reply.is_ok_and(|reply| reply.status().is_success()), "{url}");
    }
}

async fn check_stops(pod: &mut Pod) {
    pod.process.signal("TERM");
    assert_eq!(pod.process.wait().await.code(), Some(0), "{}", name(&pod.manifest));
    for line in pod.process.log().lines() {
        assert!(serde_json::from_str::<Value>(line).is_ok(), "{line}");
    }
}

/// Makes the Secrets, and returns the values that name them.
async fn secure(namespace: &Namespace<'_>) -> Value {
    let keys = json!({"keys": [{"name": "search", "key": TENANTS_KEY}]});
    for (name, entries) in [
        ("tls", tls_secret(vec![RELEASE.to_owned()])),
        ("key", json!({"key": KEY})),
        ("keys", json!({"keys.json": keys.to_string()})),
    ] {
        namespace.create_secret(name, entries).await;
    }
    json!({"auth": {"apiKeySecret": "key", "apiKeysSecret": "keys"}, "tls": {"secret": "tls"}})
}

/// Members dial each other by name, for which addresses stand in here. So they need a certificate
/// with the addresses, and with the one that their connections come from.
async fn certify_etcd_members(namespace: &Namespace<'_>) -> Value {
    let addresses = (0..=u8::MAX).map(|index| pod_ip(index).to_string());
    let names = addresses.chain(["127.0.0.1".to_owned(), format!("{RELEASE}-etcd")]);
    namespace.create_secret("etcd", tls_secret(names.collect())).await;
    json!({"etcd": {"tlsSecret": "etcd"}})
}

fn tls_secret(names: Vec<String>) -> Value {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(names).unwrap().signed_by(&key, &authority).unwrap();
    json!({"tls.crt": certificate.pem(), "tls.key": key.serialize_pem(), "ca.crt": authority.pem()})
}
