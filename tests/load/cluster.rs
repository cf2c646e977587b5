//! Three members of etcd, two gateways and the workers, each on a host of its own.

use std::process::Command;

use baton_proto::v1::{ClusterWorker, MemberState};
use baton_tests::models::tiny;
use baton_tests::{Process, Server, baton, eventually};
use tempfile::TempDir;

use crate::network::Host;
use crate::traffic::Balancer;

pub const ETCD_MEMBERS: usize = 3;
pub const GATEWAYS: usize = 2;
/// With a pool so small that pages are evicted all the time, and requests are preempted.
const WORKER_FLAGS: &str = "--device cpu --threads 1 --kv-cache-tokens 1024";

/// A process that is down is `None`.
pub struct Cluster {
    etcd: Vec<Option<Process>>,
    gateways: Vec<Option<Server>>,
    workers: Vec<Option<Server>>,
    worker_flags: Vec<String>,
    balancer: Balancer,
    etcd_data: TempDir,
}

impl Cluster {
    pub async fn start(workers: usize, worker_flags: Vec<String>) -> Self {
        fn down<T>(count: usize) -> Vec<Option<T>> {
            (0..count).map(|_| None).collect()
        }
        let mut cluster = Self {
            etcd: down(ETCD_MEMBERS),
            gateways: down(GATEWAYS),
            workers: down(workers),
            worker_flags,
            balancer: Balancer::default(),
            etcd_data: TempDir::new().unwrap(),
        };
        cluster.hosts().into_iter().for_each(Host::plug_in);
        for host in cluster.hosts() {
            cluster.boot(host).await;
        }
        cluster.wait_until_whole().await;
        cluster
    }

    /// In the order in which they can start.
    pub fn hosts(&self) -> Vec<Host> {
        let etcd = (0..ETCD_MEMBERS).map(Host::Etcd);
        let workers = (0..self.workers.len()).map(Host::Worker);
        etcd.chain(workers).chain((0..GATEWAYS).map(Host::Gateway)).collect()
    }

    pub fn balancer(&self) -> Balancer {
        self.balancer.clone()
    }

    /// A worker or a gateway is waited for until it is ready.
    pub async fn boot(&mut self, host: Host) {
        let spawn = |command: &Command| Process::spawn(&mut host.command(command));
        match host {
            Host::Etcd(index) => self.etcd[index] = Some(spawn(&self.etcd_command(host))),
            Host::Worker(index) => {
                let mut command = member_command("worker", host);
                command.arg(tiny()).args(WORKER_FLAGS.split(' ')).args(&self.worker_flags);
                self.workers[index] = Some(Server::ready(spawn(&command)).await);
            }
            Host::Gateway(index) => {
                let gateway = Server::ready(spawn(&member_command("gateway", host))).await;
                self.balancer.add(index, gateway.grpc.clone());
                self.gateways[index] = Some(gateway);
            }
        }
    }

    fn etcd_command(&self, host: Host) -> Command {
        let peer = |host: Host| format!("http://{}:2380", host.address());
        let members =
            (0..ETCD_MEMBERS).map(Host::Etcd).map(|host| format!("{host}={}", peer(host)));
        let (name, client, peer) = (host.to_string(), etcd_url(host), peer(host));
        let mut command = Command::new("etcd");
        command
            .args(["--name", &name, "--unsafe-no-fsync", "--data-dir"])
            .arg(self.etcd_data.path().join(&name))
            .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
            .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
            .args(["--initial-cluster", &members.collect::<Vec<_>>().join(",")]);
        command
    }

    /// With SIGKILL.
    pub fn kill(&mut self, host: Host) {
        match host {
            Host::Etcd(index) => self.etcd[index] = None,
            Host::Worker(index) => self.workers[index] = None,
            Host::Gateway(index) => {
                self.balancer.condemn(index);
                self.gateways[index] = None;
            }
        }
    }

    /// With SIGTERM. A gateway is taken off the load balancer first, as in a rollout.
    pub async fn terminate(&mut self, host: Host) {
        if let Host::Gateway(index) = host {
            self.balancer.remove(index).await;
        }
        self.process(host).signal("TERM");
    }

    pub async fn wait_for_clean_exit(&mut self, host: Host) {
        let status = self.process(host).wait().await;
        assert!(status.success(), "{host} ended with {status}");
    }

    fn process(&mut self, host: Host) -> &mut Process {
        let process = match host {
            Host::Etcd(index) => self.etcd[index].as_mut(),
            Host::Gateway(index) => self.gateways[index].as_mut().map(|it| &mut it.process),
            Host::Worker(index) => self.workers[index].as_mut().map(|it| &mut it.process),
        };
        process.expect("it is up")
    }

    fn gateway(&self, index: usize) -> &Server {
        self.gateways[index].as_ref().expect("it is up")
    }

    pub async fn wait_until_unlinked(&self, gateway: usize, worker: usize) {
        let name = self.workers[worker].as_ref().expect("it is up").name();
        eventually("the gateway gives the worker up", async || {
            let workers = self.gateway(gateway).grpc.describe_cluster().await.workers;
            workers.iter().all(|worker| worker.name != name || !is_ready(worker)).then_some(())
        })
        .await;
    }

    /// It is healthy when each member has a quorum.
    pub async fn wait_until_etcd_is(&self, healthy: bool) {
        eventually("etcd's health changes", async || {
            let mut health = Command::new("etcdctl");
            health.args(["--endpoints", &etcd_endpoints(), "endpoint", "health"]);
            (Process::spawn(&mut health).wait().await.success() == healthy).then_some(())
        })
        .await;
    }

    /// Until etcd is healthy and each gateway has all workers. No process may have exited.
    pub async fn wait_until_whole(&mut self) {
        for host in self.hosts() {
            assert_eq!(self.process(host).status(), None, "{host} has exited");
        }
        self.wait_until_etcd_is(true).await;
        for index in 0..GATEWAYS {
            eventually("the gateway has every worker", async || {
                let workers = self.gateway(index).grpc.describe_cluster().await.workers;
                let whole = workers.iter().filter(|worker| worker.registered && is_ready(worker));
                (whole.count() == self.workers.len()).then_some(())
            })
            .await;
        }
    }

    pub async fn wait_until_idle(&self) {
        for worker in self.workers.iter().flatten() {
            worker.wait_until_idle().await;
        }
    }

    /// Each gateway's count of requests that have moved.
    pub async fn failovers(&self) -> Vec<u64> {
        let mut counts = Vec::new();
        for index in 0..GATEWAYS {
            counts.push(self.gateway(index).http.metric("baton_failovers_total").await as u64);
        }
        counts
    }

    /// A gateway that has restarted counts from zero.
    pub async fn failovers_since(&self, earlier: Vec<u64>) -> u64 {
        let counts = self.failovers().await.into_iter().zip(earlier);
        counts.map(|(now, earlier)| now.saturating_sub(earlier)).sum()
    }
}

fn is_ready(worker: &ClusterWorker) -> bool {
    worker.state() == MemberState::Ready
}

fn etcd_url(host: Host) -> String {
    format!("http://{}:2379", host.address())
}

fn etcd_endpoints() -> String {
    (0..ETCD_MEMBERS).map(Host::Etcd).map(etcd_url).collect::<Vec<_>>().join(",")
}

fn member_command(role: &str, host: Host) -> Command {
    let mut command = baton([role, "--host", &host.address()]);
    // The test's own client asks the workers directly, and only this run can reach their network.
    command.args(["--etcd-endpoints", &etcd_endpoints(), "--no-cluster-token"]);
    command
}
