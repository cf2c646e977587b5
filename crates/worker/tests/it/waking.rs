//! A gateway and a group of two, one of which finds that a trainer still has its memory.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use baton_cluster::groups::Rendezvous;
use baton_core::{Placement, RequestId, StepOutput};
use baton_engine::{
    Abort, Broadcasts, Collective, DeviceError, HostCollective, JoinContext, MemoryPart,
    SleepLevel, StagedWeights, TrainerGroup,
};
use baton_gateway::testing::{soon, text_files, until};
use baton_gateway::{Gateway, WeightsUpdate, WorkerReply};
use baton_model::Tensors;
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::{self, PauseMode};
use baton_sim::{RankDevice, Setup};
use baton_worker::{
    GroupConfig, ModelCard, NewWeights, Reloader, STALL_LIMIT_DEFAULT, ServedTensors, WeightsSource,
};
use prometheus_client::registry::Registry;
use tonic::Code;

use crate::harness::{Served, request};

const RANKS: u32 = 2;
/// The fingerprint that the ranks start with.
const FIRST: &str = "fake-model";
const NO_ROOM_ON_DEVICE: &str = "the device is full";
const NO_ROOM_ON_HOST: &str = "the host is full";
const ALL: v1::WakeUpRequest = v1::WakeUpRequest { weights: true, kv_cache: true };
const WEIGHTS: v1::WakeUpRequest = v1::WakeUpRequest { weights: true, kv_cache: false };
const KV_CACHE: v1::WakeUpRequest = v1::WakeUpRequest { weights: false, kv_cache: true };

/// A rank's device and host. The fingerprint of a folder there is its name.
#[derive(Clone, Debug, Default)]
struct Machine {
    refused_part: Arc<Mutex<Option<MemoryPart>>>,
    /// What its other shards take back when one refuses.
    woken_bytes: Arc<AtomicUsize>,
    host_is_full: Arc<AtomicBool>,
}

impl RankDevice for Machine {
    fn join(&mut self, context: &JoinContext) -> Result<Box<dyn Collective>, DeviceError> {
        Ok(Box::new(HostCollective { exchange: context.exchange.clone(), ranks: RANKS }))
    }

    fn collect(&mut self, _: &mut StepOutput) -> Result<(), DeviceError> {
        Ok(())
    }

    fn wake(&mut self, part: MemoryPart) -> Result<(), DeviceError> {
        let refuses = *self.refused_part.lock().unwrap() == Some(part);
        if refuses { Err(DeviceError(NO_ROOM_ON_DEVICE.into())) } else { Ok(()) }
    }

    fn woken_bytes(&self) -> usize {
        self.woken_bytes.load(Ordering::Relaxed)
    }
}

impl Reloader for Machine {
    fn first_folder(&self) -> &Path {
        Path::new(FIRST)
    }

    fn stage(&self, source: &WeightsSource, _: Placement) -> Result<NewWeights, String> {
        let (staged, fingerprint) = (StagedWeights(vec![]), source.folder.display().to_string());
        Ok(NewWeights { staged, fingerprint, text_files: text_files(), images: None })
    }

    fn check_can_join(&self) -> Result<(), String> {
        Ok(())
    }

    fn join(
        &self,
        _: Placement,
        _: &TrainerGroup,
        _: &Abort,
    ) -> Result<Box<dyn Broadcasts>, DeviceError> {
        Err(DeviceError("there is no trainer".into()))
    }

    fn check_room(&self, _: usize) -> Result<(), String> {
        if self.host_is_full.load(Ordering::Relaxed) { Err(NO_ROOM_ON_HOST.into()) } else { Ok(()) }
    }

    fn complete(&self, sent: Tensors, _: ServedTensors) -> Result<Tensors, String> {
        Ok(sent)
    }
}

struct Group {
    gateway: Gateway,
    ranks: Vec<Served>,
    /// Of rank 1.
    machine: Machine,
}

