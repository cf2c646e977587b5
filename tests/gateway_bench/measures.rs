//! The three measurements. Each prints one line, and panics if a request fails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_bench::{Goal, Length, Load, Plan, Schedule, Timings, Workload};
use baton_core::Request;
use baton_proto::v1::generate_request::Input;
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::{self, GatewayFrame, GenerateRequest, worker_frame};
use baton_tests::grpc::Grpc;
use baton_tests::{PATIENCE, Server};
use futures::channel::mpsc;
use futures::future::join_all;
use rand::Rng;
use tokio::time::{sleep, timeout};

use crate::Options;
use crate::worker::IdleWorker;

const PROMPT_TOKENS: u32 = 128;
const RELAY_CLIENTS: u32 = 256;
const RELAY_OUTPUT_TOKENS: u32 = 256;
const HELD_PROMPT_TOKENS: u32 = 1000;
/// Open streams get tokens at this share of the relay's rate, as far as the limits on a step allow.
const HELD_SHARE: f64 = 0.25;
const HELD_STEP_SECONDS: (f64, f64) = (0.1, 5.0);
/// Between timed requests, so that each finds every process idle.
const REST: Duration = Duration::from_millis(1);

fn prompt(worker: &IdleWorker, tokens: u32) -> Vec<u32> {
    let mut rng = rand::rng();
    (0..tokens).map(|_| rng.random_range(0..worker.vocab_size)).collect()
}

fn request(ids: Vec<u32>, max_tokens: Option<u32>) -> GenerateRequest {
    let input = Some(Input::Tokens(v1::Tokens { ids }));
    GenerateRequest { input, max_tokens, ..GenerateRequest::default() }
}

/// Sends one request at a time, in turn through the gateway and over a link of its own.
pub async fn first_token(gateway: &Server, worker: &IdleWorker, samples: u32) {
    let (frames, outgoing) = mpsc::unbounded();
    frames.unbounded_send(GatewayFrame::open()).unwrap();
    let mut link = WorkerClient::new(Grpc::connect(worker.address).await.channel);
    let mut incoming = link.link(outgoing).await.unwrap().into_inner();
    let (mut direct, mut through) = (Timings::default(), Timings::default());
    for id in 0..samples.into() {
        let submit = Request { max_tokens: Some(1), ..Request::new(prompt(worker, PROMPT_TOKENS)) };
        sleep(REST).await;
        let sent = Instant::now();
        frames.unbounded_send(GatewayFrame::submit(id, submit)).unwrap();
        while !has_token(incoming.message().await.unwrap().expect("the link is open")) {}
        direct.record(sent.elapsed());

        let request = request(prompt(worker, PROMPT_TOKENS), Some(1));
        sleep(REST).await;
        let sent = Instant::now();
        let mut stream = gateway.grpc.inference().generate(request).await.unwrap().into_inner();
        assert_eq!(stream.message().await.unwrap().unwrap().token_ids.len(), 1);
        through.record(sent.elapsed());
        while stream.message().await.unwrap().is_some() {}
    }
    let [direct, through] = [direct, through].map(|timings| timings.percentile(50.0).unwrap());
    println!(
        "First token: {:.3} ms added at the median ({through:.3} ms through the gateway, \
         {direct:.3} ms from the worker)",
        through - direct
    );
}

fn has_token(frame: v1::WorkerFrame) -> bool {
    let Some(worker_frame::Kind::Update(update)) = frame.kind else { return false };
    update.outputs.iter().any(|output| {
        assert!(!matches!(output.end, Some(v1::link_output::End::Failure(_))), "{output:?}");
        !output.tokens.is_empty()
    })
}

/// Returns the tokens a second.
pub async fn relay(gateway: &Server, worker: &IdleWorker, duration: Duration) -> f64 {
    let (address, (dialer, path)) = (gateway.name(), Default::default());
    let servers = [baton_bench::Server { dialer, address, path }];
    let target = Arc::new(baton_bench::Grpc::connect(&servers, None).await.unwrap());
    let workload = Workload {
        vocab_size: worker.vocab_size,
        prompt_tokens: Length::exactly(PROMPT_TOKENS),
        output_tokens: Length::exactly(RELAY_OUTPUT_TOKENS),
        ..Workload::default()
    };
    let schedule = Schedule { warmup: duration / 10, duration, grace: PATIENCE, count: None };
    let plan = Plan { workload, goal: Goal::default(), schedule, seed: 0 };
    let level = baton_bench::measure(target, &plan, 0, Load::Clients(RELAY_CLIENTS)).await;
    assert_eq!(level.tally.failed(), 0, "{:?}", level.tally.errors);
    println!(
        "Relay: {:.0} tokens/s in {:.0} messages/s, to {RELAY_CLIENTS} streams",
        level.rates().output_tokens,
        level.tally.chunks as f64 / level.seconds
    );
    level.rates().output_tokens
}

pub async fn open_streams(
    gateway: &Server,
    worker: &IdleWorker,
    options: &Options,
    relay_rate: f64,
) {
    let Options { streams, connections, seconds, .. } = *options;
    let (step, (least, most)) = (f64::from(streams) / (HELD_SHARE * relay_rate), HELD_STEP_SECONDS);
    worker.slow_down(Duration::from_secs_f64(step.clamp(least, most)));
    let mut clients = Vec::new();
    for _ in 0..connections {
        clients.push(Grpc::connect(gateway.grpc.address).await);
    }
    let open = clients.iter().cycle().take(streams as usize).map(|client| {
        let (mut client, request) =
            (client.inference(), request(prompt(worker, HELD_PROMPT_TOKENS), None));
        tokio::spawn(async move { client.generate(request).await.unwrap().into_inner() })
    });
    let opened = timeout(PATIENCE, join_all(open)).await.expect("every stream opens");
    let until = Instant::now() + Duration::from_secs(seconds);
    let read = opened.into_iter().map(Result::unwrap).map(|mut stream| {
        tokio::spawn(async move {
            loop {
                let response = stream.message().await.unwrap().expect("it is open");
                assert_eq!(response.usage, None, "the stream has ended");
                if Instant::now() > until {
                    break stream;
                }
            }
        })
    });
    let held = timeout(PATIENCE, join_all(read)).await.expect("every stream gets its tokens");
    let held: Vec<_> = held.into_iter().map(Result::unwrap).collect();
    let running = gateway.grpc.describe_cluster().await.workers[0].load.unwrap().requests_running;
    assert_eq!(running, streams);

    println!(
        "Memory: {} MB at most, with {} open streams on {connections} connections",
        baton_tests::usage::memory(gateway.process.id(), "VmHWM") / 1_000_000,
        held.len()
    );
}
