//! A group under load that differs from rank to rank, held to one worker's results.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_core::{FinishReason, Request, SampledToken};
use baton_proto::v1::{BatchMode, RecentStep};
use futures::future::join_all;
use tokio::time::sleep;

use super::{Device, Direct, Group, request, status};
use crate::{Server, eventually};

/// The pool is too small for the crowd, since no window frees its pages, and a step is large enough
/// to have no graph.
const FLAGS: &str = "--max-num-seqs 12 --max-num-batched-tokens 1024 --kv-cache-tokens 896 \
                     --max-model-len 896 --hf-overrides {\"sliding_window\":null}";
const CROWD: u32 = 9;
/// A case is missed only when the test is held up just then, so a few rounds see them all.
const ROUNDS_MAX: u32 = 40;
const IDLE_TIME: Duration = Duration::from_secs(1);
const LOOK_INTERVAL: Duration = Duration::from_millis(30);

/// Runs until every case has been seen and `graph_steps` steps have run in a graph. Tokens and
/// log-probabilities must equal one worker's bit for bit, and every rank must show the same
/// descriptor for the same step.
pub async fn check_uneven_load(
    device: Device,
    model: &str,
    (size, expert_parallel): (u32, bool),
    graph_steps: u64,
) {
    let group = Group { expert_parallel, ..Group::new(device, model, size, FLAGS).await };
    let (ranks, solo) = tokio::join!(group.form(), group.outsider());
    let epoch = status(&ranks[0]).await.epoch;
    let mut seen = Seen::default();

    let answers = device.stage("lone requests are answered", one_at_a_time(&ranks)).await;
    device.stage("one worker has answered them", compare(&solo, answers)).await;
    for round in 0.. {
        let at = |offset| &ranks[((round + offset) % size) as usize];
        let load = async {
            tokio::select! {
                answers = uneven_round(round, at(0), at(1), &mut seen.cancels) => answers,
                () = seen.steps.watch(&ranks) => unreachable!(),
            }
        };
        let answers = device.stage(&format!("round {round} is over"), load).await;
        device.stage("one worker has answered it", compare(&solo, answers)).await;
        let (missing, replayed) = (seen.missing(&ranks).await, replays(&ranks[0]).await);
        println!("{replayed} steps in graphs; still to see: {missing:?}");
        if missing.is_empty() && replayed >= graph_steps {
            break;
        }
        assert!(round < ROUNDS_MAX, "never saw {missing:?}");
    }

    device.stage("the group is asleep", asleep(&ranks)).await;
    for rank in &ranks {
        assert_eq!(status(rank).await.epoch, epoch, "the group came apart on the way");
    }
}

struct Answer {
    request: Request,
    tokens: Vec<SampledToken>,
}

async fn answer(rank: &Server, request: Request) -> Answer {
    let tokens = Direct::run(rank, &request).await;
    assert_eq!(Some(tokens.len() as u32), request.max_tokens);
    Answer { request, tokens }
}

/// A cancelled request is compared as far as it got.
async fn compare(solo: &Server, answers: Vec<Answer>) {
    let compare = async |Answer { request, tokens }| {
        let request = Request { max_tokens: Some(tokens.len() as u32), ..request };
        let want = Direct::run(solo, &request).await;
        let first = tokens.iter().zip(&want).enumerate().find(|(_, (got, want))| got != want);
        assert_eq!(first, None, "the request of seed {} differs", request.sampling.seed);
        assert_eq!(tokens.len(), want.len());
    };
    join_all(answers.into_iter().map(compare)).await;
}

/// The first rank has a request, then nobody for a while, then the last rank.
async fn one_at_a_time(ranks: &[Server]) -> Vec<Answer> {
    let first = answer(&ranks[0], request(0, 20, 10)).await;
    let steps = asleep(ranks).await;
    sleep(IDLE_TIME).await;
    assert_eq!(asleep(ranks).await, steps, "an idle group went on stepping");
    vec![first, answer(ranks.last().unwrap(), request(1, 20, 10)).await]
}

/// Waits until no rank holds a page and all have run equally many steps, and returns how many.
async fn asleep(ranks: &[Server]) -> u64 {
    eventually("the ranks are level", async || {
        let ranks = join_all(ranks.iter().map(Server::wait_until_idle)).await;
        ranks.iter().all(|rank| rank.steps == ranks[0].steps).then_some(ranks[0].steps)
    })
    .await
}

