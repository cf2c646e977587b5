//! Sampling on the real checkpoint.

use baton_proto::v1::{GenerateRequest, GenerateResponse, Sampling};
use baton_tests::Server;
use baton_tests::grpc::greedy;
use baton_tests::models::smol;
use serde_json::json;
use tokio::task::JoinSet;

use crate::{COUNTED, count};

#[tokio::test]
async fn settings_that_leave_one_candidate_are_greedy() {
    let server = Server::serve(smol(), "").await;
    let check = async |sampling| {
        let body = count(sampling);
        assert_eq!(server.http.complete(&body).await, COUNTED, "{body}");
    };
    let settings = [
        json!({"temperature": 1e-4}),
        json!({"temperature": 1e-40}),
        json!({"temperature": 1e-300}),
        json!({"temperature": 1, "top_p": 1e-9}),
        json!({"temperature": 1, "top_p": 1e-40}),
        json!({"temperature": 100, "top_k": 1}),
        json!({"temperature": 2, "min_p": 1}),
    ];
    futures::future::join_all(settings.map(check)).await;
}

/// Tokens, and the bits of every log-probability.
fn outcome(answer: &GenerateResponse) -> Vec<(u32, u32)> {
    let candidates = answer.logprobs.iter().flat_map(|at| at.chosen.iter().chain(&at.top));
    candidates.map(|candidate| (candidate.token_id, candidate.logprob.to_bits())).collect()
}

#[tokio::test]
async fn a_seeded_request_is_the_same_alone_from_the_cache_and_among_31_others() {
    const STORY: &str = "Once upon a time, in a small village at the foot of a very tall mountain, \
        there lived an old clockmaker who had never once been late for anything, until the day that";
    let server = Server::serve(smol(), "--max-num-seqs 32").await;
    let run = async |seed, cache_salt: &str| {
        let sampling = Sampling {
            temperature: Some(1.0),
            top_p: Some(0.95),
            repetition_penalty: Some(1.1),
            seed,
            ..Sampling::default()
        };
        let request = GenerateRequest {
            sampling: Some(sampling),
            logprobs: Some(3),
            cache_salt: cache_salt.into(),
            ..greedy(STORY, 16)
        };
        server.grpc.generate(request).await.unwrap()
    };

    // The first answer reports the seed that was drawn for it.
    let alone = run(None, "").await;
    let seed = alone.seed.unwrap();
    assert_eq!((outcome(&alone).len(), alone.usage.unwrap().cached_tokens), (16 * 4, 0));
    assert_ne!(run(Some(1), "").await.token_ids, run(Some(2), "").await.token_ids);

    let cached = run(Some(seed), "").await;
    assert_eq!(cached.usage.unwrap().cached_tokens, 32);
    assert_eq!(outcome(&cached), outcome(&alone), "seed {seed}");

    let mut others = JoinSet::new();
    for other in 0..31 {
        let sampling = Sampling { temperature: Some(other as f32 / 20.0), ..Sampling::default() };
        let request =
            GenerateRequest { sampling: Some(sampling), ..greedy(&other.to_string(), 4000) };
        let grpc = server.grpc.clone();
        others.spawn(async move { grpc.generate(request).await });
    }
    server.wait_for_load(31, 0).await;
    let crowded = run(Some(seed), "another salt").await;
    let steps = server.grpc.describe_worker().await.recent_steps;
    assert!(steps.iter().any(|step| step.num_reqs == 32), "{steps:?}");
    assert_eq!(crowded.usage.unwrap().cached_tokens, 0);
    assert_eq!(outcome(&crowded), outcome(&alone), "seed {seed}");
}
