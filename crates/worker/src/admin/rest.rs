//! Holds the engine still between two steps, and empties its cache there.

use std::time::Duration;

use tokio::time::sleep;
use tonic::Status;

use crate::Worker;

/// How often an admin call looks whether what it waits for has happened.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// No step is in flight or planned until this is dropped, nor afterwards if the worker is paused.
pub(super) struct Rest<'a>(&'a Worker);

impl Worker {
    pub(super) async fn rest(&self) -> Result<Rest<'_>, Status> {
        let rest = Rest(self);
        self.set_frozen(true);
        rest.settle().await?;
        Ok(rest)
    }

    pub(super) fn set_frozen(&self, is_frozen: bool) {
        self.step_loop.run(move |engine| {
            engine.scheduler_mut().set_frozen(is_frozen);
            Ok(())
        });
    }

    /// Returns how many pages stay because they are held.
    pub(super) async fn reset_cache(&self, preempts: bool) -> Result<u32, Status> {
        let rest = self.rest().await?;
        let reset = self.on_step_thread(move |engine| {
            let scheduler = engine.scheduler_mut();
            if preempts {
                scheduler.preempt_all();
            }
            scheduler.reset_cache();
            Ok(scheduler.stats().pool.held)
        });
        let held_pages = reset.await?;
        // By then the tiers have deleted their blocks.
        rest.settle().await?;
        tracing::info!(held_pages, "an admin has reset the prefix cache");
        Ok(held_pages)
    }
}

impl Rest<'_> {
    /// Waits for the steps and copies that are under way.
    async fn settle(&self) -> Result<(), Status> {
        while !self.0.on_step_thread(|engine| Ok(engine.scheduler().is_at_rest())).await? {
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

impl Drop for Rest<'_> {
    fn drop(&mut self) {
        self.0.set_frozen(self.0.mode().is_paused);
    }
}
