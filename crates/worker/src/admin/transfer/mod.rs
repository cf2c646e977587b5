//! Takes tensors from a trainer by vLLM's protocol. They wait in host memory for an update, so a
//! transfer that breaks off leaves the served weights whole.

mod packing;
mod store;

use std::collections::HashMap;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use baton_engine::{Abort, Broadcasts, DeviceError, ProgressCounter, TrainerGroup};
use baton_model::{SentTensor, Tensors};
use baton_proto::v1::{self, join_trainer_request::Rendezvous};
use rayon::prelude::*;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tonic::Status;

use self::packing::{ALIGNMENT, Broadcast, Packing, Piece};
use super::Reloader;
use crate::Worker;

/// For the trainer to turn up, and for each broadcast.
const PATIENCE: Duration = Duration::from_secs(120);
const COPY_CHUNK_BYTES: usize = 4 << 20;

pub(super) struct Trainer {
    link: Box<dyn Broadcasts>,
    abort: Abort,
    /// Those that may broadcast, which come first.
    ranks: u32,
    packing: Packing,
    /// What each of them sent last.
    lists: HashMap<u32, Vec<v1::SentTensor>>,
    /// Set from the start of a transfer until its update.
    received: Option<Tensors>,
}

impl Drop for Trainer {
    fn drop(&mut self) {
        self.abort.fire("the worker has left the trainer");
    }
}

/// Ends the communicator if a call is dropped or fails, since its ranks are then out of step.
struct CallOff(Option<Abort>);

impl Drop for CallOff {
    fn drop(&mut self) {
        self.0.iter().for_each(|abort| abort.fire("the call has ended"));
    }
}

impl Worker {
    fn trainer(&self) -> MutexGuard<'_, Option<Trainer>> {
        self.control.trainer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn reloader_for_trainers(&self) -> Result<Arc<dyn Reloader>, Status> {
        let reloader = self.reloader()?;
        reloader.check_can_join().map(|()| reloader).map_err(Status::unimplemented)
    }

    pub(super) async fn meet_trainer(&self, call: v1::JoinTrainerRequest) -> Result<(), Status> {
        let reloader = self.reloader_for_trainers()?;
        let v1::JoinTrainerRequest { rank, world_size: size, trainer_ranks: ranks, .. } = call;
        let packing = match call.packed_buffer_bytes as usize {
            0 => Packing::None,
            1..ALIGNMENT => return Err(Status::invalid_argument("the buffer is too small")),
            bytes => Packing::Cut(bytes),
        };
        self.dismiss_trainer().await;
        let id = match call.rendezvous {
            Some(Rendezvous::NcclId(id)) => id.try_into().ok(),
            Some(Rendezvous::Store(v1::TrainerStore { host, port })) => {
                let fetched = timeout(PATIENCE, store::fetch_id(&host, port as u16)).await;
                let fetched = fetched.map_err(Into::into).flatten();
                Some(fetched.map_err(|why| broken(format!("at {host:?}, port {port}: {why}")))?)
            }
            None => None,
        };
        let id = id.filter(|_| (ranks..size).contains(&rank));
        let id = id.ok_or_else(|| Status::invalid_argument("the id or the rank is not valid"))?;
        let (abort, placement) = (Abort::default(), self.placement());
        let trainer = beside(abort.clone(), move |_| {
            let link = reloader.join(placement, &TrainerGroup { id, rank, size }, &abort)?;
            Ok(Trainer { link, abort, ranks, packing, lists: HashMap::new(), received: None })
        });
        let trainer = trainer.await?;
        *self.trainer() = Some(trainer);
        tracing::info!(rank, size, "the worker has joined a trainer");
        Ok(())
    }

    pub(super) async fn dismiss_trainer(&self) {
        let trainer = self.trainer().take();
        spawn_blocking(|| drop(trainer)).await.ok();
    }

    /// What an unfinished transfer has brought is dropped.
    pub(super) fn begin_transfer(&self) -> Result<(), Status> {
        self.reloader_for_trainers()?;
        if self.placement().is_grouped() && !self.mode().is_paused {
            return Err(Status::failed_precondition(
                "a group's steps and a trainer's broadcasts could wait for each other; call /pause first",
            ));
        }
        self.trainer().as_mut().ok_or_else(no_trainer)?.received = Some(Tensors::default());
        Ok(())
    }

