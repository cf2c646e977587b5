//! A gateway, a prefill worker, and two generation workers that speculate in different ways.

use baton_proto::v1::MemberState;
use baton_tests::groups::Device;
use baton_tests::handoff::Pools;
use baton_tests::speculation::{ACCEPTED, pinned};
use baton_tests::{Server, eventually, models};
use serde_json::json;

use crate::Options;
use crate::features::{CONTEXT, MODEL, POOL_TOKENS_PER_CLIENT};

/// Sessions that their clients abandon expire within the run.
const GATEWAY_FLAGS: &str = "--remote-prefill-min-tokens 48 --session-ttl 2m";

pub struct Cluster {
    pub gateway: Server,
    prefill: Server,
    generation: [Server; 2],
    _pools: Pools,
}

impl Cluster {
    pub async fn start(Options { device, model, clients, worker_flags, .. }: &Options) -> Self {
        let model = model.clone().unwrap_or_else(models::tiny);
        let flags = format!(
            "--device {device} --served-model-name {MODEL} --tool-call-parser hermes \
             --max-model-len {CONTEXT} --kv-cache-tokens {} --max-num-seqs {} \
             --max-num-batched-tokens {} {}",
            POOL_TOKENS_PER_CLIENT * clients,
            2 * clients,
            12 * clients,
            worker_flags.join(" ")
        );
        // The flags choose the device, and the size of the pool.
        let pools = Pools::new(Device::Cpu, &model, &flags).await;
        let worker = |role, flags: String| Server::ready(pools.spawn(role, &flags));
        let ngram = json!({"method": "ngram", "prompt_lookup_min": 1});
        let itself = json!({"method": "draft_model", "model": model, "num_speculative_tokens": 2});
        let (gateway, prefill, first, second) = tokio::join!(
            pools.cluster.gateway(0, GATEWAY_FLAGS),
            worker("prefill", String::new()),
            worker("generation", pinned(&ngram)),
            worker("generation", pinned(&itself)),
        );
        eventually("the gateway has every worker", async || {
            let workers = gateway.grpc.describe_cluster().await.workers;
            let ready = workers.iter().filter(|worker| worker.state() == MemberState::Ready);
            (ready.count() == 3).then_some(())
        })
        .await;
        Self { gateway, prefill, generation: [first, second], _pools: pools }
    }

    pub fn processes(&self) -> [(&'static str, &Server); 4] {
        let [ngram, draft_model] = &self.generation;
        [
            ("gateway", &self.gateway),
            ("prefill", &self.prefill),
            ("n-gram", ngram),
            ("draft model", draft_model),
        ]
    }

    /// Waits until no process has a request, and no worker holds a page.
    pub async fn wait_until_idle(&self) {
        let in_flight = async || self.gateway.http.metric("baton_requests_in_flight").await;
        eventually("the gateway has no request", async || (in_flight().await == 0.0).then_some(()))
            .await;
        for worker in self.generation.iter().chain([&self.prefill]) {
            worker.wait_until_idle().await;
        }
    }

    /// What the mix has made the servers do.
    pub async fn counts(&self) -> Vec<(&'static str, u64)> {
        let of_gateway = async |name: &str, labels: &str| {
            self.gateway.http.metric(&format!(r#"{name}{{model="{MODEL}"{labels}}}"#)).await as u64
        };
        let of_workers = async |name: &str| {
            let [first, second] = &self.generation;
            (first.http.metric(name).await + second.http.metric(name).await) as u64
        };
        let requests = "baton_requests_total";
        vec![
            ("requests answered", of_gateway(requests, r#",outcome="ok""#).await),
            ("requests abandoned", of_gateway(requests, r#",outcome="abandoned""#).await),
            ("tokens generated", of_gateway("baton_completion_tokens_total", "").await),
            ("prompt tokens from a cache", of_gateway("baton_cached_tokens_total", "").await),
            ("hand-offs", of_workers(r#"baton_handoffs_total{outcome="ok"}"#).await),
            ("preemptions", of_workers("baton_preemptions_total").await),
            ("drafts accepted", of_workers(ACCEPTED).await),
        ]
    }
}
