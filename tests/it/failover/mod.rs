//! Routing and failover among real processes that serve the real checkpoint.

pub mod exact;
mod faults;
mod messages;
mod prefixes;
mod reasoning;
mod responses;
mod speculation;
mod states;
pub mod tap;

use std::time::{Duration, Instant};

use baton_proto::v1::{self, GenerateRequest, GenerateResponse, Sampling};
use baton_tests::grpc::{append, greedy};
use baton_tests::{PATIENCE, Server, eventually};
use tonic::Streaming;

/// Keeps several workers within a small machine's memory.
pub const SMALL_POOL: &str = "--kv-cache-tokens 8192";

fn sampled(text: &str, max_tokens: u32, temperature: f32) -> GenerateRequest {
    let sampling = Sampling { temperature: Some(temperature), seed: Some(7), ..Default::default() };
    GenerateRequest { sampling: Some(sampling), ..greedy(text, max_tokens) }
}

fn story(max_tokens: u32) -> GenerateRequest {
    sampled("Once upon a time", max_tokens, 1.0)
}

/// An answer less what may differ between equal ones.
pub fn content(mut answer: GenerateResponse) -> GenerateResponse {
    answer.request_id.clear();
    answer.usage.as_mut().expect("it is complete").cached_tokens = 0;
    answer
}

pub async fn failovers(gateway: &Server) -> u32 {
    gateway.http.metric("baton_failovers_total").await as u32
}

async fn requests(gateway: &Server) -> Vec<v1::RunningRequest> {
    let listed = gateway.grpc.debug().list_requests(v1::ListRequestsRequest {}).await;
    listed.unwrap().into_inner().requests
}

/// Waits until the gateway's oldest request has exactly this many tokens of its answer.
async fn wait_for_tokens(gateway: &Server, tokens: u32) {
    eventually("the stream is at the cut", async || {
        requests(gateway).await.first().filter(|it| it.completion_tokens == tokens).map(drop)
    })
    .await;
}

/// A stream that is read a part at a time.
pub struct Reader {
    stream: Streaming<GenerateResponse>,
    pub answer: GenerateResponse,
}

impl Reader {
    /// Returns with the first response.
    pub async fn open(gateway: &Server, request: GenerateRequest) -> Self {
        let mut stream = gateway.grpc.inference().generate(request).await.unwrap().into_inner();
        Self { answer: Self::next(&mut stream).await.expect("an answer has a response"), stream }
    }

    async fn next(stream: &mut Streaming<GenerateResponse>) -> Option<GenerateResponse> {
        tokio::time::timeout(PATIENCE, stream.message()).await.expect("it goes on").unwrap()
    }

    /// Reads at least this many more tokens, and returns the longest wait for any.
    pub async fn read(&mut self, tokens: usize) -> Duration {
        let (goal, mut pause) = (self.answer.token_ids.len() + tokens, Duration::ZERO);
        while self.answer.token_ids.len() < goal {
            let since = Instant::now();
            append(&mut self.answer, Self::next(&mut self.stream).await.expect("it has more"));
            pause = pause.max(since.elapsed());
        }
        pause
    }

    pub async fn finish(mut self) -> GenerateResponse {
        while let Some(response) = Self::next(&mut self.stream).await {
            append(&mut self.answer, response);
        }
        content(self.answer)
    }
}
