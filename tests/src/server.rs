//! A running `baton serve`, `baton gateway` or `baton worker`.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::Path;

use baton_proto::v1::DescribeWorkerResponse;

use crate::grpc::Grpc;
use crate::http::Http;
use crate::{Process, baton, eventually};

pub struct Server {
    pub process: Process,
    pub http: Http,
    pub grpc: Grpc,
}

impl Server {
    /// Serves `model` on free ports, and waits until it is ready.
    pub async fn serve(model: impl AsRef<Path>, flags: &str) -> Self {
        Self::ready(Self::spawn(model, &format!("--port 0 --grpc-port 0 {flags}"))).await
    }

    /// Starts `baton serve` with `flags` split at spaces, on the CPU unless they name a device.
    pub fn spawn(model: impl AsRef<Path>, flags: &str) -> Process {
        let flags = flags.split_whitespace();
        let command = [OsStr::new("serve"), model.as_ref().as_os_str()];
        let mut command = baton(command.into_iter().chain(flags.map(OsStr::new)));
        Process::spawn(command.env("BATON_DEVICE", "cpu"))
    }

    pub async fn listening(mut process: Process) -> Self {
        let (http, grpc) = Self::addresses(&mut process).await;
        Self { process, http: Http::new(http), grpc: Grpc::connect(grpc).await }
    }

    /// Learns the HTTP and gRPC addresses of `process` from its log.
    pub async fn addresses(process: &mut Process) -> (SocketAddr, SocketAddr) {
        let line = process.wait_for_line("listening").await;
        let address = |key| -> SocketAddr {
            let value = line.split([' ', '"', '\n']).find_map(|word| word.strip_prefix(key));
            value.unwrap().parse().unwrap()
        };
        (address("http="), address("grpc="))
    }

    /// Like [`Server::listening`], and waits until it is ready.
    pub async fn ready(process: Process) -> Self {
        let mut server = Self::listening(process).await;
        server.wait_until_ready().await;
        server
    }

    pub async fn is_ready(&self) -> bool {
        self.http.get("/ready").send().await.is_ok_and(|reply| reply.status().is_success())
    }

    pub async fn wait_until_ready(&mut self) {
        eventually("the server is ready", async || {
            assert_eq!(self.process.status(), None, "the server has exited");
            self.is_ready().await.then_some(())
        })
        .await;
    }

    /// What a gateway calls this worker, unless it was given `--advertise-host`.
    pub fn name(&self) -> String {
        self.grpc.address.to_string()
    }

    /// Waits until this gateway has links to exactly `count` workers.
    pub async fn wait_for_workers(&self, count: u32) {
        self.wait_for_metric(r#"baton_workers{role="both"}"#, count.into()).await;
    }

    pub async fn wait_for_metric(&self, series: &str, want: f64) {
        let has_value = async || (self.http.metric(series).await == want).then_some(());
        eventually(&format!("{series} is {want}"), has_value).await;
    }

    /// Waits until the worker has this many requests running and waiting.
    pub async fn wait_for_load(&self, running: u32, waiting: u32) -> DescribeWorkerResponse {
        eventually(&format!("{running} requests run and {waiting} wait"), async || {
            let worker = self.grpc.describe_worker().await;
            let load = worker.load.unwrap();
            (load.requests_running == running && load.requests_waiting == waiting).then_some(worker)
        })
        .await
    }

    /// Waits until the worker has no request and no page is held.
    pub async fn wait_until_idle(&self) -> DescribeWorkerResponse {
        eventually("the pool is whole", async || {
            let worker = self.wait_for_load(0, 0).await;
            (worker.pool.unwrap().held_pages == 0).then_some(worker)
        })
        .await
    }
}
