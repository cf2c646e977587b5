//! A worker as one rank of a data-parallel group.

mod mesh;
mod rank;
mod watchdog;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use baton_cluster::groups::Rendezvous;
use baton_core::Placement;
use baton_net::Dialer;
use baton_proto::v1::group_server::GroupServer;
use baton_proto::v1::{self, rank_frame};
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming};

use self::mesh::Mesh;
use self::rank::Rank;
use crate::Worker;

/// How long a new call may take to say which rank it is from.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// An admin's call may overtake what another rank says of the one before, so a rank waits this long for that.
const NEWS_TIMEOUT: Duration = Duration::from_secs(2);
/// The names of the two settings that an admin can change.
const FINGERPRINT: &str = "the model's fingerprint";
const SLEEP: &str = "sleep";

pub struct GroupConfig {
    pub name: String,
    pub rendezvous: Rendezvous,
    /// Where the other ranks find this one's [`Worker::group_service`].
    pub address: String,
    /// The ranks that need no dialling, by address.
    pub in_process: HashMap<String, Channel>,
    /// For the others.
    pub dialer: Dialer,
    /// The time between signs of life, of which every deadline is a multiple.
    pub tick: Duration,
}

impl GroupConfig {
    pub fn new(name: &str, rendezvous: Rendezvous, address: &str) -> Self {
        let (name, address) = (name.to_owned(), address.to_owned());
        Self {
            name,
            rendezvous,
            address,
            in_process: HashMap::new(),
            dialer: Dialer::default(),
            tick: Duration::from_secs(1),
        }
    }
}

/// Where a worker stands with its group, if it has one.
#[derive(Default)]
pub(crate) struct Membership {
    name: OnceLock<String>,
    /// Zero unless the group is whole.
    epoch: watch::Sender<u64>,
    mesh: watch::Sender<Option<Arc<Mesh>>>,
}

impl Membership {
    fn is_whole(&self) -> bool {
        *self.epoch.borrow() != 0
    }
}

impl Worker {
    pub fn placement(&self) -> Placement {
        self.step_loop.info().placement
    }

    /// Keeps a rank in its group, through one epoch after another, until the worker is stopped.
    pub fn join_group(&self, config: GroupConfig) {
        self.membership.name.set(config.name.clone()).expect("a worker is in one group");
        tokio::spawn(Rank::run(self.clone(), config));
    }

    pub fn group_service(&self) -> GroupServer<Self> {
        GroupServer::new(self.clone())
    }

    /// Resolves when the worker can take requests as far as its group goes: at once if it has none.
    pub async fn group_is_whole(&self) {
        let (alone, mut epoch) =
            (!self.placement().is_grouped(), self.membership.epoch.subscribe());
        epoch.wait_for(|&epoch| alone || epoch != 0).await.expect("the sender is in `self`");
    }

    /// Resolves once the group is not as whole as it is at the first poll; never if there is none.
    pub async fn group_is_lost(&self) {
        let (grouped, mut epoch) =
            (self.placement().is_grouped(), self.membership.epoch.subscribe());
        let first = *epoch.borrow();
        let lost = epoch.wait_for(|&epoch| grouped && (epoch == 0 || epoch != first));
        lost.await.expect("the sender is in `self`");
    }

    /// Drains the whole group, which cannot work without this rank. Resolves once the exit of this
    /// rank would cost the others no request.
    pub async fn drain_group(&self) {
        let Some(mesh) = self.membership.mesh.borrow().clone() else { return };
        mesh.state.send_modify(|state| state.stopping = true);
        tokio::select! {
            () = mesh.until(|peers| peers.iter().all(|peer| peer.drained).then_some(())) => {}
            () = self.group_is_lost() => {}
        }
    }

    /// Whether no other rank would call this one to a step. A gateway may not have reached them all.
    pub(crate) async fn other_ranks_are_paused(&self) -> bool {
        self.other_ranks_are(|rank| !rank.serving).await
    }

