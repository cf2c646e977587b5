//! Runs pods as plain processes, with their own arguments, variables and Secrets.
//!
//! Three things stand in for a container. A pod has a loopback address of its own, which replaces
//! `0.0.0.0`. Names of pods and of the gateways' Service are replaced by such addresses. A volume is
//! a temporary folder, which replaces the path that it is mounted at.

use std::collections::HashMap;
use std::fs;
use std::net::Ipv4Addr;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use baton_tests::{Process, baton, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::kubernetes::{Namespace, RELEASE, SETS};
use super::{component, items, name, text};

/// An etcd without a quorum is slow to answer, and its other members may not have been started yet.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Pod {
    pub manifest: Value,
    pub ip: Ipv4Addr,
    pub process: Process,
    is_ready: bool,
    _volumes: TempDir,
}

pub struct Kubelet<'a> {
    namespace: &'a Namespace<'a>,
    pub pods: Vec<Pod>,
    /// By the pod's name, since a member of a StatefulSet keeps its name when it is replaced.
    ips: HashMap<String, Ipv4Addr>,
    /// A folder for each persistent volume claim.
    claims: TempDir,
}

impl<'a> Kubelet<'a> {
    pub async fn run_all(namespace: &'a Namespace<'a>) -> Self {
        let claims = TempDir::new().unwrap();
        let mut kubelet = Self { namespace, pods: Vec::new(), ips: HashMap::new(), claims };
        kubelet.settle().await;
        kubelet
    }

    /// Starts and stops pods as the controllers ask, until every rollout is complete.
    pub async fn settle(&mut self) {
        eventually("every rollout is complete", async || {
            let is_complete = self.namespace.is_rolled_out().await;
            let mut wanted = self.namespace.list("pods").await;
            wanted.retain(|pod| component(pod) != "test");
            let is_gone = |pod: &mut Pod| !wanted.iter().any(|it| pod.is(it));
            for mut pod in self.pods.extract_if(.., is_gone).collect::<Vec<_>>() {
                pod.stop().await;
            }
            wanted.retain(|it| !self.pods.iter().any(|pod| pod.is(it)));
            for manifest in wanted {
                let pod = self.start(manifest).await;
                self.pods.push(pod);
            }
            for pod in self.pods.iter_mut().filter(|pod| !pod.is_ready) {
                pod.probe(self.namespace).await;
            }
            is_complete.then_some(())
        })
        .await;
    }

