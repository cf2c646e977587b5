//! What a trainer reads: token ids, log-probabilities in each mode, and routed experts.

mod cluster;
mod generate;
mod serve;

use baton_proto::v1::{GenerateRequest, GenerateResponse};
use baton_tests::Server;
use baton_tests::handoff::{fresh, seeded};

use crate::failover::content;

const BOTH: &str = "--enable-return-routed-experts --logprobs-mode processed_logprobs";

/// A sampled request for all of its experts, on a prompt of its own.
fn routed(prompt_tokens: u32, max_tokens: u32) -> GenerateRequest {
    let request = seeded(fresh(prompt_tokens, max_tokens));
    GenerateRequest { routed_experts_prompt_start: Some(0), ..request }
}

/// The answer, which has experts for every token but the last, and how much of its prompt was cached.
async fn answer(server: &Server, request: &GenerateRequest) -> (GenerateResponse, u32) {
    let answer = server.grpc.generate(request.clone()).await.unwrap();
    let (usage, experts) = (answer.usage.unwrap(), answer.routed_experts.as_ref().unwrap());
    let fed = usage.prompt_tokens + usage.completion_tokens - 1;
    let width = experts.layers * experts.top_k * experts.id_bytes;
    assert_eq!(experts.ids.len() as u32, (fed - experts.start) * width);
    (content(answer), usage.cached_tokens)
}
