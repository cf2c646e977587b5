//! `baton serve`: a gateway and a worker, or all the ranks of a group, in one process.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use baton_api::grpc::Cluster;
use baton_cluster::groups::Rendezvous;
use baton_cluster::members::Roster;
use baton_gateway::{Gateway, Sessions, transport};
use baton_worker::{GroupConfig, Worker, WorkerProcess};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::transport::Channel;

use crate::cli::ServeArgs;
use crate::gateway::Fronts;
use crate::lifecycle::Signals;
use crate::monitor::ProcessMonitor;
use crate::{load, repository, sessions, telemetry, worker};

/// What the gateway calls its one worker. A group has this name, and its ranks `local-0` and so on.
const WORKER_NAME: &str = "local";
/// Keeps a link that fails again and again from spinning.
const RELINK_DELAY: Duration = Duration::from_millis(100);

/// Serves until a signal arrives. An error means that the model did not load or the engine died.
pub async fn run(args: ServeArgs) -> Result<()> {
    let signals = Signals::listen()?;
    let monitor = Arc::new(ProcessMonitor::default());
    let gateway = Gateway::new(&mut monitor.registry());
    let (publish, roster) = watch::channel(Roster::default());
    let cluster = Cluster { name: String::new(), roster };
    let store = sessions::open(&args.sessions, &args.listen, args.etcd.config()?).await?;
    telemetry::watch_sessions(store.clone(), &mut monitor.registry());
    let sessions = Sessions::new(gateway.clone(), store);
    let idle_limit = args.sessions.sequence_idle_limit();
    let fronts =
        Fronts::start(&args.listen, sessions, idle_limit, cluster, monitor.clone()).await?;
    let drain_timeout = args.drain.drain_timeout;
    let work = async move {
        // First, so that the language model sizes its cache by the memory that is left.
        repository::start(&args.repository, args.model.names(), &monitor).await?;
        if args.model.model.is_some() {
            let load = move || load::engines(&args.model, &args.engine, &args.group.placements());
            worker::start(load, None, &monitor).await?;
        }
        supply(&gateway, &monitor, publish).await
    };
    fronts.serve(signals, drain_timeout, work).await
}

/// Serves `gateway` with what the process has loaded, until an engine stops.
async fn supply(
    gateway: &Gateway,
    monitor: &ProcessMonitor,
    roster: watch::Sender<Roster>,
) -> Result<Infallible> {
    let (workers, repository) = (monitor.workers(), monitor.repository.get());
    let mut processes: BTreeMap<_, WorkerProcess> =
        workers.iter().map(|one| (name(one), one.clone().into())).collect();
    if let Some(repository) = repository {
        gateway.wait_for(processes.keys().cloned(), WORKER_NAME);
        processes.entry(WORKER_NAME.into()).or_default().repository = Some(repository.clone());
    }
    roster.send_replace(processes.iter().map(|(name, it)| worker::member(it, name)).collect());
    let connect = |one| (name(one), transport::in_process(processes[&name(one)].services()));
    let channels: HashMap<_, _> = workers.iter().map(connect).collect();
    let rendezvous = Rendezvous::in_memory();
    let mut links = FuturesUnordered::new();
    for worker in workers {
        if worker.placement().is_grouped() {
            let config = GroupConfig::new(WORKER_NAME, rendezvous.clone(), &name(worker));
            worker.join_group(GroupConfig { in_process: channels.clone(), ..config });
        }
        links.push(keep_linked(gateway, worker, channels[&name(worker)].clone()).boxed());
    }
    if let Some(repository) = repository {
        let link = gateway.use_repository(WORKER_NAME, Arc::new(repository.clone()));
        links.push(link.map(|error| Err(error.into())).boxed());
    }
    links.next().await.expect("there is a model or a repository")
}

fn name(worker: &Worker) -> String {
    match worker.placement() {
        placement if placement.is_grouped() => format!("{WORKER_NAME}-{}", placement.rank),
        _ => WORKER_NAME.to_owned(),
    }
}

