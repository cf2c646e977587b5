//! Traces, logs and metrics, as an operator's tools receive them.

mod collector;
mod logs;
mod metrics;
mod no_workers;
pub mod prometheus;
mod refusals;
mod traces;
mod vllm;

use baton_tests::models::tiny;
use baton_tests::{Cluster, Process, Server, eventually};
use serde_json::{Value, json};

/// A gateway, a prefill worker and a generation worker.
struct Trio {
    gateway: Server,
    prefill: Server,
    generation: Server,
    cluster: Cluster,
}

impl Trio {
    /// All three get the `variables`.
    async fn start(variables: &[(&str, &str)]) -> Self {
        let cluster = Cluster::start().await;
        let start = |mut command: std::process::Command| {
            Server::ready(Process::spawn(command.envs(variables.iter().copied())))
        };
        let (gateway, prefill, generation) = tokio::join!(
            start(cluster.command("gateway", "--remote-prefill-min-tokens 64")),
            start(cluster.worker_command(tiny(), "--role prefill --served-model-name tiny")),
            start(cluster.worker_command(tiny(), "--role generation --served-model-name tiny")),
        );
        eventually("the gateway has the prefill worker", async || {
            (gateway.http.metric(r#"baton_workers{role="prefill"}"#).await == 1.0).then_some(())
        })
        .await;
        Self { gateway, prefill, generation, cluster }
    }
}

/// A completion of 100 tokens by 20, which is handed off if its prompt is new.
fn long_prompt(token: u32) -> Value {
    json!({"prompt": vec![token; 100], "max_tokens": 20, "temperature": 0, "ignore_eos": true})
}
