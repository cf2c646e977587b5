//! Brings a worker's requests to an end or to a halt, and lets it serve again.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use baton_proto::v1::PauseMode;
use tokio::time::sleep;
use tonic::Status;

use super::rest::POLL_INTERVAL;
use super::{Mode, Phase};
use crate::Worker;

/// How long a worker with no request waits for a gateway that may yet send it the rest of an answer.
/// It takes this long only if a client has stopped reading, or other workers are still busy.
const SETTLE_TIME_MAX: Duration = Duration::from_secs(5);

/// Ends the worker's [`Phase`] when it is dropped.
pub(super) struct Transition<'a>(&'a Worker);

impl Worker {
    pub(crate) fn mode(&self) -> Mode {
        *self.control.mode.borrow()
    }

    /// Whether an admin has paused it or put it to sleep.
    pub fn is_paused(&self) -> bool {
        self.mode().is_paused
    }

    /// Where a link notes the latest round for which its gateway has settled.
    pub(crate) fn settled_round(&self) -> Arc<AtomicU64> {
        let round = Arc::default();
        let mut links = self.control.settled_rounds.lock().unwrap_or_else(PoisonError::into_inner);
        links.retain(|link| link.strong_count() > 0);
        links.push(Arc::downgrade(&round));
        round
    }

    fn gateways_have_settled(&self) -> bool {
        let (links, round) = (self.control.settled_rounds.lock(), self.mode().round);
        let links = links.unwrap_or_else(PoisonError::into_inner);
        links.iter().filter_map(|it| it.upgrade()).all(|it| it.load(Ordering::Relaxed) == round)
    }

    /// Fails if waiting for the requests would never end.
    pub(super) fn check_can_finish(&self) -> Result<(), Status> {
        match self.occupancy.receiver_count() {
            kept @ 1.. if self.mode().is_paused => Err(Status::failed_precondition(format!(
                "the worker is paused with {kept} unfinished answers, which cannot go on with other \
                 weights; resume so that they finish, or have this call abort them"
            ))),
            _ => Ok(()),
        }
    }

    /// Resolves when the worker has no request. Unless it `aborts`, it may still be sent some.
    pub(super) async fn finish_requests(&self, aborts: bool) -> Transition<'_> {
        let transition = Transition(self);
        self.control.mode.send_modify(|mode| mode.round += 1);
        transition.enter(if aborts { Phase::Aborting } else { Phase::Finishing });
        self.occupancy.closed().await;
        transition
    }

    pub(super) async fn pause_requests(&self, how: PauseMode, clears: bool) -> Result<(), Status> {
        if how == PauseMode::Keep {
            self.set_paused(true);
            return self.rest().await.map(drop);
        }
        if how == PauseMode::Wait {
            self.check_can_finish()?;
        }
        let transition = self.finish_requests(how == PauseMode::Abort).await;
        transition.close().await;
        self.set_paused(true);
        if clears { self.reset_cache(false).await.map(drop) } else { Ok(()) }
    }

    pub(super) fn set_paused(&self, is_paused: bool) {
        if self.mode().is_paused != is_paused {
            tracing::info!(
                "an admin has {} the worker",
                if is_paused { "paused" } else { "resumed" }
            );
        }
        self.set_frozen(is_paused);
        self.control.mode.send_modify(|mode| {
            (mode.is_paused, mode.sleep) = (is_paused, mode.sleep.filter(|_| is_paused));
        });
    }
}

impl Transition<'_> {
    pub fn enter(&self, phase: Phase) {
        self.0.control.mode.send_modify(|mode| mode.phase = Some(phase));
    }

    /// Resolves when the worker has no request and takes none. An answer may be between two
    /// attempts, as after a failover or when its reasoning is cut short, and is waited for.
    pub async fn close(&self) {
        let (worker, mut empty_since) = (self.0, Instant::now());
        while worker.mode().phase == Some(Phase::Finishing) {
            if worker.occupancy.receiver_count() > 0 {
                worker.occupancy.closed().await;
                empty_since = Instant::now();
            } else if worker.gateways_have_settled() || empty_since.elapsed() > SETTLE_TIME_MAX {
                break;
            }
            sleep(POLL_INTERVAL).await;
        }
        self.enter(Phase::Closed);
        worker.occupancy.closed().await;
    }
}

impl Drop for Transition<'_> {
    fn drop(&mut self) {
        self.0.control.mode.send_modify(|mode| {
            mode.era += u64::from(mode.phase.take() == Some(Phase::Switching));
        });
    }
}