/// A rank's link ends with each epoch of its group.
async fn keep_linked(gateway: &Gateway, worker: &Worker, channel: Channel) -> Result<Infallible> {
    loop {
        tokio::select! {
            () = worker.group_is_whole() => {}
            cause = worker.failed() => bail!(cause),
        }
        let link_error = gateway.use_worker(&name(worker), channel.clone()).await;
        // An engine that dies ends its links, and knows the cause better than they do.
        match worker.failed().now_or_never() {
            Some(cause) => bail!(cause),
            None if worker.placement().is_grouped() => sleep(RELINK_DELAY).await,
            None => bail!(link_error),
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_api::Monitor;
    use baton_core::{Placement, StepOutput};
    use baton_engine::{Collective, DeviceError, Engine, HostCollective, JoinContext};
    use baton_gateway::testing::{soon, text_files};
    use baton_gateway::{GenerateRequest, Prompt};
    use baton_sim::RankDevice;
    use baton_worker::ModelCard;

    use super::*;

    async fn run_workers(
        load: fn() -> Result<(Vec<Engine>, ModelCard)>,
        gateway: &Gateway,
        monitor: &ProcessMonitor,
    ) -> Result<Infallible> {
        worker::start(load, None, monitor).await?;
        supply(gateway, monitor, watch::Sender::default()).await
    }

    #[tokio::test]
    async fn an_engine_that_dies_ends_the_server_and_its_requests_with_the_cause() {
        let load = || {
            let fault = || Err(DeviceError("bus fault".into()));
            let card = ModelCard { text_files: text_files(), ..Default::default() };
            Ok((vec![baton_sim::Setup::new(8).engine_on(fault)?], card))
        };
        let monitor = Arc::new(ProcessMonitor::default());
        let gateway = Gateway::new(&mut monitor.registry());
        assert_eq!((monitor.liveness(), gateway.is_ready()), (Ok(()), false));

        let client = async {
            gateway.readiness().any(async |ready| ready).await;
            gateway.generate(GenerateRequest::new(Prompt::text("Hi"))).await?.collect_all().await
        };
        let server = run_workers(load, &gateway, &monitor);
        let (Err(ended), answer) = soon(futures::future::join(server, client)).await;
        let liveness = monitor.liveness().unwrap_err();
        for message in [ended.to_string(), answer.unwrap_err().to_string(), liveness] {
            assert!(message.contains("bus fault"), "{message}");
        }
        assert!(!gateway.is_ready());
    }

    /// Fails its first step if it has a `fault`.
    struct Rank {
        fault: Option<DeviceError>,
    }

    impl RankDevice for Rank {
        fn join(&mut self, context: &JoinContext) -> Result<Box<dyn Collective>, DeviceError> {
            Ok(Box::new(HostCollective { exchange: context.exchange.clone(), ranks: 2 }))
        }

        fn collect(&mut self, _: &mut StepOutput) -> Result<(), DeviceError> {
            self.fault.take().map_or(Ok(()), Err)
        }
    }

    #[tokio::test]
    async fn a_group_that_comes_apart_fails_its_requests_and_serves_again() {
        let load = || {
            let rank = |rank| {
                let fault = (rank == 1).then(|| DeviceError("bus fault".into()));
                let placement = Placement { rank, size: 2, expert_parallel: false };
                baton_sim::Setup::new(8).rank(placement, Rank { fault })
            };
            Ok((
                vec![rank(0), rank(1)],
                ModelCard { text_files: text_files(), ..Default::default() },
            ))
        };
        let monitor = Arc::new(ProcessMonitor::default());
        let gateway = Gateway::new(&mut monitor.registry());
        let ask = async || {
            gateway.readiness().any(async |ready| ready).await;
            let request =
                GenerateRequest { max_tokens: Some(1), ..GenerateRequest::new(Prompt::text("Hi")) };
            gateway.generate(request).await?.collect_all().await
        };
        let client = async {
            let error = ask().await.unwrap_err().to_string();
            assert!(error.contains("bus fault"), "{error}");
            while ask().await.is_err() {
                sleep(RELINK_DELAY).await;
            }
        };
        let server = run_workers(load, &gateway, &monitor);
        tokio::select! {
            Err(ended) = server => panic!("{ended}"),
            () = soon(client) => assert_eq!(monitor.liveness(), Ok(())),
        }
    }
}
