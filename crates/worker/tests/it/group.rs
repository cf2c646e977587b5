//! Ranks over loopback, with devices that are slow, stuck or broken on demand.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use baton_cluster::groups::{Bid, Rendezvous, Seat};
use baton_core::{Placement, StepOutput};
use baton_engine::{Collective, DeviceError, HostCollective, JoinContext};
use baton_proto::v1::group_client::GroupClient;
use baton_proto::v1::rank_frame::Kind;
use baton_proto::v1::{GatewayFrame, RankFrame, RankOpen, RankState};
use baton_sim::{RankDevice, Setup, expected};
use baton_worker::GroupConfig;
use tonic::Code;

use crate::harness::{DEADLINE, Served, request};

const RANKS: u32 = 2;
/// Short, yet so long that a busy machine does not keep a rank silent for six.
const TICK: Duration = Duration::from_millis(300);

type Act = Box<dyn FnOnce(&JoinContext) -> Result<(), DeviceError> + Send>;

/// What a device does in its next call of each kind.
#[derive(Default)]
struct Script {
    join: Option<Act>,
    collect: Option<Act>,
    leave: Option<Act>,
}

struct Device {
    script: Script,
    context: Option<JoinContext>,
}

impl Device {
    fn act(&mut self, cue: fn(&mut Script) -> &mut Option<Act>) -> Result<(), DeviceError> {
        let act = cue(&mut self.script).take();
        act.map_or(Ok(()), |act| act(self.context.as_ref().unwrap()))
    }
}

impl RankDevice for Device {
    fn join(&mut self, context: &JoinContext) -> Result<Box<dyn Collective>, DeviceError> {
        self.context = Some(context.clone());
        self.act(|script| &mut script.join)?;
        Ok(Box::new(HostCollective { exchange: context.exchange.clone(), ranks: RANKS }))
    }

    fn collect(&mut self, _: &mut StepOutput) -> Result<(), DeviceError> {
        self.act(|script| &mut script.collect)
    }

    fn leave(&mut self) -> Result<(), DeviceError> {
        self.act(|script| &mut script.leave)
    }
}

async fn group(scripts: [Script; RANKS as usize]) -> Vec<Served> {
    let (rendezvous, mut ranks) = (Rendezvous::in_memory(), Vec::new());
    for (rank, script) in (0..).zip(scripts) {
        let placement = Placement { rank, size: RANKS, expert_parallel: false };
        let device = Device { script, context: None };
        let setup = Setup { overlap: true, ..Setup::new(64) };
        let served = Served::new(setup.rank(placement, device)).await;
        let config = GroupConfig::new("test", rendezvous.clone(), &served.address);
        served.worker.join_group(GroupConfig { tick: TICK, ..config });
        ranks.push(served);
    }
    ranks
}

/// Rank 0 is sound.
async fn group_with(script: Script) -> Vec<Served> {
    group([Script::default(), script]).await
}

fn in_collect(
    act: impl FnOnce(&JoinContext) -> Result<(), DeviceError> + Send + 'static,
) -> Script {
    Script { collect: Some(Box::new(act)), ..Script::default() }
}

fn fails(cause: &'static str) -> Option<Act> {
    Some(Box::new(move |_| Err(DeviceError(cause.into()))))
}

/// Runs a request on `rank` once it is in `epoch`. An error is the cause that the gateway is given.
async fn run(rank: &Served, epoch: u64) -> Result<(), String> {
    rank.wait_until(|worker| worker.group.as_ref().unwrap().epoch == epoch).await;
    let (mut link, request) = (rank.link().await, request(1, 20, 10));
    link.submit(1, request.clone());
    let answer = link.answer(1).await;
    if let Some(failure) = answer.failure {
        assert_eq!(
            (failure.code(), link.error().await.code()),
            (Code::Unavailable, Code::Unavailable)
        );
        return Err(failure.message().to_owned());
    }
    assert_eq!(answer.completion.token_ids(), expected(&request, 8192).token_ids());
    Ok(())
}

#[track_caller]
fn assert_failed(outcome: Result<(), String>, cause: &str) {
    assert!(outcome.as_ref().is_err_and(|got| got.contains(cause)), "{outcome:?}");
}

#[tokio::test]
async fn a_step_far_past_the_deadline_is_waited_for_while_it_makes_progress() {
    let ranks = group_with(in_collect(|context| {
        for _ in 0..15 {
            thread::sleep(TICK);
            context.progress.advance();
        }
        Ok(())
    }))
    .await;
    assert_eq!(run(&ranks[0], 1).await, Ok(()));
}

