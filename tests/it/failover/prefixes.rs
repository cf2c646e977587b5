//! What routing by prefix saves.

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, Tokens};
use baton_tests::grpc::greedy;
use baton_tests::models::smol;
use baton_tests::{Cluster, Server};
use futures::future::join_all;

const WORKERS: usize = 4;
const PREFIXES: u32 = 8;
const PREFIX_TOKENS: usize = 48;
/// Two prefixes and a request's own pages.
const POOL: &str = "--kv-cache-tokens 128";
const REQUESTS: u32 = 48;

async fn computed(workers: &[Server]) -> Vec<f64> {
    join_all(workers.iter().map(|worker| worker.http.metric("baton_prefill_tokens_total"))).await
}

/// A `prompt_cache_key` for each worker, with which a client can go round them.
async fn keys(gateway: &Server, workers: &[Server]) -> Vec<String> {
    let (mut keys, mut candidates) = (vec![String::new(); WORKERS], 0..);
    while keys.contains(&String::new()) {
        let (key, before) = (candidates.next().unwrap().to_string(), computed(workers).await);
        let probe = GenerateRequest { prompt_cache_key: key.clone(), ..greedy("a", 1) };
        gateway.grpc.generate(probe).await.unwrap();
        let after = computed(workers).await;
        keys[(0..WORKERS).find(|&at| after[at] > before[at]).unwrap()] = key;
    }
    keys
}

/// The prompt tokens that the workload costs, with `keys` used in turn.
async fn cost(gateway: &Server, workers: &[Server], keys: &[String]) -> f64 {
    let before: f64 = computed(workers).await.iter().sum();
    let mut state = 1_u32;
    for (index, key) in (0..REQUESTS).zip(keys.iter().cycle()) {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let prefix = (state >> 16) % PREFIXES;
        let ids = [vec![100 + prefix; PREFIX_TOKENS], vec![200 + index; 2]].concat();
        let request = GenerateRequest {
            input: Some(Input::Tokens(Tokens { ids })),
            prompt_cache_key: key.clone(),
            // No run finds the pages of another.
            cache_salt: keys.concat(),
            ..greedy("", 1)
        };
        gateway.grpc.generate(request).await.unwrap();
    }
    computed(workers).await.iter().sum::<f64>() - before
}

#[tokio::test]
async fn four_small_caches_compute_at_most_half_of_what_they_do_in_turn() {
    let cluster = Cluster::start().await;
    let workers = join_all([(); WORKERS].map(|()| cluster.worker(smol(), POOL))).await;
    let gateway = cluster.gateway(WORKERS as u32, "").await;
    let routed = cost(&gateway, &workers, &[String::new()]).await;
    let round_robin = cost(&gateway, &workers, &keys(&gateway, &workers).await).await;
    println!("prompt tokens computed: {routed} routed, {round_robin} round-robin");
    assert!(routed * 2.0 <= round_robin);
}
