//! A real Kubernetes control plane with no node, and Helm in front of it.

use std::fs;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_tests::{EtcdServer, PATIENCE, Port, Process, eventually, root};
use futures::future::join_all;
use reqwest::{Client, Method};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

const TOKEN: &str = "only-for-this-test";
/// The release's name, and so that of the gateways' Service.
pub const RELEASE: &str = "baton";
pub const DEPLOYMENTS: &str = "apps/v1/deployments";
pub const SETS: &str = "apps/v1/statefulsets";
/// The group, version and name of each kind that other projects define.
const CUSTOM_KINDS: [[&str; 3]; 5] = [
    ["monitoring.coreos.com", "v1", "ServiceMonitor"],
    ["monitoring.coreos.com", "v1", "PrometheusRule"],
    ["gateway.networking.k8s.io", "v1", "HTTPRoute"],
    ["inference.networking.k8s.io", "v1", "InferencePool"],
    ["keda.sh", "v1alpha1", "ScaledObject"],
];

/// Pods are made and admitted as in any cluster, and stay pending.
pub struct Kubernetes {
    /// Like a kubelet's probes, it does not check certificates.
    pub client: Client,
    url: String,
    _processes: [Process; 2],
    _etcd: EtcdServer,
    folder: TempDir,
}

impl Kubernetes {
    pub async fn start() -> Self {
        let (etcd, port, folder) =
            (EtcdServer::start().await, Port::reserve(), TempDir::new().unwrap());
        let url = format!("https://{}", port.address());
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": "apiserver.crt"}}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        let key = rcgen::KeyPair::generate().unwrap();
        for (name, contents) in [
            ("kubeconfig", config.to_string()),
            ("tokens.csv", format!("{TOKEN},admin,1,system:masters")),
            ("accounts.key", key.serialize_pem()),
            ("accounts.pub", key.public_key_pem()),
        ] {
            fs::write(folder.path().join(name), contents).unwrap();
        }
        let spawn = |program: &str, flags: &str| {
            Process::spawn(
                Command::new(program).args(flags.split_whitespace()).current_dir(&folder),
            )
        };
        let flags = format!(
            "--etcd-servers={} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
             --secure-port={} --endpoint-reconciler-type=none --cert-dir=. \
             --token-auth-file=tokens.csv --service-account-key-file=accounts.pub \
             --service-account-signing-key-file=accounts.key --service-account-issuer=test \
             --service-cluster-ip-range=10.0.0.0/24",
            etcd.url(),
            port.address().port()
        );
        let mut server = spawn("kube-apiserver", &flags);
        baton_tests::http::install_crypto();
        let client = Client::builder().no_proxy().timeout(PATIENCE);
        let client = client.danger_accept_invalid_certs(true).build().unwrap();
        eventually("the API server is ready", async || {
            assert_eq!(server.status(), None, "the API server has exited");
            let reply = client.get(format!("{url}/readyz")).bearer_auth(TOKEN).send().await;
            reply.ok().filter(|reply| reply.status().is_success())
        })
        .await;
        let flags = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
                     --controllers=deployment,replicaset,statefulset,garbagecollector";
        let controllers = spawn("kube-controller-manager", flags);
        let this = Self { client, url, _processes: [controllers, server], _etcd: etcd, folder };
        join_all(CUSTOM_KINDS.map(|kind| this.define(kind))).await;
        this
    }

    async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Value {
        let mut request = self.client.request(method.clone(), format!("{}{path}", self.url));
        if method == Method::PATCH {
            request = request.header("content-type", "application/merge-patch+json");
        }
        if let Some(body) = body {
            request = request.json(&body);
        }
        let reply = request.bearer_auth(TOKEN).send().await.unwrap();
        assert!(reply.status().is_success(), "{method} {path}: {}", reply.text().await.unwrap());
        reply.json().await.unwrap()
    }

    /// One that admits only pods which meet the strictest of Kubernetes' security standards.
    pub async fn namespace(&self, name: &str) -> Namespace<'_> {
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        let namespace = json!({"metadata": {"name": name, "labels": labels}});
        self.call(Method::POST, "/api/v1/namespaces", Some(namespace)).await;
        Namespace { kubernetes: self, name: name.to_owned() }
    }

    /// Makes a kind known, without its schema.
    async fn define(&self, [group, version, kind]: [&str; 3]) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let versions = json!([{"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}]);
        let definition = json!({
            "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
            "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions},
        });
        let path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
        self.call(Method::POST, path, Some(definition)).await;
        eventually("the kind is served", async || {
            let url = format!("{}/apis/{group}/{version}/{plural}", self.url);
            let reply = self.client.get(url).bearer_auth(TOKEN).send().await.unwrap();
            reply.status().is_success().then_some(())
        })
        .await;
    }
}

pub struct Namespace<'a> {
    pub kubernetes: &'a Kubernetes,
    pub name: String,
}