    /// Whether every other rank could take part in this one's steps.
    pub(crate) async fn other_ranks_are_awake(&self) -> bool {
        self.other_ranks_are(|rank| !rank.asleep).await
    }

    async fn other_ranks_are(&self, wanted: fn(&v1::RankState) -> bool) -> bool {
        let Some(mesh) = self.membership.mesh.borrow().clone() else { return true };
        let all_are = mesh.until(|peers| peers.iter().all(wanted).then_some(()));
        timeout(NEWS_TIMEOUT, all_are).await.is_ok()
    }

    /// Ends a rank's epoch, or its bid for one, and resolves when it is in a later one.
    pub(crate) async fn regroup(&self, cause: &str) {
        let mut meshes = self.membership.mesh.subscribe();
        let Some(mesh) = meshes.borrow_and_update().clone() else { return };
        mesh.abort.fire(cause);
        meshes.changed().await.expect("the sender is in `self`");
        self.group_is_whole().await;
    }

    pub(crate) fn group_status(&self) -> Option<v1::GroupStatus> {
        let Placement { rank, size, expert_parallel } = self.placement();
        let (name, epoch) = (self.membership.name.get()?.clone(), *self.membership.epoch.borrow());
        Some(v1::GroupStatus { name, rank, size, expert_parallel, epoch })
    }
}

/// What ranks must have in common to take the same steps and give the same tokens. The size of the
/// KV pool and the limits that follow from it are each rank's own.
fn settings(worker: &Worker) -> Vec<(String, String)> {
    let info = worker.step_loop.info();
    // A setting that a rank does not list counts as empty, so an unused one must be.
    let drafts = info.verification.map(|(row, step)| format!("{row} tokens a tree, {step} a step"));
    // GPUs that share experts then also exchange their routers' logits.
    let adapts_routers = info.adapters.is_some()
        && info.placement.expert_parallel
        && info.executor.device.starts_with("cuda");
    let settings = [
        ("the release", env!("CARGO_PKG_VERSION").to_owned()),
        ("--data-parallel-size", info.placement.size.to_string()),
        ("--enable-expert-parallel", info.placement.expert_parallel.to_string()),
        (FINGERPRINT, info.fingerprint()),
        (SLEEP, if worker.mode().sleep.is_some() { "asleep" } else { "" }.to_owned()),
        ("--served-model-name", worker.hello().model),
        (
            "the arithmetic (--device, --kv-cache-dtype, --no-deterministic)",
            info.executor.numerics.clone(),
        ),
        ("--max-num-batched-tokens", info.scheduler.max_num_batched_tokens.to_string()),
        ("--max-num-seqs", info.scheduler.max_num_seqs.to_string()),
        ("the size of drafts (--speculative-config)", drafts.unwrap_or_default()),
        ("--enable-lora", if adapts_routers { "true" } else { "" }.to_owned()),
        ("--enforce-eager", info.captured.is_empty().to_string()),
    ];
    settings.map(|(name, value)| (name.to_owned(), value)).into()
}

#[tonic::async_trait]
impl v1::group_server::Group for Worker {
    async fn tell(
        &self,
        request: Request<Streaming<v1::RankFrame>>,
    ) -> Result<Response<v1::TellResponse>, Status> {
        let mut frames = request.into_inner();
        let first = timeout(OPEN_TIMEOUT, frames.message()).await.unwrap_or(Ok(None))?;
        let Some(rank_frame::Kind::Open(open)) = first.and_then(|frame| frame.kind) else {
            return Err(Status::invalid_argument("a rank's call must start with an open frame"));
        };
        let mesh = self.membership.mesh.borrow().clone().filter(|mesh| mesh.nonce == open.nonce);
        match mesh.filter(|_| self.placement().peers().any(|rank| rank == open.rank)) {
            Some(mesh) => Err(mesh.listen(open.rank, frames).await),
            None => {
                Err(Status::failed_precondition("the worker at its address is not in this epoch"))
            }
        }
    }
}
