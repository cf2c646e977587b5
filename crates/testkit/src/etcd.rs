//! A real etcd of one member.

use std::net::SocketAddr;
use std::process::Command;

use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::{Port, Process, eventually};

/// Keeps its port and its data from one start to the next.
pub struct EtcdServer {
    process: Option<Process>,
    client_port: Port,
    peer_port: Port,
    data: TempDir,
    flags: Vec<String>,
}

impl EtcdServer {
    pub async fn start() -> Self {
        Self::start_with("").await
    }

    /// With `flags` split at spaces. Given `--cert-file`, it serves TLS.
    pub async fn start_with(flags: &str) -> Self {
        let mut server = Self {
            process: None,
            client_port: Port::reserve(),
            peer_port: Port::reserve(),
            data: TempDir::new().unwrap(),
            flags: flags.split_whitespace().map(str::to_owned).collect(),
        };
        server.restart().await;
        server
    }

    pub fn address(&self) -> SocketAddr {
        self.client_port.address()
    }

    pub fn url(&self) -> String {
        let secure = self.flags.iter().any(|flag| flag.starts_with("--cert-file"));
        format!("{}://{}", if secure { "https" } else { "http" }, self.address())
    }

    /// As by `kill -9`.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Stops it if it runs, starts it, and waits until it serves.
    pub async fn restart(&mut self) {
        self.stop();
        let (client, peer) = (self.url(), format!("http://{}", self.peer_port.address()));
        let mut command = Command::new("etcd");
        command
            .arg("--data-dir")
            .arg(self.data.path().join("data"))
            .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
            .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
            .args(["--initial-cluster", &format!("default={peer}")])
            // A quick election, and no waiting for a disk that other tests keep busy.
            .args(["--heartbeat-interval=20", "--election-timeout=200", "--unsafe-no-fsync"])
            .args(&self.flags);
        let process = self.process.insert(Process::spawn(&mut command));
        process.wait_for_line("ready to serve client requests").await;
        eventually("etcd listens", async || TcpStream::connect(self.address()).await.ok()).await;
    }

    /// As by SIGSTOP: connections stay open, and nothing answers.
    pub fn freeze(&self) {
        self.process.as_ref().expect("etcd runs").signal("STOP");
    }

    pub fn thaw(&self) {
        self.process.as_ref().expect("etcd runs").signal("CONT");
    }

    /// Lets in only `user`, to the keys under `prefix`, and `root` with the password `root`.
    pub async fn require_password(&self, user: &str, password: &str, prefix: &str) {
        for command in [
            "user add root:root",
            &format!("user add {user}:{password}"),
            &format!("role add {user}"),
            &format!("role grant-permission {user} --prefix readwrite {prefix}"),
            &format!("user grant-role {user} {user}"),
            "auth enable",
        ] {
            self.ctl(command).await;
        }
    }

    /// Discards all history.
    pub async fn compact(&self) {
        let fields = self.ctl("put compacted now --write-out fields").await;
        let revision = fields.lines().find_map(|line| line.strip_prefix(r#""Revision" : "#));
        self.ctl(&format!("compact --physical {}", revision.unwrap())).await;
    }

    /// Runs `etcdctl` with `args` split at spaces, and returns what it printed.
    pub async fn ctl(&self, args: &str) -> String {
        let mut command = Command::new("etcdctl");
        command.args(["--endpoints", &self.url(), "--dial-timeout=60s", "--command-timeout=60s"]);
        let mut client = Process::spawn(command.args(args.split_whitespace()));
        assert!(client.wait().await.success(), "etcdctl {args} failed");
        client.log()
    }
}