/// While `steady` decodes one row and has another cancelled, `busy` prefills within a graph, then
/// beyond any, then decodes a crowd that outgrows its pool. Any other rank has nothing to do.
async fn uneven_round(
    round: u32,
    steady: &Server,
    busy: &Server,
    cancels: &mut u32,
) -> Vec<Answer> {
    let seed = |index| 100 * (round + 1) + index;
    let (long, doomed) = (request(seed(0), 10, 100), request(seed(1), 30, 700));
    let decoding = Direct::begin(steady, &long).await;
    let mut answers = vec![answer(busy, request(seed(2), 200, 3)).await];
    answers.push(answer(busy, request(seed(3), 600, 3)).await);
    let crowd = join_all((0..CROWD).map(|index| answer(busy, request(seed(4 + index), 20, 110))));
    let here = async {
        let running = Direct::begin(steady, &doomed).await;
        running.cancel();
        tokio::join!(running.finish(), decoding.finish())
    };
    let (crowd, ((cut_short, finish), (tokens, _))) = tokio::join!(crowd, here);
    answers.extend(crowd);
    *cancels += u32::from(finish == FinishReason::Cancelled);
    answers
        .extend([Answer { request: long, tokens }, Answer { request: doomed, tokens: cut_short }]);
    answers
}

async fn replays(rank: &Server) -> u64 {
    let count =
        async |mode| rank.http.metric(&format!(r#"baton_steps_total{{mode="{mode}"}}"#)).await;
    (count("uniform").await + count("mixed").await) as u64
}

#[derive(Default)]
struct Seen {
    steps: Steps,
    cancels: u32,
}

/// Each step that a rank has shown, by epoch and number, then by rank.
#[derive(Default)]
struct Steps(BTreeMap<(u64, u64), BTreeMap<usize, RecentStep>>);

impl Steps {
    async fn watch(&mut self, ranks: &[Server]) {
        loop {
            let described = join_all(ranks.iter().map(|rank| rank.grpc.describe_worker())).await;
            for (rank, worker) in described.into_iter().enumerate() {
                worker.recent_steps.into_iter().for_each(|step| self.add(rank, step));
            }
            sleep(LOOK_INTERVAL).await;
        }
    }

    fn add(&mut self, rank: usize, step: RecentStep) {
        let ranks = self.0.entry((step.epoch, step.step)).or_default();
        ranks.insert(rank, step);
        assert!(ranks.values().all(|other| other.descriptor == step.descriptor), "{ranks:#?}");
    }

    /// Whether all `size` ranks showed a step in `mode`, in which one rank was `a` and one `b`.
    fn have(&self, size: usize, mode: BatchMode, a: Role, b: Role) -> bool {
        self.0.values().filter(|ranks| ranks.len() == size).any(|ranks| {
            ranks[&0].descriptor.unwrap().mode() == mode
                && ranks.values().any(a)
                && ranks.values().any(b)
        })
    }
}

type Role = fn(&RecentStep) -> bool;

impl Seen {
    async fn missing(&self, ranks: &[Server]) -> Vec<&'static str> {
        let idle: Role = |step| step.num_tokens == 0;
        let one_row: Role = |step| step.num_tokens == 1;
        let crowd: Role = |step| (step.num_tokens, step.num_reqs) == (CROWD, CROWD);
        let prefill: Role = |step| step.num_tokens >= 200;
        let have = |mode, a, b| self.steps.have(ranks.len(), mode, a, b);
        let described = join_all(ranks.iter().map(|rank| rank.grpc.describe_worker())).await;
        let cases = [
            ("an idle rank", have(BatchMode::Uniform, idle, one_row)),
            ("one row beside nine", have(BatchMode::Uniform, one_row, crowd)),
            ("a prefill beside a decode", have(BatchMode::Mixed, one_row, prefill)),
            ("an eager step beside a decode", have(BatchMode::Eager, one_row, prefill)),
            ("a cancel", self.cancels > 0),
            ("a preemption", described.iter().any(|rank| rank.preemptions > 0)),
        ];
        cases.into_iter().filter(|&(_, seen)| !seen).map(|(case, _)| case).collect()
    }
}
