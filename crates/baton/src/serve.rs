//! `baton serve`: a gateway and a worker in one process.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use baton_engine::Engine;
use baton_gateway::{Gateway, transport};
use baton_proto::v1::debug_server::DebugServer;
use baton_worker::{ModelCard, STALL_LIMIT_DEFAULT, Worker};
use futures::FutureExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use crate::cli::{ListenArgs, ServeArgs};
use crate::monitor::ProcessMonitor;
use crate::{listen, load};

/// How long running requests may go on after a signal.
const GRACE: Duration = Duration::from_secs(20);
/// How long those that are left then get to hear of their failure, and the device to be released.
const FAREWELL: Duration = Duration::from_secs(3);
/// What the gateway calls its one worker.
const WORKER_NAME: &str = "local";

/// Serves until a signal arrives. An error means that the model did not load or the engine died.
pub async fn run(args: ServeArgs) -> Result<()> {
    let mut signals = Signals::listen()?;
    let monitor = Arc::new(ProcessMonitor::default());
    let gateway = Gateway::new(&mut monitor.registry());
    let mut fronts = Fronts::start(&args.listen, &gateway, &monitor).await?;
    let load = move || load::engine(&args.model, &args.engine);
    let mut worker = tokio::spawn(run_worker(load, gateway, monitor.clone()));

    let until_signal_and_grace = async {
        tokio::select! {
            ended = fronts.join() => return ended.and(Err(anyhow!("the servers stopped"))),
            () = signals.next() => {}
        }
        tracing::info!("stopping: running requests have {GRACE:?}, or until the next signal");
        fronts.closing.cancel();
        tokio::select! {
            ended = fronts.join() => ended,
            () = signals.next() => Ok(()),
            () = sleep(GRACE) => Ok(()),
        }
    };
    let outcome = tokio::select! {
        outcome = until_signal_and_grace => outcome,
        ended = &mut worker => Err(ended.map_or_else(Into::into, |Err(error)| error)),
    };

    fronts.closing.cancel();
    let stop_worker = spawn_blocking(move || monitor.worker.get().map(Worker::stop));
    if timeout(FAREWELL, async { tokio::join!(stop_worker, fronts.join()) }).await.is_err() {
        tracing::warn!("leaving without waiting for the last step or the last connections");
    }
    outcome
}

/// Loads the model, then serves `gateway` until the engine stops.
async fn run_worker(
    load: impl FnOnce() -> Result<(Engine, ModelCard)> + Send + 'static,
    gateway: Gateway,
    monitor: Arc<ProcessMonitor>,
) -> Result<Infallible> {
    let (engine, card) = spawn_blocking(load).await??;
    let worker = Worker::start(engine, card, STALL_LIMIT_DEFAULT, &mut monitor.registry())
        .context("cannot start the step loop")?;
    let worker = monitor.worker.get_or_init(|| worker);

    let routes = Routes::new(worker.link_service()).add_service(DebugServer::new(worker.clone()));
    let link_error = gateway.use_worker(WORKER_NAME, transport::in_process(routes)).await;
    // An engine that dies ends its links, and knows the cause better than they do.
    match worker.failed().now_or_never() {
        Some(cause) => bail!(cause),
        None => bail!(link_error),
    }
}

/// The HTTP and gRPC servers.
struct Fronts {
    servers: JoinSet<Result<()>>,
    /// Closes the ports; each server then ends with its last request.
    closing: CancellationToken,
}

impl Fronts {
    async fn start(
        args: &ListenArgs,
        gateway: &Gateway,
        monitor: &Arc<ProcessMonitor>,
    ) -> Result<Self> {
        listen::raise_open_file_limit();
        let http = listen::bind(&args.host, args.port, "--port").await?;
        let grpc = listen::bind(&args.host, args.grpc_port, "--grpc-port").await?;
        // Scripts read the ports from this line.
        tracing::info!("listening http={} grpc={}", http.local_addr()?, grpc.local_addr()?);

        let closing = CancellationToken::new();
        let closed = || closing.clone().cancelled_owned();
        let http = baton_api::http::serve(http, gateway.clone(), monitor.clone(), closed());
        let grpc = baton_api::grpc::serve(grpc, gateway.clone(), closed());
        let mut servers = JoinSet::new();
        servers.spawn(http.map(|ended| ended.context("the HTTP server failed")));
        servers.spawn(grpc.map(|ended| ended.context("the gRPC server failed")));
        Ok(Self { servers, closing })
    }

    /// Waits until both servers have ended, or one has failed.
    async fn join(&mut self) -> Result<()> {
        while let Some(ended) = self.servers.join_next().await {
            ended??;
        }
        Ok(())
    }
}

/// Ctrl-C and SIGTERM.
struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        let interrupt = listen(SignalKind::interrupt())?;
        Ok(Self { interrupt, terminate: listen(SignalKind::terminate())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_api::Monitor;
    use baton_engine::DeviceError;
    use baton_gateway::testing::{soon, text_files};
    use baton_gateway::{GenerateRequest, Prompt};
    use futures::StreamExt;

    use super::*;

    #[tokio::test]
    async fn an_engine_that_dies_ends_the_server_and_its_requests_with_the_cause() {
        let load = || {
            let fault = || Err(DeviceError("bus fault".into()));
            let card = ModelCard { text_files: text_files(), ..Default::default() };
            Ok((baton_sim::Setup::new(8).engine_on(fault)?, card))
        };
        let monitor = Arc::new(ProcessMonitor::default());
        let gateway = Gateway::new(&mut monitor.registry());
        assert_eq!((monitor.liveness(), gateway.is_ready()), (Ok(()), false));

        let client = async {
            gateway.readiness().any(async |ready| ready).await;
            gateway.generate(GenerateRequest::new(Prompt::text("Hi"))).await?.collect_all().await
        };
        let server = run_worker(load, gateway.clone(), monitor.clone());
        let (Err(ended), answer) = soon(futures::future::join(server, client)).await;
        let liveness = monitor.liveness().unwrap_err();
        for message in [ended.to_string(), answer.unwrap_err().to_string(), liveness] {
            assert!(message.contains("bus fault"), "{message}");
        }
        assert!(!gateway.is_ready());
    }
}
