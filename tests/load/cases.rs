//! Seeded requests, and what the plain run answers.

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, GenerateResponse, Sampling, Tokens};
use baton_tests::Server;
use baton_tests::models::tiny;
use futures::{StreamExt, stream};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const VOCAB_SIZE: u32 = 320;
const PREFIXES: usize = 8;
/// Requests that wait their turn in the plain run, so that it never idles.
const PLAIN_QUEUE: usize = 4;

pub struct Case {
    pub request: GenerateRequest,
    plain: GenerateResponse,
}

impl Case {
    /// How `answer` differs from the plain one.
    pub fn check(&self, answer: &GenerateResponse) -> Result<(), String> {
        let (got, want) = (essence(answer), essence(&self.plain));
        if got == want { Ok(()) } else { Err(format!("got {got:?}, want {want:?}")) }
    }
}

fn essence(answer: &GenerateResponse) -> impl PartialEq + std::fmt::Debug {
    let counts = answer.usage.map(|usage| (usage.prompt_tokens, usage.completion_tokens));
    (&answer.token_ids, &answer.text, answer.finish_reason(), counts, &answer.logprobs)
}

/// The plain run is one process that runs one request at a time, with no prefix cache.
pub async fn with_plain_answers(seed: u64, count: u32) -> Vec<Case> {
    let flags = "--max-num-seqs 1 --no-enable-prefix-caching --enforce-eager --threads 1";
    let server = Server::serve(tiny(), flags).await;
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let prefixes: Vec<_> = (0..PREFIXES).map(|_| tokens(&mut rng, 64)).collect();
    let requests = (0..count).map(|index| request(&mut rng, index, &prefixes));
    let answer = async |request: GenerateRequest| {
        let plain = server.grpc.generate(request.clone()).await.unwrap();
        Case { request, plain }
    };
    stream::iter(requests).map(answer).buffered(PLAIN_QUEUE).collect().await
}

fn tokens(rng: &mut ChaCha8Rng, most: usize) -> Vec<u32> {
    (0..rng.random_range(most / 2..=most)).map(|_| rng.random_range(0..VOCAB_SIZE)).collect()
}

/// Mostly sampled, since a random model's greedy answer repeats itself and would hide a slip.
fn request(rng: &mut ChaCha8Rng, index: u32, prefixes: &[Vec<u32>]) -> GenerateRequest {
    let prefix = prefixes.get(rng.random_range(0..2 * PREFIXES)).cloned().unwrap_or_default();
    let ids = [prefix, tokens(rng, 32)].concat();
    let sampling = Sampling {
        temperature: Some(if rng.random_ratio(1, 8) { 0.0 } else { 1.0 }),
        seed: Some(rng.random()),
        top_p: rng.random_ratio(1, 4).then_some(0.9),
        frequency_penalty: rng.random_ratio(1, 4).then_some(0.5),
        ..Sampling::default()
    };
    GenerateRequest {
        request_id: format!("load-{index}"),
        input: Some(Input::Tokens(Tokens { ids })),
        max_tokens: Some(rng.random_range(16..=160)),
        ignore_eos: rng.random_ratio(3, 4),
        stop: Vec::from_iter(rng.random_ratio(1, 8).then(|| "e".to_owned())),
        logprobs: rng.random_ratio(1, 8).then_some(0),
        prompt_cache_key: if rng.random_ratio(1, 8) {
            (index % 5).to_string()
        } else {
            String::new()
        },
        sampling: Some(sampling),
        ..GenerateRequest::default()
    }
}
