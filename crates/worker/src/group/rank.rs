//! The life of a rank: meet the others, join, serve until the epoch is lost, leave, and again.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use baton_cluster::groups::{Bid, Formation, Obstacle, Seat};
use baton_core::{GroupStep, Placement};
use baton_engine::{DeviceError, Engine, Event, JoinContext, ProgressCounter, Unavailable};
use baton_net::Channel;
use baton_proto::v1::RankState;
use tokio::sync::watch;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval, sleep, timeout_at};

use super::mesh::Mesh;
use super::watchdog::{StallCounter, Verdict, Watchdog};
use super::{FINGERPRINT, GroupConfig, SLEEP, settings};
use crate::Worker;

/// For every rank's device to connect and capture its graphs.
const JOIN_TICKS_MAX: u32 = 60;
/// After an abort, for a step loop that shows no progress to come back.
const LEAVE_TICKS_MAX: u32 = 30;
/// For which a rank bears a difference from the others that only its restart can end.
const STRANDED_TICKS_MAX: u32 = 3;

pub(super) struct Rank {
    worker: Worker,
    config: GroupConfig,
    placement: Placement,
    progress: ProgressCounter,
}

impl Rank {
    /// Runs until the step loop ends.
    pub async fn run(worker: Worker, config: GroupConfig) {
        let placement = worker.step_loop.info().placement;
        let rank = Self { worker, config, placement, progress: ProgressCounter::default() };
        let reason = tokio::select! {
            reason = rank.worker.ended() => reason,
            never = rank.epochs() => match never {},
        };
        if let Some(mesh) = rank.worker.membership.mesh.send_replace(None) {
            mesh.abort.fire(reason.to_string());
        }
    }

    async fn epochs(&self) -> Infallible {
        let mut last_epoch = 0;
        loop {
            let mesh = Mesh::new(self.placement);
            self.worker.membership.mesh.send_replace(Some(mesh.clone()));
            let epoch = async {
                let formation = self.meet(mesh.nonce, last_epoch).await;
                last_epoch = formation.epoch;
                tokio::select! {
                    // First, so that the others know this rank's mode by the time it has joined.
                    biased;
                    never = self.tell_mode(&mesh) => match never {},
                    cause = self.serve(&mesh, formation) => cause,
                    cause = self.watch(&mesh) => cause,
                }
            };
            tokio::select! {
                cause = epoch => mesh.abort.fire(cause),
                _ = mesh.aborted() => {}
            }
            let was_whole = self.dissolve(mesh.aborted().await);
            self.leave().await;
            if !was_whole {
                sleep(self.config.tick).await;
            }
        }
    }

    async fn meet(&self, nonce: u64, last_epoch: u64) -> Formation {
        let seat = Seat { address: self.config.address.clone(), nonce };
        let bid = Bid { seat, last_epoch, settings: settings(&self.worker) };
        let Placement { rank, size, .. } = self.placement;
        let (latest, obstacles) = watch::channel(None);
        let waiting = |obstacle: &Obstacle| {
            latest.send_replace(Some(obstacle.clone()));
            let (group, cause) = (&self.config.name, obstacle.to_string());
            match obstacle {
                Obstacle::Absent(_) => tracing::info!(group, rank, cause, "the group is forming"),
                _ => tracing::warn!(group, rank, cause, "the group cannot form"),
            }
            self.worker.step_loop.set_apart(Some(cause));
        };
        let ticket = || self.on_step_thread(Engine::ticket);
        tokio::select! {
            formation = self.config.rendezvous.meet((rank, size), &bid, ticket, waiting) => formation,
            never = self.end_if_stranded(obstacles) => match never {},
        }
    }

    /// A rank that restarts is awake and has its first weights. No admin can reach a group that is
    /// apart, so the ranks that an admin has changed have to restart too.
    async fn end_if_stranded(&self, obstacles: watch::Receiver<Option<Obstacle>>) -> Infallible {
        let (mut ticks, mut stranded_ticks) = (self.ticks(), 0);
        while stranded_ticks < STRANDED_TICKS_MAX {
            ticks.tick().await;
            let mode = self.worker.mode();
            let is_stranded = match &*obstacles.borrow() {
                // The others may be taking the same update.
                _ if mode.phase.is_some() => false,
                Some(Obstacle::Mismatch { setting, ours, .. }) => match setting.as_str() {
                    FINGERPRINT => mode.updates > 0,
                    SLEEP => !ours.is_empty(),
                    _ => false,
                },
                _ => false,
            };
            stranded_ticks = if is_stranded { stranded_ticks + 1 } else { 0 };
        }
        self.worker.abandon(
            "another rank of its group has restarted since an admin updated it or put it to sleep; \
             restart it too, and repeat that call"
                .into(),
        );
        pending().await
    }

    /// Resolves only with a cause to end the epoch.
    async fn serve(&self, mesh: &Arc<Mesh>, formation: Formation) -> String {
        let epoch = formation.epoch;
        self.worker.step_loop.set_apart(Some(format!("its ranks are joining epoch {epoch}")));
        let limit = self.config.tick * JOIN_TICKS_MAX;
        let deadline = Instant::now() + limit;
        match timeout_at(deadline, self.join(mesh, formation, deadline)).await {
            Ok(Ok(())) => {}
            Ok(Err(cause)) => return cause,
            Err(_) => return format!("the ranks' devices did not connect within {limit:?}"),
        }
        self.worker.step_loop.set_apart(None);
        self.worker.membership.epoch.send_replace(epoch);
        let (group, rank) = (&self.config.name, self.placement.rank);
        tracing::info!(group, rank, epoch, "the group is whole");
        tokio::join!(self.relay_wakes(mesh, epoch), self.make_way(mesh)).0
    }

