//! Answers through gRPC, held to what `transformers` gives in float32.

use baton_conformance::{Case, Fixture};
use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{BatchMode, GenerateRequest, TokenLogprobs, Tokens};
use baton_tests::Server;
use baton_tests::grpc::greedy;

/// How many times as far from float32 as `transformers` in bf16 an answer may be.
const ERROR_RATIO_MAX: f64 = 1.5;

async fn serve(fixture: &Fixture, more: &str) -> Server {
    let flags = &format!("--device cuda --kv-cache-tokens 16384 --max-model-len 8192 {more}");
    let server = Server::serve(&fixture.folder, flags).await;
    assert!(server.grpc.describe_worker().await.device.starts_with("cuda"));
    server
}

fn from_tokens(ids: &[u32], max_tokens: usize) -> GenerateRequest {
    let input = Some(Input::Tokens(Tokens { ids: ids.to_vec() }));
    GenerateRequest { input, logprobs: Some(0), ..greedy("", max_tokens as u32) }
}

fn error(got: &TokenLogprobs, want: f32) -> f64 {
    f64::from(got.chosen.as_ref().unwrap().logprob - want).abs()
}

/// The errors of the case's continuation. Where the server picks another token, which it may in a
/// near tie, it is put back on the reference's path.
async fn decode(server: &Server, case: &Case) -> Vec<f64> {
    let (mut errors, mut at) = (Vec::new(), case.prompt_len);
    while at < case.tokens.len() {
        let request = from_tokens(&case.tokens[..at], case.tokens.len() - at);
        let answer = server.grpc.generate(request).await.unwrap();
        for (&token, logprobs) in answer.token_ids.iter().zip(&answer.logprobs) {
            errors.push(error(logprobs, case.logprobs[at - 1]));
            at += 1;
            if token != case.tokens[at - 1] {
                break;
            }
        }
    }
    errors
}

async fn score(server: &Server, case: &Case) -> Vec<f64> {
    let request = GenerateRequest { prompt_logprobs: Some(0), ..from_tokens(&case.tokens, 1) };
    let answer = server.grpc.generate(request).await.unwrap();
    assert_eq!(answer.prompt_logprobs.len(), case.logprobs.len());
    answer.prompt_logprobs.iter().zip(&case.logprobs).map(|(got, &want)| error(got, want)).collect()
}

async fn check_accuracy(server: &Server, fixture: &Fixture) {
    let (mut decoded, mut scored) = (Vec::new(), Vec::new());
    for case in &fixture.reference.cases {
        scored.extend(score(server, case).await);
        decoded.extend(decode(server, case).await);
    }
    let bar = fixture.reference.bf16;
    for (how, errors) in [("decoded", decoded), ("scored", scored)] {
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        let max = errors.iter().copied().fold(0.0, f64::max);
        println!(
            "{}: {} tokens {how}, off by {mean:.4}, at most {max:.4}",
            fixture.name,
            errors.len()
        );
        assert!(mean <= ERROR_RATIO_MAX * bar.mean_error, "{bar:?}");
        assert!(max <= ERROR_RATIO_MAX * bar.max_error, "{bar:?}");
    }
    let steps = server.grpc.describe_worker().await.recent_steps;
    assert!(
        steps.iter().any(|step| step.descriptor.unwrap().mode() == BatchMode::Uniform),
        "{steps:?}"
    );
}

#[tokio::test]
async fn smollm2_answers_within_the_error_of_bf16() {
    let fixture = Fixture::smollm2();
    let server = serve(&fixture, "").await;
    let answer = server.grpc.generate(greedy("1, 2, 3, 4, 5,", 12)).await.unwrap();
    assert_eq!(answer.text, " 6, 7, 8, 9,");
    check_accuracy(&server, &fixture).await;
}

#[tokio::test]
async fn llama_8b_answers_within_the_error_of_bf16() {
    let fixture = Fixture::shape("llama-8b");
    check_accuracy(&serve(&fixture, "").await, &fixture).await;
}

async fn perplexity(server: &Server, request: GenerateRequest) -> f64 {
    let answer =
        server.grpc.generate(GenerateRequest { prompt_logprobs: Some(0), ..request }).await;
    let scores = answer.unwrap().prompt_logprobs;
    (scores.iter().map(|score| error(score, 0.0)).sum::<f64>() / scores.len() as f64).exp()
}

#[tokio::test]
async fn smollm2_stays_sensible_in_fp8() {
    const RATIO_MAX: f64 = 1.03;
    const WEIGHTS: &str = "--quantization fp8";
    const KV: &str = "--kv-cache-dtype fp8";
    let (fixture, mut in_bf16) = (Fixture::smollm2(), None);
    for flags in ["", WEIGHTS, KV, &format!("{WEIGHTS} {KV}")] {
        let server = serve(&fixture, flags).await;
        let passage = perplexity(&server, from_tokens(fixture.text(), 1)).await;
        let licence = perplexity(&server, greedy(include_str!("../../LICENSE"), 1)).await;
        println!("perplexity with {flags:?}: passage {passage:.3}, licence {licence:.3}");
        let (plain_passage, plain_licence) = *in_bf16.get_or_insert((passage, licence));
        assert_eq!(flags.is_empty(), passage == plain_passage, "the flags changed nothing");
        assert!(passage <= RATIO_MAX * plain_passage && licence <= RATIO_MAX * plain_licence);
    }
}