    /// After any failure the worker has left the trainer.
    pub(super) async fn receive_tensors(
        &self,
        call: v1::ReceiveWeightsRequest,
    ) -> Result<(), Status> {
        let reloader = self.reloader_for_trainers()?;
        let mut trainer = self.trainer().take().ok_or_else(no_trainer)?;
        let trainer = beside(trainer.abort.clone(), move |progress| {
            trainer.receive(call, &*reloader, progress).map(|()| trainer)
        });
        let trainer = trainer.await?;
        *self.trainer() = Some(trainer);
        Ok(())
    }

    /// They stay, so an update that is refused can be tried again.
    pub(super) fn received(&self) -> Result<Tensors, Status> {
        self.reloader_for_trainers()?;
        let received = self.trainer().as_ref().ok_or_else(no_trainer)?.received.clone();
        match received {
            None => Err(Status::failed_precondition(NO_TRANSFER)),
            Some(tensors) if tensors.is_empty() => Err(Status::failed_precondition(
                "no tensor has arrived since /start_weight_update; call /update_weights first",
            )),
            Some(tensors) => Ok(tensors),
        }
    }

    pub(super) fn end_transfer(&self) {
        self.trainer().iter_mut().for_each(|trainer| trainer.received = None);
    }
}

const NO_TRANSFER: &str = "no transfer is under way; call /start_weight_update first";

fn no_trainer() -> Status {
    Status::failed_precondition(
        "the worker has no trainer, or their last transfer broke off; call /init_weight_transfer_engine",
    )
}

fn broken(why: impl std::fmt::Display) -> Status {
    tracing::warn!(%why, "the connection to a trainer has failed");
    Status::failed_precondition(format!(
        "the connection to the trainer has failed ({why}), and the weights are as they were; start \
         again with /init_weight_transfer_engine"
    ))
}

/// Runs `work` on a thread that can be abandoned, since nothing interrupts NCCL while it waits for a rank to join.
async fn beside<T: Send + 'static>(
    abort: Abort,
    work: impl FnOnce(&ProgressCounter) -> Result<T, DeviceError> + Send + 'static,
) -> Result<T, Status> {
    let (mut call_off, progress) = (CallOff(Some(abort)), ProgressCounter::default());
    let ((reply, mut answer), watched) = (oneshot::channel(), progress.clone());
    thread::spawn(move || reply.send(work(&progress)).ok());
    let done = loop {
        let before = watched.count();
        match timeout(PATIENCE, &mut answer).await {
            Ok(answer) => {
                break answer.map_err(|_| broken("its thread panicked"))?.map_err(broken)?;
            }
            Err(_) if watched.count() > before => {}
            Err(_) => return Err(broken(format!("nothing came for {PATIENCE:?}"))),
        }
    };
    call_off.0 = None;
    Ok(done)
}

impl Trainer {
    fn receive(
        &mut self,
        v1::ReceiveWeightsRequest { tensors, src, whole_buffer_bytes }: v1::ReceiveWeightsRequest,
        reloader: &dyn Reloader,
        progress: &ProgressCounter,
    ) -> Result<(), DeviceError> {
        let received = self.received.as_mut().ok_or(DeviceError(NO_TRANSFER.into()))?;
        if src >= self.ranks {
            return Err(DeviceError(format!("src is {src}, and must be below rank_offset")));
        }
        if !tensors.is_empty() {
            self.lists.insert(src, tensors);
        }
        let unlisted = || DeviceError("names is empty, and no earlier call has had any".into());
        let room = |it: &v1::SentTensor| SentTensor::new(&it.name, &it.dtype, &it.shape);
        let rooms = self.lists.get(&src).ok_or_else(unlisted)?.iter().map(room);
        let mut rooms: Vec<_> =
            rooms.collect::<Result<_, _>>().map_err(|why| DeviceError(why.to_string()))?;
        let sizes = Vec::from_iter(rooms.iter_mut().map(|room| room.bytes_mut().len()));
        reloader.check_room(sizes.iter().sum()).map_err(DeviceError)?;

        let packing = match whole_buffer_bytes {
            0 => self.packing,
            bytes => Packing::Whole(bytes as usize),
        };
        packing.for_each(&sizes, |Broadcast { bytes, pieces }| {
            let arrived = self.link.receive(src, bytes)?;
            for Piece { tensor, of_tensor, at } in pieces {
                let from = arrived[at..][..of_tensor.len()].par_chunks(COPY_CHUNK_BYTES);
                let to = rooms[tensor].bytes_mut()[of_tensor].par_chunks_mut(COPY_CHUNK_BYTES);
                to.zip(from).for_each(|(to, from)| to.copy_from_slice(from));
            }
            progress.advance();
            Ok::<_, DeviceError>(())
        })?;
        rooms.into_iter().for_each(|tensor| received.insert(tensor));
        Ok(())
    }
}
