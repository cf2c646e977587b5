//! Containers that are confined as the chart asks.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{self, Command};
use std::sync::atomic::{AtomicU32, Ordering};

use baton_tests::run_client;
use tempfile::NamedTempFile;

/// Without the second flag, Podman would add the writable folders that Kubernetes does not.
const CONFINED: &str = "--read-only --read-only-tmpfs=false --cap-drop=all \
                        --security-opt=no-new-privileges";
/// Podman's default limits may be more than this process can grant.
const RUN: &str = "run --rm --pull=never --ulimit=nofile=4096 --ulimit=nproc=4096";

/// A `podman run` that still needs its image.
fn run(network: &str) -> Command {
    let mut command = Command::new("podman");
    command.args(RUN.split_whitespace()).args(CONFINED.split_whitespace());
    command.args(["--network", network]);
    command
}

/// A container with no network.
pub fn alone() -> Command {
    run("none")
}

/// A loopback that containers share, and nothing else. They end when it is dropped.
pub struct Network {
    /// The container that holds it open.
    holder: String,
    hosts: NamedTempFile,
}

impl Network {
    /// Each of `hosts` is a name for 127.0.0.1.
    pub async fn new(image: &str, hosts: &[&str]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        let holder = format!("baton-test-{}-{count}", process::id());
        let network = Self { holder, hosts: NamedTempFile::new().unwrap() };
        fs::write(&network.hosts, format!("127.0.0.1 localhost {}\n", hosts.join(" "))).unwrap();
        fs::set_permissions(&network.hosts, Permissions::from_mode(0o644)).unwrap();
        let mut holder = alone();
        holder.args(["--detach", "--name", &network.holder, "--entrypoint=sleep", image, "1h"]);
        run_client(&mut holder).await;
        network
    }

    /// A container in this network.
    pub fn container(&self) -> Command {
        let mut command = run(&format!("container:{}", self.holder));
        command.arg(format!("--volume={}:/etc/hosts:ro", self.hosts.path().display()));
        command
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let remove = ["rm", "--force", "--depend", "--volumes", "--time=0", &self.holder];
        Command::new("podman").args(remove).output().ok();
    }
}