    async fn join(
        &self,
        mesh: &Arc<Mesh>,
        Formation { epoch, seats, ticket }: Formation,
        deadline: Instant,
    ) -> Result<(), String> {
        for rank in self.placement.peers() {
            let seat =
                seats.get(rank as usize).ok_or("the epoch was declared with too few ranks")?;
            mesh.call(rank, seat.nonce, self.channel(&seat.address)?);
        }
        let (abort, progress, exchange) = (mesh.abort.clone(), self.progress.clone(), mesh.clone());
        let context =
            JoinContext { epoch, ticket, deadline: deadline.into(), abort, progress, exchange };
        let state = mesh.state.clone();
        let wake = move |at: GroupStep| state.send_modify(|state| state.wake = Some(at.step));
        self.on_step_thread(move |engine| engine.join(&context, Box::new(wake))).await;
        mesh.abort.check().map_err(|failure| failure.0)?;
        mesh.state.send_modify(|state| state.joined = true);
        mesh.until(|peers| peers.iter().all(|peer| peer.joined).then_some(())).await;
        Ok(())
    }

    fn channel(&self, address: &str) -> Result<Channel, String> {
        if let Some(channel) = self.config.in_process.get(address) {
            return Ok(channel.clone().into());
        }
        let channel = self.config.dialer.connect_lazy(address);
        channel.map_err(|_| format!("a rank gave {address:?} as its address"))
    }

    /// Never resolves.
    async fn relay_wakes(&self, mesh: &Mesh, epoch: u64) -> String {
        let mut relayed = None;
        loop {
            let newer = move |peers: Vec<RankState>| {
                peers.iter().filter_map(|peer| peer.wake).max().filter(|&step| Some(step) > relayed)
            };
            let step = *relayed.insert(mesh.until(newer).await);
            self.worker.step_loop.run(move |engine| {
                engine.wake(GroupStep { epoch, step });
                Ok(())
            });
        }
    }

    /// When any rank is about to exit, this one gives up its requests while the group still works.
    async fn make_way(&self, mesh: &Mesh) {
        let mut own = mesh.state.subscribe();
        tokio::select! {
            () = mesh.until(|peers| peers.iter().any(|peer| peer.stopping).then_some(())) => {
                tracing::info!("draining, since another rank of the group is stopping");
            }
            () = async { drop(own.wait_for(|own| own.stopping).await) } => {}
        }
        self.worker.drain_for_epoch(true);
        self.worker.drained().await;
        mesh.state.send_modify(|state| state.drained = true);
    }

    /// Keeps the others told whether an admin has paused this rank or put it to sleep.
    async fn tell_mode(&self, mesh: &Mesh) -> Infallible {
        let mut modes = self.worker.control.mode.subscribe();
        loop {
            let mode = *modes.borrow_and_update();
            mesh.state.send_modify(|state| {
                (state.serving, state.asleep) = (!mode.is_paused, mode.has_memory_asleep());
            });
            modes.changed().await.expect("the sender is in the worker");
        }
    }

    /// Sends the signs of life, and resolves when the watchdog has a verdict.
    async fn watch(&self, mesh: &Mesh) -> String {
        let (mut ticks, mut watchdog) = (self.ticks(), Watchdog::default());
        loop {
            ticks.tick().await;
            let progress = self.progress.count();
            mesh.state.send_modify(|state| state.pulse = progress);
            let in_step = self.worker.membership.is_whole()
                && !self.worker.step_loop.status().busy_for.is_zero();
            match watchdog.tick(&mesh.peers(), in_step.then_some(progress)) {
                Some(Verdict::Silent { rank, ticks }) => {
                    return format!(
                        "rank {rank} has been silent for {:?}",
                        self.config.tick * ticks
                    );
                }
                Some(Verdict::Stuck { ticks }) => {
                    return format!("no rank has made progress for {:?}", self.config.tick * ticks);
                }
                None => {}
            }
        }
    }

    /// Fails the requests without the step loop's help, since it may be what is stuck. Returns
    /// whether the group had been whole.
    fn dissolve(&self, cause: String) -> bool {
        let (group, rank) = (&self.config.name, self.placement.rank);
        tracing::warn!(group, rank, cause, "the group has aborted");
        self.worker.step_loop.set_apart(Some(cause.clone()));
        // An error only says that no link is open.
        self.worker.events.send(Arc::new(Event::Ended(Unavailable::Apart(cause)))).ok();
        self.worker.drain_for_epoch(false);
        self.worker.membership.epoch.send_replace(0) != 0
    }

    /// Ends the worker if its step loop does not come back.
    async fn leave(&self) {
        let stuck = async {
            let (mut ticks, mut stall) = (self.ticks(), StallCounter::default());
            while stall.tick(self.progress.count()) < LEAVE_TICKS_MAX {
                ticks.tick().await;
            }
        };
        tokio::select! {
            () = self.on_step_thread(Engine::leave) => {}
            () = stuck => {
                let limit = self.config.tick * LEAVE_TICKS_MAX;
                self.worker.abandon(format!("its device is still stuck {limit:?} after an abort"));
                pending().await
            }
        }
    }

    /// Never resolves if the step loop ends first, as it does when `task` fails.
    async fn on_step_thread<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Engine) -> Result<T, DeviceError> + Send + 'static,
    ) -> T {
        match self.worker.on_step_thread(task).await {
            Ok(value) => value,
            Err(_) => pending().await,
        }
    }

    fn ticks(&self) -> Interval {
        let mut ticks = interval(self.config.tick);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks
    }
}
