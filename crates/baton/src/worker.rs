//! `baton worker`, and the part of it that `baton serve` runs too.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use baton_api::Readiness;
use baton_cluster::groups::Rendezvous;
use baton_cluster::members::{Limits, Member, Registration, Role};
use baton_engine::Engine;
use baton_proto::link::PROTOCOL_VERSION;
use baton_worker::{
    GroupConfig, HandOffConfig, ModelCard, RepositoryWorker, STALL_LIMIT_DEFAULT, Worker,
    WorkerProcess,
};
use futures::future::{OptionFuture, join};
use tokio::task::spawn_blocking;
use tonic::service::Routes;

use crate::cli::WorkerArgs;
use crate::lifecycle::{Servers, Signals};
use crate::listen::Ports;
use crate::monitor::ProcessMonitor;
use crate::{cluster, load, repository};

/// Works until a signal arrives. An error means that the model did not load or the engine died.
pub async fn run(mut args: WorkerArgs, loader: load::LoadEngines) -> Result<()> {
    let mut signals = Signals::listen()?;
    let placement = args.rank.placement()?;
    ensure!(
        args.model.model.is_some()
            || (args.hand_off.role() == Role::Both && !placement.is_grouped()),
        "--role and --data-parallel-size are for a language model; give MODEL, or leave them out"
    );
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
        repository::start(&args.repository, args.model.names(), &progress.monitor).await?;
        if args.model.model.is_some() {
            let load = move || loader(&args.model, &args.engine, &[placement]);
            start(load, Some(hand_off), &progress.monitor).await?;
        }
        let process = progress.process.get_or_init(|| WorkerProcess {
            model: progress.monitor.workers().first().cloned(),
            repository: progress.monitor.repository.get().cloned(),
        });
        progress.services.get_or_init(|| process.services());
        if let Some(worker) = process.model.as_ref().filter(|_| placement.is_grouped()) {
            let name = &args.rank.data_parallel_group;
            let config = GroupConfig::new(name, Rendezvous::in_etcd(etcd, name), &address);
            worker.join_group(GroupConfig { dialer: dialer.clone(), ..config });
        }
        tokio::select! {
            cause = process.failed() => Err(anyhow!(cause)),
            never = register_while_whole(process, &address, &mut registration, &progress) => match never {},
        }
    };
    let outcome = tokio::select! {
        failed = work => failed,
        error = servers.failed() => Err(error),
        () = signals.next() => Ok(()),
    };

    let drain = async {
        outcome?;
        let Some(process) = progress.process.get() else { return Ok(()) };
        drain(process, &mut signals, args.drain.drain_timeout).await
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
) -> Result<()> {
    let (engines, card) = spawn_blocking(load).await??;
    let start = |engine| Worker::start(engine, card.clone(), STALL_LIMIT_DEFAULT);
    let workers = engines.into_iter().map(start).collect::<Result<Vec<_>, _>>();
    let workers = workers.context("cannot start the step loop")?;
    hand_off.map_or(Ok(()), |config| workers[0].take_role(config))?;
    baton_worker::register_metrics(&workers, &mut monitor.registry());
    monitor.workers.get_or_init(|| workers);
    Ok(())
}

/// The record of a worker that gateways know by `address`.
pub fn member(process: &WorkerProcess, address: &str) -> Member {
    let member = Member {
        id: address.to_owned(),
        role: Role::Repository,
        address: address.to_owned(),
        protocol_version: PROTOCOL_VERSION,
        draining: process.is_draining(),
        repository: process.repository.iter().flat_map(RepositoryWorker::model_names).collect(),
        ..Member::default()
    };
    let Some(worker) = &process.model else { return member };
    let description = worker.describe();
    let limits = description.limits.unwrap_or_default();
    Member {
        role: worker.role(),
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
        ..member
    }
}

/// How far the start has come, which the ports report while it goes on.
#[derive(Clone, Default)]
struct Progress {
    monitor: Arc<ProcessMonitor>,
    /// Set, with `services`, once all has loaded.
    process: Arc<OnceLock<WorkerProcess>>,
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
        let process = self.process.get().ok_or("the worker is loading its model")?;
        if process.is_draining() {
            return Err("the worker is draining".into());
        }
        process.model.iter().try_for_each(Worker::availability)?;
        self.registered.get().ok_or("the worker has not been able to register with etcd yet")?;
        Ok(())
    }
}

/// A rank is in the registry only while its group is whole.
async fn register_while_whole(
    process: &WorkerProcess,
    address: &str,
    registration: &mut Registration,
    progress: &Progress,
) -> Infallible {
    let Some(worker) = &process.model else {
        return stay_registered(process, address, registration, progress).await;
    };
    loop {
        worker.group_is_whole().await;
        tokio::select! {
            never = stay_registered(process, address, registration, progress) => return never,
            () = worker.group_is_lost() => leave(registration).await,
            // The record has the fingerprint.
            () = worker.weights_change() => {}
        }
    }
}

async fn stay_registered(
    process: &WorkerProcess,
    address: &str,
    registration: &mut Registration,
    progress: &Progress,
) -> Infallible {
    let serving = member(process, address);
    registration.publish(&serving).await;
    let model = Vec::from_iter(serving.models().map(|model| model.name)).join(",");
    progress.registered.get_or_init(|| tracing::info!(address, model, "ready"));
    tokio::select! {
        never = registration.keep(&serving) => never,
        () = process.draining() => {
            tracing::info!("draining: this worker takes no new request");
            registration.keep(&member(process, address)).await
        }
    }
}

/// Waits until each stream has moved to another worker or has ended, here and on the other ranks,
/// and until the repository's requests and sequences have ended.
async fn drain(process: &WorkerProcess, signals: &mut Signals, limit: Duration) -> Result<()> {
    process.start_drain();
    let model = process.model.as_ref().map(|worker| join(worker.drained(), worker.drain_group()));
    let repository = process.repository.as_ref().map(RepositoryWorker::drained);
    tokio::select! {
        () = signals.drain_deadline(limit) => Ok(()),
        _ = join(OptionFuture::from(model), OptionFuture::from(repository)) => Ok(()),
        cause = process.failed() => Err(anyhow!(cause)),
    }
}

async fn leave(registration: &mut Registration) {
    if let Err(error) = registration.leave().await {
        tracing::warn!(error = error.to_string(), "cannot unregister; etcd's record will expire");
    }
}
