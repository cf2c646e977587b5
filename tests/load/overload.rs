//! One `baton serve` with default flags and a real model, at four times its capacity.

use std::time::{Duration, Instant};

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, Tokens};
use baton_tests::grpc::{greedy, whole};
use baton_tests::http::COMPLETIONS;
use baton_tests::{Server, models};
use futures::future::join_all;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tonic::Code;

const OVERLOAD: f64 = 4.0;
const TIMEOUT: Duration = Duration::from_secs(15);
const FLOOD_TIME: Duration = Duration::from_secs(90);
/// By now the first clients have hung up, so the server can know their timeout.
const SETTLED: Duration = Duration::from_secs(30);
const PATIENT_TIMEOUT: Duration = Duration::from_secs(1200);
const GOODPUT_MIN: f64 = 0.8;
/// Of the requests that arrive once the server has settled and get no answer.
const REFUSED_SHARE_MIN: f64 = 0.8;
const PROMPT_TOKENS: usize = 32;
const OUTPUT_TOKENS: u32 = 32;
/// Three full batches on a CPU.
const CAPACITY_REQUESTS: usize = 96;
const BURST_REQUESTS: usize = 2000;

#[derive(Clone, Copy, Debug)]
enum Client {
    /// It hangs up at its timeout, which the server is not told.
    Http,
    HttpStream,
    GrpcDeadline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Answered,
    Refused,
    TimedOut,
}

pub async fn run(seed: u64, flags: &str) {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let server = Server::serve(models::smol(), flags).await;
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let begun = Instant::now();
    burst(&server, rng, CAPACITY_REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS).await;
    let capacity = CAPACITY_REQUESTS as f64 / begun.elapsed().as_secs_f64();
    println!("Capacity is {capacity:.2} requests a second; each flood lasts {FLOOD_TIME:?}");

    println!(
        "CLIENT          SENT  ANSWERED  REFUSED  TIMED OUT  GOODPUT  REFUSED LATER  USEFUL WORK"
    );
    let mut failed = Vec::new();
    for client in [Client::Http, Client::HttpStream, Client::GrpcDeadline] {
        if !flood(&server, rng, client, capacity).await {
            failed.push(client);
        }
    }

    let impatient = async {
        loop {
            send(&server, Client::Http, vec![100; 4], 1, Duration::from_secs(1)).await;
        }
    };
    let begun = Instant::now();
    tokio::select! {
        () = burst(&server, rng, BURST_REQUESTS, 4, 2) => {}
        () = impatient => {}
    }
    println!(
        "A patient client got all of {BURST_REQUESTS} requests in {:.0?}, beside an impatient one.",
        begun.elapsed()
    );
    assert!(failed.is_empty(), "too little goodput or too few refusals for {failed:?}");
}

/// Sends requests all at once, and waits for every answer.
async fn burst(server: &Server, rng: &mut ChaCha8Rng, count: usize, prompt: usize, output: u32) {
    let request = |_| send(server, Client::Http, tokens(rng, prompt), output, PATIENT_TIMEOUT);
    let outcomes = join_all((0..count).map(request)).await;
    assert_eq!(outcomes.iter().filter(|&&outcome| outcome == Outcome::Answered).count(), count);
}

/// Prints a row, and returns whether it meets the bars.
async fn flood(server: &Server, rng: &mut ChaCha8Rng, client: Client, capacity: f64) -> bool {
    let (mut requests, mut due) = (Vec::new(), Duration::ZERO);
    while due < FLOOD_TIME {
        let prompt = tokens(rng, PROMPT_TOKENS);
        requests.push(async move {
            sleep(due).await;
            (due, send(server, client, prompt, OUTPUT_TOKENS, TIMEOUT).await)
        });
        due += Duration::from_secs_f64(-(1.0 - rng.random::<f64>()).ln() / (OVERLOAD * capacity));
    }
    let rejections = || server.http.metric("baton_rejections_total");
    let (rejected_before, computed_before) = (rejections().await, computed_tokens(server).await);
    let outcomes = join_all(requests).await;
    server.wait_until_idle().await;

    let count =
        |outcome, from| outcomes.iter().filter(|it| it.0 >= from && it.1 == outcome).count();
    let [answered, refused, timed_out] = [Outcome::Answered, Outcome::Refused, Outcome::TimedOut]
        .map(|it| count(it, Duration::ZERO));
    // `BatonOverloaded` goes by this metric.
    assert_eq!(rejections().await - rejected_before, refused as f64);
    let goodput = answered as f64 / FLOOD_TIME.as_secs_f64() / capacity;
    let refused_later = count(Outcome::Refused, SETTLED) as f64;
    let refused_later = refused_later / (refused_later + count(Outcome::TimedOut, SETTLED) as f64);
    // Unlike goodput, this does not suffer when other programs slow the machine down.
    let useful = (answered * (PROMPT_TOKENS + OUTPUT_TOKENS as usize)) as f64
        / (computed_tokens(server).await - computed_before);
    println!(
        "{:<13} {:>6} {answered:>9} {refused:>8} {timed_out:>10} {:>7.0}% {:>13.0}% {:>11.0}%",
        format!("{client:?}"),
        outcomes.len(),
        100.0 * goodput,
        100.0 * refused_later,
        100.0 * useful,
    );
    goodput > GOODPUT_MIN && refused_later > REFUSED_SHARE_MIN
}

async fn computed_tokens(server: &Server) -> f64 {
    let model = server.grpc.describe_worker().await.model;
    let generated = format!(r#"baton_completion_tokens_total{{model="{model}"}}"#);
    server.http.metric("baton_prefill_tokens_total").await + server.http.metric(&generated).await
}

fn tokens(rng: &mut ChaCha8Rng, len: usize) -> Vec<u32> {
    (0..len).map(|_| rng.random_range(100..20_000)).collect()
}

async fn send(
    server: &Server,
    client: Client,
    prompt: Vec<u32>,
    max_tokens: u32,
    patience: Duration,
) -> Outcome {
    let answer = async {
        match client {
            Client::Http => over_http(server, prompt, max_tokens, false).await,
            Client::HttpStream => over_http(server, prompt, max_tokens, true).await,
            Client::GrpcDeadline => over_grpc(server, prompt, max_tokens, patience).await,
        }
    };
    timeout(patience, answer).await.unwrap_or(Outcome::TimedOut)
}

async fn over_http(server: &Server, prompt: Vec<u32>, max_tokens: u32, stream: bool) -> Outcome {
    let body = json!({
        "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": true, "temperature": 0,
        "stream": stream,
    });
    let request = server.http.post(COMPLETIONS).json(&body).timeout(2 * PATIENT_TIMEOUT);
    let response = request.send().await.unwrap();
    if response.status() == 429 {
        assert!(response.headers().contains_key("retry-after"));
        return Outcome::Refused;
    }
    let text = response.text().await.unwrap();
    assert!(text.contains(r#""finish_reason":"length""#), "{text}");
    Outcome::Answered
}

async fn over_grpc(server: &Server, ids: Vec<u32>, max_tokens: u32, deadline: Duration) -> Outcome {
    let input = Some(Input::Tokens(Tokens { ids }));
    let mut call = tonic::Request::new(GenerateRequest { input, ..greedy("", max_tokens) });
    call.set_timeout(deadline);
    match whole(server.grpc.inference().generate(call)).await {
        Ok(_) => Outcome::Answered,
        Err(status) => match status.code() {
            Code::ResourceExhausted => Outcome::Refused,
            Code::DeadlineExceeded | Code::Cancelled => Outcome::TimedOut,
            _ => panic!("{status}"),
        },
    }
}
