//! The pods of each values file as real processes, on the CPU and with a tiny model.

use baton_tests::{Server, assert_contains, eventually, merged};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::kubelet::{Kubelet, Pod, pod_ip};
use super::kubernetes::{Kubernetes, Namespace, RELEASE};
use super::{component, name, small_worker, text, values_files};
use crate::tensors::{self, affine_body, repository_flags};

const KEY: &str = "the-clients-key";
const TENANTS_KEY: &str = "the-tenants-key";
/// The file that is also run with keys and TLS, since it has every kind of call.
const SECURED: &str = "disaggregated";
const WITH_REPOSITORY: &str = "model-repository";
/// The files whose etcd has one member, which dials no other.
const ONE_ETCD: [&str; 3] = ["cpu-trial", "inference-pool", WITH_REPOSITORY];

#[tokio::test]
async fn the_pods_of_each_values_file_answer_pass_helm_test_and_stop_cleanly() {
    let worker = small_worker();
    let model = text(&worker["model"]);
    let (kubernetes, plain) = tokio::join!(Kubernetes::start(), Server::serve(model, ""));
    // Long enough to go to a prefill worker.
    let request =
        json!({"prompt": vec![7; 1100], "max_tokens": 8, "temperature": 0, "ignore_eos": true});
    let want = plain.http.complete(&request).await;

    for file in values_files() {
        let namespace = kubernetes.namespace(&file).await;
        let mut values = json!({"worker": worker});
        if file == SECURED {
            values = merged(values, secure(&namespace).await);
        }
        if !ONE_ETCD.contains(&file.as_str()) {
            values = merged(values, certify_etcd_members(&namespace).await);
        }
        if file == WITH_REPOSITORY {
            values["pools"]["pt2"]["args"] = repository_flags().split(' ').collect();
        }
        namespace.apply(&file, &values).await.unwrap();
        let mut kubelet = Kubelet::run_all(&namespace).await;

        let scheme = if file == SECURED { "https" } else { "http" };
        let pods = |kind| kubelet.pods_of(kind);
        let gateway = format!("{scheme}://{}:8000", kubelet.fronts().next().unwrap().ip);
        eventually("the gateway has every worker", async || {
            let linked = total(&kubernetes, &gateway, "baton_workers{").await;
            (linked == pods("worker").count().max(1)).then_some(())
        })
        .await;
        let url = format!("{gateway}/v1/completions");
        let key = match file.as_str() {
            SECURED => TENANTS_KEY.to_owned(),
            _ => namespace.api_key().await,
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
        if file == "inference-pool" {
            check_servers_share_responses(&kubernetes, &kubelet, &key).await;
        }
        if file == WITH_REPOSITORY {
            let post = kubernetes.client.post(format!("{gateway}/v2/models/affine/infer"));
            assert_eq!(
                tensors::answer(post.bearer_auth(&key).json(&affine_body(2.0))).await,
                Ok(2.0)
            );
        }
        kubelet.helm_test().await.unwrap();

        let has_model = |pod: &&mut Pod| ["worker", "server"].contains(&component(&pod.manifest));
        for pod in kubelet.pods.iter_mut().filter(has_model) {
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

async fn check_servers_share_responses(kubernetes: &Kubernetes, kubelet: &Kubelet<'_>, key: &str) {
    let urls = kubelet.fronts().map(|pod| format!("http://{}:8000/v1/responses", pod.ip));
    let [one, other] = &urls.collect::<Vec<_>>()[..] else { panic!("there are two servers") };
    let call = async |request: RequestBuilder| -> Value {
        let reply = request.bearer_auth(key).send().await.unwrap();
        reply.error_for_status().unwrap().json().await.unwrap()
    };
    let request = json!({"input": "Hi", "max_output_tokens": 4});
    let made = call(kubernetes.client.post(one).json(&request)).await;
    assert_eq!(call(kubernetes.client.get(format!("{other}/{}", text(&made["id"])))).await, made);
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
    assert_eq!(pod.stop().await.code(), Some(0), "{}", name(&pod.manifest));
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
