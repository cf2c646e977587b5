//! Turns the pods that the chart renders into containers, with their arguments and variables as
//! they are. All pods share one loopback, so there can be one of each kind.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_tests::{root, run_client};
use serde_json::Value;
use tempfile::TempDir;

use crate::podman::Network;

/// The names that the pods dial.
pub const HOSTS: [&str; 2] = ["baton", "baton-etcd-0.baton-etcd.default.svc"];

pub struct Release {
    objects: Vec<Value>,
    volumes: TempDir,
}

impl Release {
    /// Renders `cpu-trial.yaml`, with this image.
    pub async fn render(repository: &str, tag: &str) -> Self {
        let mut helm = Command::new("helm");
        helm.args("template baton . --namespace default -f values/cpu-trial.yaml".split(' '));
        helm.arg(format!("--set=image.repository={repository},image.tag={tag}"));
        let rendered = run_client(helm.current_dir(root().join("charts/baton"))).await;
        let objects = serde_saphyr::from_str_multiple(&rendered).unwrap();
        Self { objects, volumes: TempDir::new().unwrap() }
    }

    /// The spec of the pods of a component.
    pub fn pod(&self, component: &str) -> &Value {
        let is_wanted = |object: &&Value| {
            ["Deployment", "StatefulSet", "Pod"].contains(&text(&object["kind"]))
                && object["metadata"]["labels"]["app.kubernetes.io/component"] == component
        };
        let spec = &self.objects.iter().find(is_wanted).unwrap()["spec"];
        spec.pointer("/template/spec").unwrap_or(spec)
    }

    pub fn secret(&self, name: &str) -> Vec<(&str, String)> {
        let is_wanted = |it: &&Value| it["kind"] == "Secret" && it["metadata"]["name"] == name;
        let entries = self.objects.iter().find(is_wanted).unwrap()["data"].as_object().unwrap();
        let decode = |value| String::from_utf8(BASE64_STANDARD.decode(text(value)).unwrap());
        entries.iter().map(|(key, value)| (key.as_str(), decode(value).unwrap())).collect()
    }

    /// The folder behind a pod's volume, in which any user may write.
    pub fn volume(&self, component: &str, name: &str) -> PathBuf {
        let folder = self.volumes.path().join(format!("{component}-{name}"));
        fs::create_dir_all(&folder).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        folder
    }

    /// The container of one of Baton's pods.
    pub fn container(&self, component: &str, network: &Network) -> Command {
        let image = text(&self.pod(component)["containers"][0]["image"]);
        self.complete(network.container(), component, image)
    }

    /// etcd's own image would need a registry, so its program is mounted in `image`.
    pub fn etcd(&self, program: &Path, image: &str, network: &Network) -> Command {
        let mut podman = network.container();
        podman.arg(format!("--volume={}:/usr/local/bin/etcd:ro", program.display()));
        self.complete(podman, "etcd", image)
    }

    fn complete(&self, mut podman: Command, component: &str, image: &str) -> Command {
        let pod = self.pod(component);
        let (container, user) = (&pod["containers"][0], &pod["securityContext"]);
        podman.arg(format!("--user={}:{}", user["runAsUser"], user["runAsGroup"]));
        for mount in items(&container["volumeMounts"]) {
            let folder = self.volume(component, text(&mount["name"]));
            let volume = items(&pod["volumes"]).iter().find(|it| it["name"] == mount["name"]);
            let secret = volume.and_then(|volume| volume["secret"]["secretName"].as_str());
            for (key, contents) in secret.iter().flat_map(|name| self.secret(name)) {
                fs::write(folder.join(key), contents).unwrap();
            }
            let mode = if mount["readOnly"] == true { "ro" } else { "rw" };
            let path = text(&mount["mountPath"]);
            podman.arg(format!("--volume={}:{path}:{mode}", folder.display()));
        }
        let mut variables = Vec::new();
        for variable in items(&container["env"]) {
            let value = match variable["value"].as_str() {
                Some(value) => Some(expand(value, &variables)),
                None => self.look_up(&variable["valueFrom"], component),
            };
            variables.extend(value.map(|value| (text(&variable["name"]), value)));
        }
        podman.args(variables.iter().map(|(name, value)| format!("--env={name}={value}")));
        podman.args(container.get("command").map(|command| format!("--entrypoint={command}")));
        podman.arg(image);
        podman.args(items(&container["args"]).iter().map(|arg| expand(text(arg), &variables)));
        podman
    }

    fn look_up(&self, source: &Value, component: &str) -> Option<String> {
        if let Some(reference) = source.get("secretKeyRef") {
            let mut entries = self.secret(text(&reference["name"])).into_iter();
            return entries.find(|(key, _)| reference["key"] == *key).map(|(_, value)| value);
        }
        match text(&source["fieldRef"]["fieldPath"]) {
            "metadata.name" => Some(format!("baton-{component}-0")),
            "status.podIP" => Some("127.0.0.1".to_owned()),
            other => panic!("nothing stands in for {other}"),
        }
    }
}

/// Replaces each `$(NAME)`.
fn expand(given: &str, variables: &[(&str, String)]) -> String {
    let replace =
        |all: String, (name, value): &(_, String)| all.replace(&format!("$({name})"), value);
    variables.iter().fold(given.to_owned(), replace)
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
