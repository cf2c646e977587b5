//! Prefill and generation workers as real processes, and the checks that run on every device.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, GenerateResponse, Sampling, Tokens};
use futures::future::join_all;

use crate::groups::{self, Device};
use crate::grpc::greedy;
use crate::{Cluster, Process, Server, eventually};

pub const PAGE: u32 = 16;
/// Makes prompts of a few pages take several chunks, and several reads.
pub const SMALL_STEPS: &str = "--max-num-batched-tokens 64 --max-num-seqs 8";
const SMALL_READS: &str = "--kv-transfer-chunk-size 32K --kv-transfer-streams 2";

/// How to start the processes of a cluster that hands off every prompt.
pub struct Pools {
    pub cluster: Cluster,
    pub device: Device,
    model: PathBuf,
    flags: String,
}

impl Pools {
    /// `flags` are for every worker, and for [`Pools::solo`].
    pub async fn new(device: Device, model: impl AsRef<Path>, flags: &str) -> Self {
        let gpu = "--device cuda:0 --deterministic --kv-cache-tokens 32K";
        let flags = format!("{} {flags}", if device == Device::Gpu { gpu } else { "" });
        Self { cluster: Cluster::start().await, device, model: model.as_ref().into(), flags }
    }

    /// One worker outside the cluster, whose answers are the right ones.
    pub async fn solo(&self) -> Server {
        self.device.stage("one worker is ready", Server::serve(&self.model, &self.flags)).await
    }

    pub fn spawn(&self, role: &str, flags: &str) -> Process {
        let flags = format!("--role {role} {SMALL_READS} {} {flags}", self.flags);
        let mut command = self.cluster.worker_command(&self.model, &flags);
        // NCCL refuses two ranks on one card unless it takes them for two hosts.
        command.env("NCCL_HOSTID", role);
        Process::spawn(command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1"))
    }

    pub async fn worker(&self, role: &str, flags: &str) -> Server {
        self.device.stage("a worker is ready", Server::ready(self.spawn(role, flags))).await
    }

    pub async fn gateway(&self) -> Server {
        self.cluster.gateway(0, "--remote-prefill-min-tokens 1").await
    }

    /// A gateway, a prefill worker and a generation worker, with `flags` for both workers.
    pub async fn start(&self, flags: &str) -> [Server; 3] {
        let (prefill, generation) =
            (self.worker("prefill", flags), self.worker("generation", flags));
        let (gateway, prefill, generation) = tokio::join!(self.gateway(), prefill, generation);
        self.device.stage("a hand-off works", until_handing_off(&gateway, &[&generation])).await;
        [gateway, prefill, generation]
    }
}

/// A worker's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub ok: u32,
    pub fallback: u32,
    pub grpc_bytes: u64,
    pub nccl_bytes: u64,
    pub computed: u32,
}

