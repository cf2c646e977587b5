//! Workers and gateways around a real etcd.

use std::path::Path;
use std::process::Command;

use crate::{EtcdServer, Process, Server, baton};

/// Its processes belong to the caller, who can signal, drop and replace them.
pub struct Cluster {
    pub etcd: EtcdServer,
}

impl Cluster {
    pub async fn start() -> Self {
        Self { etcd: EtcdServer::start().await }
    }

    /// Starts a worker on the CPU, and waits until it has registered.
    pub async fn worker(&self, model: impl AsRef<Path>, flags: &str) -> Server {
        Server::ready(Process::spawn(&mut self.worker_command(model, flags))).await
    }

    /// Starts a gateway, and waits until it has links to `workers` workers.
    pub async fn gateway(&self, workers: u32, flags: &str) -> Server {
        let process = Process::spawn(&mut self.command("gateway", flags));
        let gateway = Server::listening(process).await;
        gateway.wait_for_workers(workers).await;
        gateway
    }

    /// With one thread, since several workers share the machine.
    pub fn worker_command(&self, model: impl AsRef<Path>, flags: &str) -> Command {
        let mut command = self.command("worker", "");
        command.arg(model.as_ref()).args(flags.split_whitespace());
        command.env("BATON_DEVICE", "cpu").env("BATON_THREADS", "1");
        command
    }

    /// With `flags` split at spaces. Free ports and this etcd come from variables, which a flag
    /// overrides.
    pub fn command(&self, subcommand: &str, flags: &str) -> Command {
        let mut command = baton([subcommand].into_iter().chain(flags.split_whitespace()));
        command.env("BATON_PORT", "0").env("BATON_GRPC_PORT", "0");
        command.env("BATON_ETCD_ENDPOINTS", self.etcd.url());
        command
    }
}
