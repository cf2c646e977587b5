//! What goes wrong, and how it is put right.

use std::fmt;

use baton_tests::eventually;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::cluster::{Cluster, ETCD_MEMBERS, GATEWAYS};
use crate::network::Host;

const LOSS_PERCENT: u32 = 5;

pub enum Fault {
    /// With SIGKILL. They are started again in this order.
    Kill(Vec<Host>),
    /// One step of a rolling restart.
    Restart(Host),
    /// From every other host.
    Isolate(Vec<Host>),
    CutLink {
        gateway: usize,
        worker: usize,
    },
    PacketLoss,
}

/// Each round has every kind of fault.
pub fn plan(seed: u64, rounds: u32, workers: usize) -> Vec<Fault> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut any = |count| rng.random_range(0..count);
    let mut faults = Vec::new();
    for _ in 0..rounds {
        let (etcd, worker) = (any(ETCD_MEMBERS), any(workers));
        faults.extend([
            Fault::Kill(vec![Host::Worker(worker), Host::Worker((worker + 1) % workers)]),
            Fault::Kill(vec![Host::Gateway(any(GATEWAYS))]),
            // The worker has to register while that member is still down.
            Fault::Kill(vec![Host::Worker(any(workers)), Host::Etcd(any(ETCD_MEMBERS))]),
            Fault::Isolate(vec![Host::Worker(any(workers))]),
            Fault::CutLink { gateway: any(GATEWAYS), worker: any(workers) },
            Fault::Isolate(vec![Host::Etcd(etcd), Host::Etcd((etcd + 1) % ETCD_MEMBERS)]),
            Fault::PacketLoss,
        ]);
        let members = (0..workers).map(Host::Worker).chain((0..GATEWAYS).map(Host::Gateway));
        faults.extend(members.map(Fault::Restart));
    }
    faults
}

impl Fault {
    pub async fn inflict(&self, cluster: &mut Cluster) {
        match self {
            Self::Kill(hosts) => hosts.iter().for_each(|&host| cluster.kill(host)),
            Self::Restart(host) => cluster.terminate(*host).await,
            Self::Isolate(hosts) => hosts.iter().for_each(|host| host.cut_off(&cluster.hosts())),
            &Self::CutLink { gateway, worker } => {
                Host::Gateway(gateway).cut_off(&[Host::Worker(worker)])
            }
            Self::PacketLoss => {
                cluster.hosts().iter().for_each(|host| host.lose_packets(LOSS_PERCENT))
            }
        }
    }

    /// Waits for the sign that it has struck.
    pub async fn take_effect(&self, cluster: &mut Cluster) {
        match self {
            Self::Kill(_) => {}
            Self::Restart(host) => cluster.wait_for_clean_exit(*host).await,
            Self::Isolate(hosts) => match hosts[..] {
                [Host::Worker(worker)] => {
                    for gateway in 0..GATEWAYS {
                        cluster.wait_until_unlinked(gateway, worker).await;
                    }
                }
                _ => cluster.wait_until_etcd_is(false).await,
            },
            &Self::CutLink { gateway, worker } => {
                cluster.wait_until_unlinked(gateway, worker).await
            }
            Self::PacketLoss => {
                let lost =
                    async || cluster.hosts().into_iter().find(|host| host.packets_lost() > 0);
                eventually("a packet is lost", lost).await;
            }
        }
    }

    pub async fn repair(&self, cluster: &mut Cluster) {
        match self {
            Self::Kill(hosts) => {
                for &host in hosts {
                    cluster.boot(host).await;
                }
            }
            Self::Restart(host) => cluster.boot(*host).await,
            Self::Isolate(_) | Self::CutLink { .. } | Self::PacketLoss => {
                cluster.hosts().into_iter().for_each(Host::heal);
            }
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names =
            |hosts: &[Host]| hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(" and ");
        match self {
            Self::Kill(hosts) => write!(formatter, "kill {}", names(hosts)),
            Self::Restart(host) => write!(formatter, "restart {host}"),
            Self::Isolate(hosts) => write!(formatter, "isolate {}", names(hosts)),
            &Self::CutLink { gateway, worker } => {
                write!(formatter, "part {}", names(&[Host::Gateway(gateway), Host::Worker(worker)]))
            }
            Self::PacketLoss => write!(formatter, "lose {LOSS_PERCENT}% of packets"),
        }
    }
}
