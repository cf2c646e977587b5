//! A group loses a rank in mid-stream, and gets it back.

use std::time::{Duration, Instant};

use baton_proto::v1::{GenerateRequest, GenerateResponse, ListRequestsRequest, Sampling};
use futures::future::join_all;
use tokio::task::JoinHandle;
use tonic::{Status, Streaming};

use super::{Device, Direct, Group, request, status};
use crate::grpc::greedy;
use crate::{Server, assert_contains, eventually};

const FLAGS: &str = "--max-num-seqs 12 --kv-cache-tokens 16384 --max-model-len 2048";
/// The longest that a client may wait for its next token.
const FAILOVER_TIME_MAX: Duration = Duration::from_secs(15);
const STREAMS_MAX: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// `kill -9`, and a restart.
    Death,
    /// SIGSTOP, and SIGCONT.
    Freeze,
}

/// The streams on both ranks of a group of two must go on, soon and unchanged, on a worker outside
/// it. Once `victim` is back, the group must serve again.
pub async fn check_failover(device: Device, model: &str, victim: usize, fault: Fault) {
    let group = Group::new(device, model, 2, FLAGS).await;
    let (mut ranks, outsider) = tokio::join!(group.form(), group.outsider());
    let gateway = device.stage("the gateway has its links", group.cluster.gateway(3, "")).await;
    let epoch = status(&ranks[0]).await.epoch;

    let streams =
        device.stage("both ranks have streams", Streams::on(device, &gateway, &ranks)).await;
    ranks[victim].process.signal(if fault == Fault::Death { "KILL" } else { "STOP" });
    let (tokens, gap) = device.stage("the streams are over", streams.finish()).await;
    println!("the longest wait for a token was {gap:?}");
    assert!(gap < FAILOVER_TIME_MAX, "a client waited {gap:?}");
    device.stage("they have run again undisturbed", compare_streams(&gateway, tokens)).await;
    assert!(gateway.http.metric("baton_failovers_total").await >= 2.0);
    device.stage("the other rank has withdrawn", withdrawn(&gateway, &ranks[1 - victim])).await;

    match fault {
        Fault::Death => ranks[victim] = group.rank(victim as u32, "").await,
        Fault::Freeze => ranks[victim].process.signal("CONT"),
    }
    // A thawed rank takes a moment to learn that its epoch is over, so the other one is asked first.
    group.until_ready(&mut ranks[1 - victim..][..1]).await;
    group.until_ready(&mut ranks).await;
    let serves_again = async {
        for (rank, seed) in ranks.iter().zip(0..) {
            assert!(status(rank).await.epoch > epoch);
            let request = request(seed, 40, 20);
            assert_eq!(Direct::run(rank, &request).await, Direct::run(&outsider, &request).await);
        }
        let want = gateway.grpc.generate(sampled(0, 20)).await.unwrap().token_ids;
        gateway.wait_for_workers(3).await;
        outsider.process.signal("KILL");
        gateway.wait_for_workers(2).await;
        assert_eq!(gateway.grpc.generate(sampled(0, 20)).await.unwrap().token_ids, want);
    };
    device.stage("the group has served again", serves_again).await;
}

/// Out of the registry and not ready, but live, and done with its requests.
async fn withdrawn(gateway: &Server, rank: &Server) {
    eventually("the rank has left the registry", async || {
        let workers = gateway.grpc.describe_cluster().await.workers;
        workers.iter().all(|worker| worker.name != rank.name()).then_some(())
    })
    .await;
    assert_contains(&rank.wait_until_idle().await.problem, "group is not whole");
    assert!(!rank.is_ready().await);
    assert!(rank.http.get("/health").send().await.unwrap().status().is_success());
}

fn sampled(seed: usize, max_tokens: u32) -> GenerateRequest {
    let sampling =
        Sampling { temperature: Some(1.0), seed: Some(seed as u64), ..Sampling::default() };
    GenerateRequest { sampling: Some(sampling), ..greedy(&format!("{seed} and so on"), max_tokens) }
}

/// The tokens of a stream, and the longest wait for one.
type Read = Result<(Vec<u32>, Duration), Status>;

/// Long answers that are being read through a gateway.
pub struct Streams {
    readers: Vec<JoinHandle<Read>>,
    length: u32,
}

impl Streams {
    /// Starts streams until each of `workers` has one that is under way.
    pub async fn on(device: Device, gateway: &Server, workers: &[Server]) -> Self {
        // Many seconds' worth for a group, so that a fault comes before the end.
        let length = if device == Device::Gpu { 400 } else { 1500 };
        let mut readers = Vec::new();
        for seed in 0..STREAMS_MAX {
            let stream = gateway.grpc.inference().generate(sampled(seed, length)).await;
            let mut stream = stream.unwrap().into_inner();
            let first = stream.message().await.unwrap().unwrap();
            readers.push(tokio::spawn(read(first.token_ids, stream)));
            let running = gateway.grpc.debug().list_requests(ListRequestsRequest {}).await;
            let running = running.unwrap().into_inner().requests;
            if workers.iter().all(|worker| running.iter().any(|one| one.worker == worker.name())) {
                return Self { readers, length };
            }
        }
        panic!("{STREAMS_MAX} streams left a worker without one");
    }

    /// Reads them to their ends, and returns their tokens and the longest wait for one.
    pub async fn finish(self) -> (Vec<Vec<u32>>, Duration) {
        let reads = join_all(self.readers).await.into_iter().map(|read| read.unwrap().unwrap());
        let (tokens, gaps): (Vec<_>, Vec<_>) = reads.unzip();
        assert!(tokens.iter().all(|tokens| tokens.len() == self.length as usize));
        (tokens, gaps.into_iter().max().unwrap())
    }
}

/// Holds the tokens of each stream to the same request run from its start.
pub async fn compare_streams(gateway: &Server, streams: Vec<Vec<u32>>) {
    let compare = async |(seed, got): (usize, Vec<u32>)| {
        let want = gateway.grpc.generate(sampled(seed, got.len() as u32)).await.unwrap();
        assert_eq!(got, want.token_ids);
    };
    join_all(streams.into_iter().enumerate().map(compare)).await;
}

async fn read(mut tokens: Vec<u32>, mut stream: Streaming<GenerateResponse>) -> Read {
    let (mut last, mut gap) = (Instant::now(), Duration::ZERO);
    while let Some(next) = stream.message().await? {
        tokens.extend(next.token_ids);
        gap = gap.max(last.elapsed());
        last = Instant::now();
    }
    Ok((tokens, gap))
}
