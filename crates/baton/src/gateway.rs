//! `baton gateway`, and the part of it that `baton serve` runs too.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_api::Readiness;
use baton_api::access::{Port, Terms};
use baton_api::grpc::Cluster;
use baton_cluster::members::{Member, Roster, follow};
use baton_gateway::{Gateway, Sessions};
use baton_media::{FETCH_TIMEOUT, Fetcher};
use baton_worker::Worker;
use futures::StreamExt;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::cli::GatewayArgs;
use crate::lifecycle::{Servers, Signals};
use crate::listen::{ListenArgs, Ports};
use crate::monitor::ProcessMonitor;
use crate::{cluster, sessions, telemetry};

/// Serves every model that has a worker, until a signal arrives.
pub async fn run(args: GatewayArgs) -> Result<()> {
    let signals = Signals::listen()?;
    let dialer = args.listen.security.gateway_dialer(args.cluster.name())?;
    let config = args.cluster.config()?;
    let etcd = cluster::connect(config.clone()).await?;
    let store = sessions::open(&args.sessions, &args.listen, config).await?;
    let monitor = Arc::new(ProcessMonitor::default());
    let gateway = Gateway::with_dialer(&mut monitor.registry(), dialer);
    gateway.set_remote_prefill_min_tokens(args.remote_prefill_min_tokens);
    gateway.set_scale_from_zero_timeout(args.scale_from_zero_timeout);
    gateway.expect_models(args.expect_model);

    let unheard = Roster::outdated("etcd has not answered yet");
    let (publish, roster) = watch::channel(unheard);
    let cluster = Cluster { name: etcd.cluster().to_owned(), roster: roster.clone() };
    gateway.share_sequences(etcd.clone());
    tokio::spawn(follow(etcd, publish));
    telemetry::watch_etcd(roster.clone(), &mut monitor.registry());
    telemetry::watch_sessions(store.clone(), &mut monitor.registry());
    let sessions = Sessions::new(gateway.clone(), store);
    let idle_limit = args.sessions.sequence_idle_limit();
    let fronts = Fronts::start(&args.listen, sessions, idle_limit, cluster, monitor).await?;
    fronts.serve(signals, args.drain.drain_timeout, link_to_members(gateway, roster)).await
}

async fn link_to_members(
    gateway: Gateway,
    mut roster: watch::Receiver<Roster>,
) -> Result<Infallible> {
    roster.wait_for(|roster| roster.problem.is_none()).await?;
    loop {
        let listed = roster.borrow_and_update().clone();
        // Workers first, or a gateway that holds requests would be ready before it had tried them.
        let addresses = |has: fn(&&Member) -> bool| {
            listed.members().filter(has).map(|member| member.address.clone())
        };
        gateway.set_workers_and_repositories(
            addresses(|member| member.has_language_model()),
            addresses(|member| !member.repository.is_empty()),
        );
        let with_model = listed.members().filter(|member| member.has_language_model());
        gateway.set_registered(with_model.map(|it| (it.address.clone(), it.model.clone())));
        let (tensors, language): (Vec<_>, _) = listed.models().partition(|it| it.takes_tensors);
        gateway.set_tensor_models(tensors.into_iter().map(|model| model.name));
        gateway.set_models(language.into_iter().map(|model| (model.name, model.aliases)));
        roster.changed().await?;
    }
}

/// The ports that clients use.
pub struct Fronts {
    servers: Servers,
    monitor: Arc<ProcessMonitor>,
}

impl Fronts {
    pub async fn start(
        args: &ListenArgs,
        sessions: Sessions,
        sequence_idle_limit: Duration,
        cluster: Cluster,
        monitor: Arc<ProcessMonitor>,
    ) -> Result<Self> {
        let fetcher = Fetcher::new(args.allowed_media_domains.clone(), FETCH_TIMEOUT)
            .context("cannot set up HTTPS for --allowed-media-domains; install CA certificates")?;
        sessions.gateway().fetch_images_with(fetcher);
        sessions.gateway().set_max_pause_wait(args.max_pause_wait);
        let Ports { http, grpc } = Ports::for_clients(args, &monitor).await?;
        let mut servers = Servers::default();
        let (socket, terms) = (http.listener.as_fd().try_clone_to_owned()?, http.terms.clone());
        tokio::spawn(probes_while_stopping(socket, terms, monitor.clone(), servers.closing()));
        let scheme = if http.terms.tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", http.listener.local_addr()?);
        tokio::spawn(log_when_ready(sessions.gateway().clone(), url));
        let http = baton_api::http::serve(
            http,
            sessions.clone(),
            sequence_idle_limit,
            monitor.clone(),
            servers.closing(),
        );
        servers.spawn("HTTP", http);
        let grpc =
            baton_api::grpc::serve(grpc, sessions, cluster, sequence_idle_limit, servers.closing());
        servers.spawn("gRPC", grpc);
        Ok(Self { servers, monitor })
    }

    /// Serves until a signal arrives and the running requests have ended. `workers` keeps the
    /// gateway supplied meanwhile, and ends the process if it fails.
    pub async fn serve(
        mut self,
        mut signals: Signals,
        drain_timeout: Duration,
        workers: impl Future<Output = Result<Infallible>> + Send + 'static,
    ) -> Result<()> {
        // A task of its own, since it may hold a link that is needed to the very end.
        let workers = tokio::spawn(workers);
        let until_drained = async {
            tokio::select! {
                error = self.servers.failed() => return Err(error),
                () = signals.next() => {}
            }
            // Only a call on the ports that are now closing could resume these workers.
            let is_paused = self.monitor.workers().iter().any(Worker::is_paused);
            if is_paused && self.monitor.repository.get().is_none() {
                return Ok(());
            }
            tokio::select! {
                closed = self.servers.close() => closed,
                () = signals.drain_deadline(drain_timeout) => Ok(()),
            }
        };
        let outcome = tokio::select! {
            outcome = until_drained => outcome,
            ended = workers => Err(ended.map_or_else(Into::into, |Err(error)| error)),
        };
        self.servers.end(&self.monitor).await;
        outcome
    }
}

/// Tells the operator where to send requests, and how each model's answers will be parsed.
async fn log_when_ready(gateway: Gateway, url: String) {
    gateway.readiness().any(async |is_ready| is_ready).await;
    for card in gateway.models() {
        let tools = card.tool_format.map_or("none".into(), |format| format.to_string());
        let reasoning = card.reasoning_format.map_or("none".into(), |format| format.to_string());
        tracing::info!(
            model = card.name,
            max_model_len = card.max_model_len,
            tool_call_parser = tools,
            reasoning_parser = reasoning,
            "ready at {url}/v1"
        );
    }
    for model in gateway.tensor_models() {
        tracing::info!(model = model.name, version = model.version, "ready at {url}/v2");
    }
    for model in gateway.models_at_zero() {
        tracing::info!(model, "ready at {url}/v1; requests wait for the model to get a worker");
    }
}

/// Takes over the HTTP port once the API has let go of it, so that a stopping gateway is seen to be
/// live and unready, and its metrics can still be read.
async fn probes_while_stopping(
    socket: OwnedFd,
    terms: Terms,
    monitor: Arc<ProcessMonitor>,
    closing: impl Future<Output = ()>,
) -> io::Result<()> {
    closing.await;
    let readiness: Readiness = Arc::new(|| Err("this gateway is stopping; use another".into()));
    let listener = TcpListener::from_std(socket.into())?;
    baton_api::http::serve_probes(Port { listener, terms }, monitor, readiness, pending()).await
}