    pub fn pods_of(&self, wanted: &str) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(move |pod| component(&pod.manifest) == wanted)
    }

    /// The pods that clients call.
    pub fn fronts(&self) -> impl Iterator<Item = &Pod> {
        self.pods_of("gateway").chain(self.pods_of("server"))
    }

    /// Runs `helm test`, and its pod for it. Returns the pod's log, as the error if it failed.
    pub async fn helm_test(&mut self) -> Result<String, String> {
        let namespace = self.namespace;
        let run_pod = async {
            let find = async || {
                let is_new = |pod: &Value| pod["status"]["phase"] == "Pending";
                let mut pods = namespace.list("pods").await.into_iter();
                pods.find(|pod| component(pod) == "test" && is_new(pod))
            };
            let mut pod = self.start(eventually("the test has a pod", find).await).await;
            let phase = if pod.process.wait().await.success() { "Succeeded" } else { "Failed" };
            namespace.set_status(name(&pod.manifest), json!({"phase": phase})).await;
            pod.process.log()
        };
        let command = format!("test {RELEASE}");
        let (verdict, log) = tokio::join!(namespace.helm(&command), run_pod);
        verdict.map(|_| log.clone()).map_err(|helm| helm + &log)
    }

    fn ip_of(&mut self, pod: &str) -> Ipv4Addr {
        *self.ips.entry(pod.to_owned()).or_insert_with(new_ip)
    }

    /// Text in arguments and variables, and the address that stands in for it.
    async fn host_names(&mut self) -> Vec<(String, String)> {
        let service = |pod: &Pod| (format!("//{RELEASE}:"), format!("//{}:", pod.ip));
        let mut names = Vec::from_iter(self.fronts().next().map(service));
        for set in self.namespace.list(SETS).await {
            for index in 0..set["spec"]["replicas"].as_u64().unwrap() {
                let (pod, service) =
                    (format!("{}-{index}", name(&set)), &set["spec"]["serviceName"]);
                let host = format!("{pod}.{}.{}.svc", text(service), self.namespace.name);
                names.push((host, self.ip_of(&pod).to_string()));
            }
        }
        names
    }

    async fn start(&mut self, manifest: Value) -> Pod {
        let (ip, names) = (self.ip_of(name(&manifest)), self.host_names().await);
        let [container] = items(&manifest["spec"]["containers"]) else { panic!("{manifest}") };
        let volumes = TempDir::new().unwrap();
        let mounts = self.mount(&manifest, container, &volumes).await;
        let mut variables: Vec<(String, String)> = Vec::new();
        let expand = |given: &str, variables: &[(String, String)]| {
            let mut value = expand_variables(given, variables).replace("0.0.0.0", &ip.to_string());
            for (name, address) in &names {
                value = value.replace(name, address);
            }
            for (path, folder) in &mounts {
                if given.starts_with(path) || given.contains(&format!("={path}")) {
                    value = value.replacen(path, folder, 1);
                }
            }
            value
        };
        for variable in items(&container["env"]) {
            let value = match variable["value"].as_str() {
                Some(value) => Some(expand(value, &variables)),
                None => self.look_up(&variable["valueFrom"], &manifest, ip).await,
            };
            variables.extend(value.map(|value| (text(&variable["name"]).to_owned(), value)));
        }
        let args = items(&container["args"]).iter().map(|arg| expand(text(arg), &variables));
        let mut command = match container["command"][0].as_str() {
            Some(program) => Command::new(program),
            None => baton([""; 0]),
        };
        let process = Process::spawn(command.args(args).envs(variables.iter().cloned()));
        Pod { manifest, ip, process, is_ready: false, _volumes: volumes }
    }

    /// Returns each mount's path with its folder.
    async fn mount(&self, pod: &Value, container: &Value, all: &TempDir) -> Vec<(String, String)> {
        let mut mounts = Vec::new();
        for mount in items(&container["volumeMounts"]) {
            let mut volumes = items(&pod["spec"]["volumes"]).iter();
            let volume = volumes.find(|volume| volume["name"] == mount["name"]).unwrap();
            let folder = match volume["persistentVolumeClaim"]["claimName"].as_str() {
                Some(claim) => self.claims.path().join(claim),
                None => all.path().join(text(&mount["name"])),
            };
            fs::create_dir_all(&folder).unwrap();
            if let Some(secret) = volume["secret"]["secretName"].as_str() {
                for (key, contents) in self.namespace.secret(secret).await {
                    fs::write(folder.join(key), contents).unwrap();
                }
            }
            // The machine's own stands in for this one, since it may hold the models.
            if mount["mountPath"] != "/tmp" {
                mounts.push((text(&mount["mountPath"]).to_owned(), folder.display().to_string()));
            }
        }
        mounts
    }

    async fn look_up(&self, source: &Value, pod: &Value, ip: Ipv4Addr) -> Option<String> {
        if let Some(reference) = source.get("secretKeyRef") {
            let mut entries = self.namespace.secret(text(&reference["name"])).await.into_iter();
            let value = entries.find(|(key, _)| reference["key"] == **key).map(|(_, value)| value);
            assert!(value.is_some() || reference["optional"] == true, "there is no {reference}");
            return value;
        }
        Some(match text(&source["fieldRef"]["fieldPath"]) {
            "metadata.name" => name(pod).to_owned(),
            "status.podIP" => ip.to_string(),
            label => text(&pod["metadata"]["labels"][label.split('\'').nth(1).unwrap()]).to_owned(),
        })
    }
}

impl Pod {
    fn is(&self, manifest: &Value) -> bool {
        self.manifest["metadata"]["uid"] == manifest["metadata"]["uid"]
    }

    /// Tells the API server that the pod is ready, if it passes every probe.
    async fn probe(&mut self, namespace: &Namespace<'_>) {
        assert_eq!(self.process.status(), None, "{} has exited", name(&self.manifest));
        let container = &self.manifest["spec"]["containers"][0];
        let probes = ["startupProbe", "readinessProbe", "livenessProbe"];
        for get in probes.into_iter().filter_map(|probe| container[probe].get("httpGet")) {
            let port = items(&container["ports"]).iter().find(|port| port["name"] == get["port"]);
            let (scheme, port) = (text(&get["scheme"]), &port.unwrap()["containerPort"]);
            let url = format!("{scheme}://{}:{port}{}", self.ip, text(&get["path"]));
            let request = namespace.kubernetes.client.get(&url).timeout(PROBE_TIMEOUT);
            if !request.send().await.is_ok_and(|reply| reply.status().is_success()) {
                return;
            }
        }
        let status =
            json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        namespace.set_status(name(&self.manifest), status).await;
        self.is_ready = true;
    }

    pub async fn stop(&mut self) -> ExitStatus {
        self.process.signal("TERM");
        self.process.wait().await
    }
}

/// Kubernetes replaces `$(NAME)`, and reads `$$` as a dollar sign.
fn expand_variables(given: &str, variables: &[(String, String)]) -> String {
    let expand = |part: &str| {
        let replace =
            |part: String, (name, value): &(_, String)| part.replace(&format!("$({name})"), value);
        variables.iter().fold(part.to_owned(), replace)
    };
    given.split("$$").map(expand).collect::<Vec<_>>().join("$")
}

/// One that no other pod has, of this run or of another on the machine.
fn new_ip() -> Ipv4Addr {
    static PODS: AtomicU8 = AtomicU8::new(2);
    pod_ip(PODS.fetch_add(1, Ordering::Relaxed))
}

pub fn pod_ip(index: u8) -> Ipv4Addr {
    let [.., high, low] = std::process::id().to_be_bytes();
    Ipv4Addr::new(127, high | 0x80, low, index)
}
