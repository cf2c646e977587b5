//! Lends a paused worker's memory to another program, and takes it back.

use baton_cluster::members::Role;
use baton_engine::{DeviceError, MemoryPart, SleepLevel, StagedWeights};
use baton_proto::v1::{self, PauseMode};
use tonic::Status;

use super::mode::{Mode, Sleep};
use super::rest::POLL_INTERVAL;
use crate::Worker;

impl Worker {
    pub(super) fn check_can_sleep(&self, level: u32, how: PauseMode) -> Result<(), Status> {
        match level {
            0 => Ok(()),
            3.. => Err(Status::invalid_argument("level must be 0, 1 or 2")),
            // A frozen hand-off would never give its pages up.
            _ if how == PauseMode::Keep && self.role() != Role::Both => Err(Status::unimplemented(
                "a prefill or generation worker cannot keep its requests while it sleeps; use \
                     mode=wait or mode=abort",
            )),
            1 => {
                let reloader = self.reloader()?;
                let bytes = self.mode().bytes_to_offload(self.step_loop.info().offloaded_bytes);
                bytes.map_or(Ok(()), |bytes| reloader.check_room(bytes)).map_err(|why| {
                    Status::failed_precondition(format!("{why}, or sleep at level 2"))
                })
            }
            _ => self.reloader().map(drop),
        }
    }

    pub(super) async fn fall_asleep(&self, level: u32) -> Result<(), Status> {
        self.check_can_sleep(level, PauseMode::Abort)?;
        let mode = self.mode();
        if !mode.is_paused {
            return Err(Status::failed_precondition("another admin has resumed the worker"));
        }
        if level == 0 {
            return Ok(());
        }
        if !self.other_ranks_are_paused().await {
            return Err(Status::failed_precondition(
                "another rank of its group has not paused, and needs this one for its steps; repeat \
                 the call when the gateway reaches every rank",
            ));
        }
        let _rest = self.rest().await?;
        let lacks_weights = level == 2 || mode.sleep.is_some_and(|sleep| sleep.lacks_weights);
        let sleep = Sleep::new(level, lacks_weights);
        // First, since the engine goes through with it even if this call is dropped.
        self.control.mode.send_modify(|mode| mode.sleep = Some(sleep));
        let depth =
            if lacks_weights { SleepLevel::DiscardWeights } else { SleepLevel::OffloadWeights };
        while !self.on_step_thread(move |engine| engine.sleep(depth)).await? {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        tracing::info!(level, "an admin has put the worker to sleep");
        Ok(())
    }

    /// Discarded weights are read again only when the last part wakes, since a trainer usually
    /// sends new ones before that.
    pub(super) async fn wake(&self, parts: v1::WakeUpRequest) -> Result<(), Status> {
        let Some(sleep) = self.mode().sleep else { return Ok(()) };
        let woken = [(MemoryPart::Weights, parts.weights), (MemoryPart::KvCache, parts.kv_cache)];
        let wakes_all = woken.iter().all(|&(part, wakes)| wakes || !sleep.is_asleep(part));
        let reads = sleep.lacks_weights && wakes_all;
        let staged = if reads { Some(self.read_weights_again().await?) } else { None };
        for (part, _) in woken.into_iter().filter(|&(_, wakes)| wakes) {
            self.wake_part(part).await?;
        }
        if let Some(staged) = staged {
            self.on_step_thread(|engine| engine.restore_weights(staged)).await?;
            self.control.mode.send_modify(Mode::note_weights_loaded);
        }
        Ok(())
    }

    /// A trainer may still hold the memory, which is no reason for the worker to end.
    pub(super) async fn wake_part(&self, part: MemoryPart) -> Result<(), Status> {
        if !self.mode().sleep.is_some_and(|sleep| sleep.is_asleep(part)) {
            return Ok(());
        }
        let mode = self.control.mode.clone();
        // The step thread notes it, since it goes through with it even if this call is dropped.
        let woken = self.on_step_thread(move |engine| {
            let woken = engine.wake_memory(part);
            let note = |sleep: &mut Sleep| match woken {
                Ok(()) => sleep.note_awake(part),
                Err(_) => sleep.woken_bytes = engine.woken_bytes(),
            };
            mode.send_modify(|mode| mode.sleep.iter_mut().for_each(note));
            Ok(woken)
        });
        woken.await?.map_err(|DeviceError(why)| Status::failed_precondition(why))
    }

    async fn read_weights_again(&self) -> Result<StagedWeights, Status> {
        let served = self.served();
        let lost = |why: &str| {
            Status::failed_precondition(format!(
                "sleep has discarded the weights, and {} no longer has them ({why}); call \
                 /update_weights_from_disk, and then wake the worker",
                served.source.folder.display()
            ))
        };
        let new = self.stage(served.source.clone()).await.map_err(|it| lost(it.message()))?;
        if !served.has_weights_of(&new) {
            return Err(lost("it has others"));
        }
        Ok(new.staged)
    }
}