#[tokio::test]
async fn a_stuck_step_is_aborted_and_the_group_forms_again() {
    let ranks = group_with(in_collect(|context| {
        let (release, released) = mpsc::channel();
        context.abort.on_fire(move || release.send(()).unwrap());
        released.recv().unwrap();
        Ok(())
    }))
    .await;
    assert_failed(run(&ranks[0], 1).await, "no rank has made progress");
    assert_eq!(run(&ranks[1], 2).await, Ok(()));
}

#[tokio::test]
async fn a_device_that_ignores_the_abort_fails_its_requests_and_then_its_worker() {
    let (_held, never) = mpsc::channel::<()>();
    let ranks = group_with(in_collect(move |_| never.recv().or(Ok(())))).await;
    assert_failed(run(&ranks[1], 1).await, "no rank has made progress");
    assert!(ranks[1].worker.failed().await.contains("still stuck"));
    ranks[1].worker.stop();

    assert_eq!(ranks[0].worker.liveness(), Ok(()));
    let refusal = ranks[0].link_with(GatewayFrame::open()).await.err().unwrap();
    assert!(refusal.message().contains("waiting for rank 1"), "{refusal}");
}

#[tokio::test]
async fn a_failed_join_or_step_costs_an_epoch_and_every_rank_learns_why() {
    let ranks =
        group_with(Script { join: fails("no"), collect: fails("bus fault"), leave: None }).await;
    assert_failed(run(&ranks[0], 2).await, "rank 1 reports: bus fault");
    assert_eq!(run(&ranks[0], 3).await, Ok(()));
}

#[tokio::test]
async fn a_device_beyond_repair_fails_its_worker_alone() {
    let ranks =
        group_with(Script { join: None, collect: fails("bus fault"), leave: fails("gone") }).await;
    assert_failed(run(&ranks[0], 1).await, "bus fault");
    assert!(ranks[1].worker.failed().await.contains("gone"));
    assert_eq!(ranks[0].worker.liveness(), Ok(()));
}

#[tokio::test]
async fn messages_of_any_size_arrive_whole() {
    let message =
        |from: usize, len: usize| (from..from + len).map(|at| at as u8).collect::<Vec<_>>();
    let script = |rank: usize| {
        in_collect(move |context| {
            for lens in [[0, 5 << 20], [1 << 20, 1], [0, 0]] {
                let got = context.exchange.all_to_all(vec![message(rank, lens[rank]); 2])?;
                assert!(got == [0, 1].map(|from| message(from, lens[from])));
            }
            Ok(())
        })
    };
    assert_eq!(run(&group([script(0), script(1)]).await[0], 1).await, Ok(()));
}

#[tokio::test]
async fn a_rank_that_knows_nothing_of_drafts_is_seated_in_a_group_without_them() {
    let placement = Placement { rank: 0, size: RANKS, expert_parallel: false };
    let device = Device { script: Script::default(), context: None };
    let engine = Setup::new(64).rank(placement, device);
    let (info, rendezvous) = (engine.info().clone(), Rendezvous::in_memory());
    let leader = Served::new(engine).await;
    leader.worker.join_group(GroupConfig::new("test", rendezvous.clone(), &leader.address));

    let settings = [
        ("the release", env!("CARGO_PKG_VERSION")),
        ("--data-parallel-size", "2"),
        ("--enable-expert-parallel", "false"),
        ("the model's fingerprint", &info.fingerprint()),
        ("--served-model-name", ""),
        (
            "the arithmetic (--device, --kv-cache-dtype, --no-deterministic)",
            &info.executor.numerics,
        ),
        ("--max-num-batched-tokens", "64"),
        ("--max-num-seqs", "8"),
        ("--enforce-eager", "false"),
    ];
    let settings = settings.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    let other = Served::new(Setup::new(64).engine().unwrap()).await;
    let bid = Bid { seat: Seat { address: other.address, nonce: 1 }, last_epoch: 0, settings };
    let meeting = rendezvous.meet((1, RANKS), &bid, || async { Vec::new() }, |_| {});
    assert_eq!(tokio::time::timeout(DEADLINE, meeting).await.unwrap().seats[1], bid.seat);
}

#[tokio::test]
async fn a_stray_call_is_refused_and_does_the_group_no_harm() {
    let ranks = group_with(Script::default()).await;
    assert_eq!(run(&ranks[0], 1).await, Ok(()));
    for (first, want) in [
        (Kind::Open(RankOpen { rank: 1, nonce: 7 }), Code::FailedPrecondition),
        (Kind::State(RankState::default()), Code::InvalidArgument),
    ] {
        let frames = tokio_stream::iter([RankFrame { kind: Some(first) }]);
        let refusal = GroupClient::new(ranks[0].channel.clone()).tell(frames).await.unwrap_err();
        assert_eq!(refusal.code(), want);
    }
    assert_eq!(run(&ranks[1], 1).await, Ok(()));
}
