//! Data-parallel groups of real processes, and the checks that run on every device.

mod failover;
mod link;
mod uneven;

use std::path::PathBuf;
use std::pin::pin;
use std::process::Command;
use std::time::Duration;

use baton_proto::v1::GroupStatus;
use futures::future::join_all;

pub use self::failover::{Fault, Streams, check_failover, compare_streams};
pub use self::link::{Direct, request};
pub use self::uneven::check_uneven_load;
use crate::models::fixture;
use crate::{Cluster, PATIENCE, Process, Server};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    /// Every worker on the first card.
    Gpu,
}

impl Device {
    /// Runs one stage of a check. If it takes too long, every process's log is shown.
    pub async fn stage<T>(self, what: &str, work: impl Future<Output = T>) -> T {
        let patience = if self == Self::Gpu { Duration::from_secs(40) } else { PATIENCE };
        println!("waiting until {what}");
        // Pinned here, so that the processes in it are dropped by the panic and not before.
        let work = pin!(work);
        let outcome = tokio::time::timeout(patience, work).await;
        outcome.unwrap_or_else(|_| panic!("gave up after {patience:?} of waiting until {what}"))
    }
}

/// How to start the ranks of a group, and a worker like them outside it.
pub struct Group {
    pub cluster: Cluster,
    pub device: Device,
    pub size: u32,
    model: PathBuf,
    flags: String,
    /// Set unless the group is told otherwise.
    pub expert_parallel: bool,
}

impl Group {
    /// With a tiny `model`, and `flags` for every worker.
    pub async fn new(device: Device, model: &str, size: u32, flags: &str) -> Self {
        let (cluster, model) = (Cluster::start().await, fixture(model));
        Self { cluster, device, size, model, flags: flags.to_owned(), expert_parallel: true }
    }

    /// Starts every rank, and waits until the group is whole.
    pub async fn form(&self) -> Vec<Server> {
        let mut ranks = join_all((0..self.size).map(|rank| self.rank(rank, ""))).await;
        self.until_ready(&mut ranks).await;
        ranks
    }

    pub async fn until_ready(&self, ranks: &mut [Server]) {
        let ready = join_all(ranks.iter_mut().map(Server::wait_until_ready));
        self.device.stage("the group is whole", ready).await;
    }

    /// Starts one rank, and waits until it has loaded the model.
    pub async fn rank(&self, rank: u32, flags: &str) -> Server {
        let shared = if self.expert_parallel { "--enable-expert-parallel" } else { "" };
        let place = format!("--data-parallel-size {} --data-parallel-rank {rank}", self.size);
        let mut command = self.command(&format!("{place} {shared} {flags}"));
        // NCCL refuses two ranks on one card unless it takes them for two hosts.
        command.env("NCCL_HOSTID", format!("rank-{rank}"));
        command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
        let mut process = Process::spawn(&mut command);
        self.device.stage("a rank has its model", process.wait_for_line("loaded the model")).await;
        Server::listening(process).await
    }

    /// Starts a worker that is in no group, and waits until it has registered.
    pub async fn outsider(&self) -> Server {
        let ready = Server::ready(Process::spawn(&mut self.command("")));
        self.device.stage("a worker outside the group is ready", ready).await
    }

    fn command(&self, flags: &str) -> Command {
        let device =
            if self.device == Device::Gpu { "--device cuda:0 --deterministic" } else { "" };
        self.cluster.worker_command(&self.model, &format!("{device} {} {flags}", self.flags))
    }
}

pub async fn status(rank: &Server) -> GroupStatus {
    rank.grpc.describe_worker().await.group.expect("the worker is a rank")
}