impl Counts {
    pub async fn of(generation: &Server) -> Self {
        let metric = |name| generation.http.metric(name);
        Self {
            ok: metric(r#"baton_handoffs_total{outcome="ok"}"#).await as u32,
            fallback: metric(r#"baton_handoffs_total{outcome="fallback"}"#).await as u32,
            grpc_bytes: metric(r#"baton_handoff_bytes_total{transport="grpc"}"#).await as u64,
            nccl_bytes: metric(r#"baton_handoff_bytes_total{transport="nccl"}"#).await as u64,
            computed: computed(generation).await,
        }
    }

    /// What has been added to these, once the worker is idle.
    pub async fn gained(self, generation: &Server) -> Self {
        generation.wait_until_idle().await;
        let now = Self::of(generation).await;
        Self {
            ok: now.ok - self.ok,
            fallback: now.fallback - self.fallback,
            grpc_bytes: now.grpc_bytes - self.grpc_bytes,
            nccl_bytes: now.nccl_bytes - self.nccl_bytes,
            computed: now.computed - self.computed,
        }
    }
}

pub async fn computed(worker: &Server) -> u32 {
    worker.http.metric("baton_prefill_tokens_total").await as u32
}

/// Greedy, on a prompt that shares no page with any other of these.
pub fn fresh(prompt_tokens: u32, max_tokens: u32) -> GenerateRequest {
    static SEED: AtomicU32 = AtomicU32::new(0);
    let ids = groups::request(SEED.fetch_add(1, Ordering::Relaxed), prompt_tokens, 1).tokens;
    let input = Some(Input::Tokens(Tokens { ids }));
    GenerateRequest { input, logprobs: Some(2), ..greedy("", max_tokens) }
}

pub fn seeded(request: GenerateRequest) -> GenerateRequest {
    let sampling = Sampling { temperature: Some(1.0), seed: Some(7), ..Sampling::default() };
    GenerateRequest { sampling: Some(sampling), ..request }
}

/// The whole answer, less what may differ between equal ones.
pub async fn answer(server: &Server, request: &GenerateRequest) -> GenerateResponse {
    content(server.grpc.generate(request.clone()).await.unwrap())
}

pub fn content(mut answer: GenerateResponse) -> GenerateResponse {
    answer.request_id.clear();
    answer.seed = None;
    answer.usage.as_mut().expect("it is complete").cached_tokens = 0;
    answer
}

/// Sends prompts until each of these workers has had a hand-off, so that all know of each other.
pub async fn until_handing_off(gateway: &Server, generation: &[&Server]) {
    let counts = || join_all(generation.iter().map(|worker| Counts::of(worker)));
    let before = counts().await;
    eventually("every generation worker has had a hand-off", async || {
        gateway.grpc.generate(fresh(2 * PAGE, 2)).await.ok()?;
        counts().await.iter().zip(&before).all(|(now, before)| now.ok > before.ok).then_some(())
    })
    .await;
    join_all(generation.iter().map(|worker| worker.wait_until_idle())).await;
}

/// Prompts one below, at and one above the ends of pages and of chunks, and then a crowd of them.
pub async fn check_boundaries(device: Device, model: &Path, flags: &str, transport: &str) {
    let pools = Pools::new(device, model, &format!("{SMALL_STEPS} {flags}")).await;
    let flags = format!("--kv-transport {transport}");
    let (solo, [gateway, prefill, generation]) = tokio::join!(pools.solo(), pools.start(&flags));

    for len in [16, 32, 64, 128, 320].into_iter().flat_map(|end| end - 1..=end + 1) {
        for request in [fresh(len, 20), seeded(fresh(len, 20))] {
            let (before, remote) = (Counts::of(&generation).await, computed(&prefill).await);
            assert_eq!(answer(&gateway, &request).await, answer(&solo, &request).await, "{len}");
            let gained = before.gained(&generation).await;
            // What is left of the last page, and the first new token.
            assert_eq!(
                (gained.ok, gained.fallback, gained.computed),
                (1, 0, len % PAGE + 1),
                "{len}"
            );
            assert_eq!(computed(&prefill).await - remote, len);
            let moved = [gained.grpc_bytes > 0, gained.nccl_bytes > 0];
            assert_eq!(moved, ["grpc", "nccl"].map(|name| name == transport && len >= PAGE));
        }
    }

    let crowd: Vec<_> = (0..8).map(|at| seeded(fresh(40 + 19 * at, 50))).collect();
    let ask = |server| join_all(crowd.iter().map(move |request| answer(server, request)));
    let before = Counts::of(&generation).await;
    assert_eq!(ask(&gateway).await, ask(&solo).await);
    assert_eq!(before.gained(&generation).await.ok, 8);
    prefill.wait_until_idle().await;
}

/// A prefill worker is frozen and then killed while long prompts are on their way, and replaced.
pub async fn check_lost_prefill_worker(device: Device, model: &Path, transport: &str) {
    let pools = Pools::new(device, model, "--max-num-batched-tokens 256 --max-num-seqs 8").await;
    let flags = format!("--kv-transport {transport}");
    let (solo, [gateway, mut prefill, generation]) =
        tokio::join!(pools.solo(), pools.start(&flags));
    for signal in ["STOP", "KILL"] {
        let crowd: Vec<_> = (0..3).map(|_| seeded(fresh(1300, 20))).collect();
        let ask = |server| join_all(crowd.iter().map(move |request| answer(server, request)));
        let before = computed(&prefill).await;
        let strike = async {
            let has_begun = async || (computed(&prefill).await > before).then_some(());
            eventually("a prompt has begun", has_begun).await;
            prefill.process.signal(signal);
        };
        assert_eq!(tokio::join!(ask(&gateway), strike).0, ask(&solo).await, "{signal}");
        device.stage("the pool is whole", generation.wait_until_idle()).await;
        match signal {
            "STOP" => prefill.process.signal("CONT"),
            _ => prefill = pools.worker("prefill", &flags).await,
        }
        device.stage("a hand-off works", until_handing_off(&gateway, &[&generation])).await;
        device.stage("the pool is whole", prefill.wait_until_idle()).await;
    }
}