impl Group {
    async fn awake() -> Self {
        let (rendezvous, mut ranks) = (Rendezvous::in_memory(), Vec::new());
        let machine = Machine::default();
        for (rank, machine) in (0..).zip([Machine::default(), machine.clone()]) {
            let placement = Placement { rank, size: RANKS, expert_parallel: false };
            let engine = Setup::new(64).rank(placement, machine.clone());
            let card = ModelCard {
                name: "model".into(),
                text_files: text_files(),
                reloader: Some(Arc::new(machine)),
                ..ModelCard::default()
            };
            let served = Served::with(engine, card, STALL_LIMIT_DEFAULT).await;
            served.worker.join_group(GroupConfig::new("test", rendezvous.clone(), &served.address));
            ranks.push(served);
        }
        for rank in &ranks {
            soon(rank.worker.group_is_whole()).await;
        }
        let gateway = Gateway::new(&mut Registry::default());
        gateway.set_workers(ranks.iter().map(|rank| rank.address.clone()));
        until(|| gateway.workers().len() == ranks.len()).await;
        Self { gateway, ranks, machine }
    }

    async fn asleep(level: u32) -> Self {
        let group = Self::awake().await;
        check_success(group.sleep(level).await);
        group
    }

    async fn sleep(&self, level: u32) -> Vec<WorkerReply<()>> {
        self.gateway.sleep(None, level, PauseMode::Abort).await.unwrap()
    }

    fn refuse(&self, part: Option<MemoryPart>) {
        *self.machine.refused_part.lock().unwrap() = part;
    }

    async fn wake_up(&self, parts: v1::WakeUpRequest) -> Vec<WorkerReply<v1::PauseState>> {
        self.gateway.wake_up(None, parts).await.unwrap()
    }

    async fn update(&self) -> Vec<WorkerReply<String>> {
        let source = baton_gateway::WeightsSource::Folder("new".into());
        let update = WeightsUpdate { source, abort_requests: false, keep_paused: false };
        let replies = self.gateway.update_weights(None, update).await.unwrap();
        // A rank that went no further refuses other calls until it sees that this one has ended.
        let mut admin = AdminClient::new(self.ranks[0].channel.clone());
        let is_busy = |it: tonic::Status| it.code() == Code::Aborted;
        let pause = v1::PauseRequest { mode: PauseMode::Keep.into(), ..Default::default() };
        soon(async { while admin.pause(pause).await.is_err_and(is_busy) {} }).await;
        replies
    }

    /// A gateway that has no link to rank 1.
    async fn gateway_of_rank_0(&self) -> Gateway {
        let gateway = Gateway::new(&mut Registry::default());
        gateway.set_workers([self.ranks[0].address.clone()]);
        until(|| gateway.workers().len() == 1).await;
        gateway
    }

    fn are_paused(&self) -> [bool; 2] {
        [0, 1].map(|rank| self.ranks[rank].worker.is_paused())
    }

    async fn check_wakes_and_serves(&self, fingerprint: &str) {
        self.refuse(None);
        check_success(self.wake_up(ALL).await);
        for rank in &self.ranks {
            let mut link = rank.link().await;
            assert_eq!(link.hello.fingerprint, fingerprint);
            link.submit(1, request(1, 4, 2));
            assert_eq!(link.answer(1).await.completion.tokens.len(), 2);
        }
    }
}

#[track_caller]
fn check_success<T: std::fmt::Debug>(replies: Vec<WorkerReply<T>>) {
    assert!(replies.iter().all(|reply| reply.result.is_ok()), "{replies:?}");
}

/// One rank has refused, and the other went no further.
#[track_caller]
fn check_refusal<T: std::fmt::Debug>(replies: Vec<WorkerReply<T>>, cause: &str) {
    let failure = |code| {
        let mut failures = replies.iter().filter_map(|reply| reply.result.as_ref().err());
        failures.find(|it| it.code() == code)
    };
    let refusal = failure(Code::FailedPrecondition).filter(|it| it.message().contains(cause));
    assert!(refusal.is_some() && failure(Code::Cancelled).is_some(), "{replies:?}");
}

