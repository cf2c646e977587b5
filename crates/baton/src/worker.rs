//! `baton worker`, and the part of it that `baton serve` runs too.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use baton_api::Readiness;
use baton_cluster::groups::Rendezvous;
use baton_cluster::members::{Limits, Member, Registration, Role};
use baton_engine::Engine;
use baton_proto::link::PROTOCOL_VERSION;
use baton_proto::v1::debug_server::DebugServer;
use baton_worker::{GroupConfig, HandOffConfig, ModelCard, STALL_LIMIT_DEFAULT, Worker};
use futures::future::join;
use tokio::task::spawn_blocking;
use tonic::service::Routes;

use crate::cli::WorkerArgs;
use crate::lifecycle::{Servers, Signals};
use crate::listen::Ports;
use crate::monitor::ProcessMonitor;
use crate::{cluster, load};

/// Works until a signal arrives. An error means that the model did not load or the engine died.
pub async fn run(mut args: WorkerArgs, loader: load::LoadEngines) -> Result<()> {
    let mut signals = Signals::listen()?;
    let placement = args.rank.placement()?;
    let dialer = args.listen.security.worker_dialer(args.cluster.name())?;
    let etcd = cluster::connect(args.cluster.config()?).await?;
    let mut registration = Registration::new(etcd.clone());
    let progress = Progress::default();
    let ports = Ports::of_worker(&args.listen, args.cluster.name(), &progress.monitor).await?;
    let bound = ports.grpc.listener.local_addr()?;
    let address = cluster::advertised_address(args.advertise_host.as_ref(), bound)?;
    let hand_off = args.hand_off.config(&etcd, &dialer);
    args.engine.hands_off = hand_off.role != Role::Both;
    let mut servers = progress.serve(ports);

    let work = async {
        let load = move || loader(&args.model, &args.engine, &[placement]);
        let worker = &start(load, Some(hand_off), &progress.monitor).await?[0];
        progress.services.get_or_init(|| services(worker));
        if placement.is_grouped() {
            let name = &args.rank.data_parallel_group;
            let config = GroupConfig::new(name, Rendezvous::in_etcd(etcd, name), &address);
            worker.join_group(GroupConfig { dialer: dialer.clone(), ..config });
        }
        tokio::select! {
            cause = worker.failed() => Err(anyhow!(cause)),
            never = register_while_whole(worker, &address, &mut registration, &progress) => match never {},
        }
    };
    let outcome = tokio::select! {
        failed = work => failed,
        error = servers.failed() => Err(error),
        () = signals.next() => Ok(()),
    };

    let drain = async {
        outcome?;
        let Some(worker) = progress.monitor.workers().first() else { return Ok(()) };
        drain(worker, &mut signals, args.drain.drain_timeout).await
    };
    let (outcome, ()) = tokio::join!(drain, leave(&mut registration));
    servers.end(&progress.monitor).await;
    outcome
}

/// Loads the model and starts a step loop for each engine.
pub async fn start(
    load: impl FnOnce() -> Result<(Vec<Engine>, ModelCard)> + Send + 'static,
    hand_off: Option<HandOffConfig>,
    monitor: &ProcessMonitor,
) -> Result<&[Worker]> {
    let (engines, card) = spawn_blocking(load).await??;
    let start = |engine| Worker::start(engine, card.clone(), STALL_LIMIT_DEFAULT);
    let workers = engines.into_iter().map(start).collect::<Result<Vec<_>, _>>();
    let workers = workers.context("cannot start the step loop")?;
    hand_off.map_or(Ok(()), |config| workers[0].take_role(config))?;
    baton_worker::register_metrics(&workers, &mut monitor.registry());
    Ok(monitor.workers.get_or_init(|| workers))
}

/// What a worker offers to gateways, and to the other ranks of its group.
pub fn services(worker: &Worker) -> Routes {
    Routes::new(worker.link_service())
        .add_service(worker.group_service())
        .add_service(worker.hand_off_service())
        .add_service(DebugServer::new(worker.clone()))
}

/// The record of a worker that gateways know by `address`.
pub fn member(worker: &Worker, address: &str) -> Member {
    let description = worker.describe();
    let limits = description.limits.unwrap_or_default();
    Member {
        id: address.to_owned(),
        role: worker.role(),
        address: address.to_owned(),
        model: description.model,
        aliases: worker.aliases().to_vec(),
        fingerprint: description.fingerprint,
        numerics_class: description.numerics_class,
        limits: Limits {
            max_model_len: limits.max_model_len,
            max_num_seqs: limits.max_num_seqs,
            max_num_batched_tokens: limits.max_num_batched_tokens,
            max_queued_tokens: limits.max_queued_tokens,
        },
        protocol_version: PROTOCOL_VERSION,
        draining: worker.is_draining(),
    }
}

/// How far the start has come, which the ports report while it goes on.
#[derive(Clone, Default)]
struct Progress {
    monitor: Arc<ProcessMonitor>,
    services: Arc<OnceLock<Routes>>,
    /// Stays set while etcd is away, since gateways go on using the worker.
    registered: Arc<OnceLock<()>>,
}

impl Progress {
    fn serve(&self, Ports { http, grpc }: Ports) -> Servers {
        let progress = self.clone();
        let ready: Readiness = Arc::new(move || progress.readiness());
        let (monitor, services) = (self.monitor.clone(), self.services.clone());
        let mut servers = Servers::default();
        let http = baton_api::http::serve_probes(http, monitor, ready.clone(), servers.closing());
        servers.spawn("HTTP", http);
        let grpc = baton_api::grpc::serve_worker(grpc, services, ready, servers.closing());
        servers.spawn("gRPC", grpc);
        servers
    }

    fn readiness(&self) -> Result<(), String> {
        let worker = self.monitor.workers().first().ok_or("the worker is loading its model")?;
        if worker.is_draining() {
            return Err("the worker is draining".into());
        }
        worker.availability()?;
        self.registered.get().ok_or("the worker has not been able to register with etcd yet")?;
        Ok(())
    }
}

/// A rank is in the registry only while its group is whole.
async fn register_while_whole(
    worker: &Worker,
    address: &str,
    registration: &mut Registration,
    progress: &Progress,
) -> Infallible {
    loop {
        worker.group_is_whole().await;
        tokio::select! {
            never = stay_registered(worker, address, registration, progress) => return never,
            () = worker.group_is_lost() => leave(registration).await,
        }
    }
}

async fn stay_registered(
    worker: &Worker,
    address: &str,
    registration: &mut Registration,
    progress: &Progress,
) -> Infallible {
    let serving = member(worker, address);
    registration.publish(&serving).await;
    progress.registered.get_or_init(|| tracing::info!(address, model = serving.model, "ready"));
    tokio::select! {
        never = registration.keep(&serving) => never,
        () = worker.draining() => {
            tracing::info!("draining: this worker takes no new request");
            registration.keep(&member(worker, address)).await
        }
    }
}

/// Waits until each stream has moved to another worker or has ended, here and on the other ranks.
async fn drain(worker: &Worker, signals: &mut Signals, limit: Duration) -> Result<()> {
    worker.start_drain();
    tokio::select! {
        () = signals.drain_deadline(limit) => Ok(()),
        _ = join(worker.drained(), worker.drain_group()) => Ok(()),
        cause = worker.failed() => Err(anyhow!(cause)),
    }
}

async fn leave(registration: &mut Registration) {
    if let Err(error) = registration.leave().await {
        tracing::warn!(error = error.to_string(), "cannot unregister; etcd's record will expire");
    }
}