impl Namespace<'_> {
    /// `kind` is such as `pods` or `apps/v1/deployments`.
    fn path(&self, kind: &str) -> String {
        match kind.rsplit_once('/') {
            Some((group, kind)) => format!("/apis/{group}/namespaces/{}/{kind}", self.name),
            None => format!("/api/v1/namespaces/{}/{kind}", self.name),
        }
    }

    pub async fn list(&self, kind: &str) -> Vec<Value> {
        let mut list = self.kubernetes.call(Method::GET, &self.path(kind), None).await;
        serde_json::from_value(list["items"].take()).unwrap()
    }

    pub async fn get(&self, kind: &str, name: &str) -> Value {
        self.kubernetes.call(Method::GET, &format!("{}/{name}", self.path(kind)), None).await
    }

    pub async fn create(&self, kind: &str, object: Value) {
        self.kubernetes.call(Method::POST, &self.path(kind), Some(object)).await;
    }

    async fn workloads(&self) -> Vec<Value> {
        [self.list(DEPLOYMENTS).await, self.list(SETS).await].concat()
    }

    /// Whether the pods that are asked for are there, up to date and ready, and no others.
    pub async fn is_rolled_out(&self) -> bool {
        self.workloads().await.iter().all(|workload| {
            let (wanted, status) = (&workload["spec"]["replicas"], &workload["status"]);
            let is_wanted = |count| *wanted == status[count].as_u64().unwrap_or(0);
            status["observedGeneration"] == workload["metadata"]["generation"]
                && ["replicas", "updatedReplicas", "readyReplicas"].into_iter().all(is_wanted)
        })
    }

    /// Waits until the controllers have made every pod that is asked for.
    pub async fn pods(&self) -> Vec<Value> {
        let replicas = |owner: &Value| owner["spec"]["replicas"].as_u64().unwrap() as usize;
        let wanted: usize = self.workloads().await.iter().map(replicas).sum();
        eventually(&format!("{} has {wanted} pods", self.name), async || {
            Some(self.list("pods").await).filter(|pods| pods.len() == wanted)
        })
        .await
    }

    pub async fn set_status(&self, pod: &str, status: Value) {
        let path = format!("{}/{pod}/status", self.path("pods"));
        self.kubernetes.call(Method::PATCH, &path, Some(json!({"status": status}))).await;
    }

    /// As an autoscaler does it.
    pub async fn scale(&self, deployment: &str, replicas: u32) {
        let path = format!("{}/{deployment}/scale?fieldManager=autoscaler", self.path(DEPLOYMENTS));
        let scale = json!({"spec": {"replicas": replicas}});
        self.kubernetes.call(Method::PATCH, &path, Some(scale)).await;
    }

    pub async fn create_secret(&self, name: &str, entries: Value) {
        self.create("secrets", json!({"metadata": {"name": name}, "stringData": entries})).await;
    }

    pub async fn secret(&self, name: &str) -> Vec<(String, String)> {
        let secret = self.get("secrets", name).await;
        let decode = |value: &Value| BASE64_STANDARD.decode(value.as_str().unwrap()).unwrap();
        let entries = secret["data"].as_object().unwrap().iter();
        entries
            .map(|(key, value)| (key.clone(), String::from_utf8(decode(value)).unwrap()))
            .collect()
    }

    /// The key that the chart has made for clients.
    pub async fn api_key(&self) -> String {
        self.secret("baton-api-key").await.remove(0).1
    }

    /// Returns what Helm printed, as the error if it failed. `args` are split at spaces.
    pub async fn helm(&self, args: &str) -> Result<String, String> {
        let folder = self.kubernetes.folder.path();
        let mut command = Command::new("helm");
        command.args(args.split_whitespace()).args(["--namespace", &self.name]);
        command.current_dir(root().join("charts/baton"));
        command.env("KUBECONFIG", folder.join("kubeconfig")).env("HOME", folder);
        let mut helm = Process::spawn(&mut command);
        if helm.wait().await.success() { Ok(helm.log()) } else { Err(helm.log()) }
    }

    /// Installs or upgrades the chart with a file of its `values` folder, and `more` on top.
    pub async fn apply(&self, file: &str, more: &Value) -> Result<String, String> {
        self.apply_chart(".", file, more).await
    }

    /// `chart` is a path from the chart's folder, which flags of Helm may follow.
    pub async fn apply_chart(
        &self,
        chart: &str,
        file: &str,
        more: &Value,
    ) -> Result<String, String> {
        let overrides = NamedTempFile::new().unwrap();
        fs::write(&overrides, more.to_string()).unwrap();
        let overrides = overrides.path().display();
        self.helm(&format!(
            "upgrade --install {RELEASE} {chart} -f values/{file}.yaml -f {overrides}"
        ))
        .await
    }
}