#[tokio::test]
async fn if_one_rank_has_no_room_for_an_update_none_changes() {
    for (repeats, fingerprint) in [(false, FIRST), (true, "new")] {
        let group = Group::asleep(2).await;
        group.refuse(Some(MemoryPart::Weights));
        check_refusal(group.update().await, NO_ROOM_ON_DEVICE);
        if repeats {
            group.refuse(None);
            check_success(group.update().await);
        }
        group.check_wakes_and_serves(fingerprint).await;
    }
}

#[tokio::test]
async fn no_rank_resumes_while_another_has_memory_asleep() {
    let group = Group::asleep(1).await;
    group.refuse(Some(MemoryPart::KvCache));
    check_refusal(group.wake_up(ALL).await, NO_ROOM_ON_DEVICE);
    check_success(group.gateway.resume(None).await.unwrap());
    assert_eq!(group.are_paused(), [true, true]);
    check_success(group.wake_up(WEIGHTS).await);
    assert_eq!(group.are_paused(), [true, true]);
    group.check_wakes_and_serves(FIRST).await;
}

#[tokio::test]
async fn no_rank_resumes_while_one_that_is_out_of_reach_sleeps() {
    let group = Group::asleep(1).await;
    check_success(group.gateway_of_rank_0().await.wake_up(None, ALL).await.unwrap());
    assert_eq!(group.are_paused(), [true, true]);
    group.check_wakes_and_serves(FIRST).await;
}

#[tokio::test]
async fn no_rank_falls_asleep_while_one_that_is_out_of_reach_serves() {
    let group = Group::awake().await;
    let replies = group.gateway_of_rank_0().await.sleep(None, 1, PauseMode::Abort).await.unwrap();
    let refusal = replies[0].result.as_ref().unwrap_err();
    assert!(refusal.message().contains("has not paused"), "{refusal}");
    let mut link = group.ranks[1].link().await;
    link.submit(2, request(1, 4, 2));
    assert_eq!(link.answer(2).await.completion.tokens.len(), 2);
}

#[test]
fn an_engine_that_is_asleep_launches_no_step() {
    let mut engine = Setup::new(64).rank(Placement::default(), Machine::default());
    assert!(engine.sleep(SleepLevel::OffloadWeights).unwrap());
    engine.submit(RequestId(1), request(1, 4, 2)).unwrap();
    assert!(engine.step().unwrap_err().0.contains("it is asleep"));
}

#[tokio::test]
async fn after_a_refusal_only_the_weights_of_shards_that_woke_need_room_on_the_host() {
    let group = Group::asleep(1).await;
    group.refuse(Some(MemoryPart::Weights));
    group.machine.host_is_full.store(true, Ordering::Relaxed);
    check_refusal(group.wake_up(ALL).await, NO_ROOM_ON_DEVICE);
    check_success(group.sleep(1).await);

    group.machine.woken_bytes.store(1, Ordering::Relaxed);
    check_refusal(group.wake_up(ALL).await, NO_ROOM_ON_DEVICE);
    check_refusal(group.sleep(1).await, NO_ROOM_ON_HOST);
}

#[tokio::test]
async fn weights_that_woke_before_a_refusal_need_room_on_the_host_again() {
    let group = Group::asleep(1).await;
    group.refuse(Some(MemoryPart::KvCache));
    check_refusal(group.wake_up(ALL).await, NO_ROOM_ON_DEVICE);
    group.machine.host_is_full.store(true, Ordering::Relaxed);
    check_refusal(group.sleep(1).await, NO_ROOM_ON_HOST);
}

#[tokio::test]
async fn a_rank_with_all_its_memory_and_no_weights_does_not_resume() {
    let group = Group::asleep(2).await;
    check_success(group.wake_up(KV_CACHE).await);
    group.refuse(Some(MemoryPart::Weights));
    check_refusal(group.update().await, NO_ROOM_ON_DEVICE);
    let mut admin = AdminClient::new(group.ranks[0].channel.clone());
    let state = admin.resume(v1::ResumeRequest {}).await.unwrap().into_inner();
    assert!(state.is_paused && state.has_memory_asleep);
    group.check_wakes_and_serves(FIRST).await;
}
