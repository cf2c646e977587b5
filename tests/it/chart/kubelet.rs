//! Runs pods as plain processes, with their own arguments, variables and Secrets.
//!
//! Three things stand in for a container. A pod has a loopback address of its own, which replaces
//! `0.0.0.0`. Names of pods and of the gateways' Service are replaced by such addresses. A volume is
//! a temporary folder, which replaces the path that it is mounted at.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use baton_tests::{Process, baton, eventually};
use serde_json::Value;
use tempfile::TempDir;

use super::kubernetes::{Namespace, RELEASE};
use super::{component, items, name, text};

pub struct Pod {
    pub manifest: Value,
    pub ip: Ipv4Addr,
    pub process: Process,
    _volumes: TempDir,
}

pub struct Kubelet<'a> {
    namespace: &'a Namespace<'a>,
    /// Text in arguments and variables, and what stands in for it.
    names: Vec<(String, String)>,
    pub pods: Vec<Pod>,
}

impl<'a> Kubelet<'a> {
    /// Starts every pod of the namespace at once, and waits until each passes its probes.
    pub async fn run_all(namespace: &'a Namespace<'a>) -> Self {
        let pods = namespace.pods().await.into_iter().map(|pod| (pod, new_ip()));
        let pods: Vec<_> = pods.collect();
        let mut names = Vec::new();
        for (pod, ip) in &pods {
            if let Some(service) = pod["spec"]["subdomain"].as_str() {
                let host = format!("{}.{service}.{}.svc", name(pod), namespace.name);
                names.push((host, ip.to_string()));
            }
            if component(pod) == "gateway" {
                names.push((format!("//{RELEASE}:"), format!("//{ip}:")));
            }
        }
        let mut kubelet = Self { namespace, names, pods: Vec::new() };
        for (pod, ip) in pods {
            let pod = kubelet.start(pod, ip).await;
            kubelet.pods.push(pod);
        }
        for pod in &mut kubelet.pods {
            for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
                pod.pass(probe, namespace).await;
            }
        }
        kubelet
    }

    /// Runs `helm test`, and its pod for it. Returns the pod's log, as the error if it failed.
    pub async fn helm_test(&self) -> Result<String, String> {
        let run_pod = async {
            let find = async || {
                let is_new = |pod: &Value| pod["status"]["phase"] == "Pending";
                let mut pods = self.namespace.list("pods").await.into_iter();
                pods.find(|pod| component(pod) == "test" && is_new(pod))
            };
            let mut pod = self.start(eventually("the test has a pod", find).await, new_ip()).await;
            let phase = if pod.process.wait().await.success() { "Succeeded" } else { "Failed" };
            self.namespace.set_phase(name(&pod.manifest), phase).await;
            pod.process.log()
        };
        let command = format!("test {RELEASE}");
        let (verdict, log) = tokio::join!(self.namespace.helm(&command), run_pod);
        verdict.map(|_| log.clone()).map_err(|helm| helm + &log)
    }

    async fn start(&self, manifest: Value, ip: Ipv4Addr) -> Pod {
        let [container] = items(&manifest["spec"]["containers"]) else { panic!("{manifest}") };
        let volumes = TempDir::new().unwrap();
        let mounts = self.mount(&manifest, container, &volumes).await;
        let mut variables: Vec<(String, String)> = Vec::new();
        let expand = |given: &str, variables: &[(String, String)]| {
            let mut value = given.replace("0.0.0.0", &ip.to_string());
            for (name, known) in variables {
                value = value.replace(&format!("$({name})"), known);
            }
            for (name, address) in &self.names {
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
        Pod { manifest, ip, process, _volumes: volumes }
    }

    /// Returns each mount's path with its folder.
    async fn mount(&self, pod: &Value, container: &Value, all: &TempDir) -> Vec<(String, String)> {
        let mut mounts = Vec::new();
        for mount in items(&container["volumeMounts"]) {
            let folder = all.path().join(text(&mount["name"]));
            fs::create_dir(&folder).unwrap();
            let mut volumes = items(&pod["spec"]["volumes"]).iter();
            let volume = volumes.find(|volume| volume["name"] == mount["name"]).unwrap();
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
    async fn pass(&mut self, probe: &str, namespace: &Namespace<'_>) {
        let container = &self.manifest["spec"]["containers"][0];
        let Some(get) = container[probe].get("httpGet") else { return };
        let port = items(&container["ports"]).iter().find(|port| port["name"] == get["port"]);
        let (scheme, port) = (text(&get["scheme"]), &port.unwrap()["containerPort"]);
        let url = format!("{scheme}://{}:{port}{}", self.ip, text(&get["path"]));
        eventually(&format!("{} passes its {probe}", name(&self.manifest)), async || {
            assert_eq!(self.process.status(), None, "the container has exited");
            let reply = namespace.kubernetes.client.get(&url).send().await;
            reply.ok().filter(|reply| reply.status().is_success())
        })
        .await;
    }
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
