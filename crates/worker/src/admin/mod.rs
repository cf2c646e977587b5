//! The calls of `baton.v1.Admin`.
//! Invariant: a call that is dropped leaves the worker as it was, or as the call would have.

mod metrics;
mod mode;
mod pause;
mod reloader;
mod rest;
mod sleep;
mod transfer;
mod update;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, Weak};

use baton_engine::{DeviceError, Engine};
use baton_proto::v1;
use baton_proto::v1::admin_server::Admin;
use tokio::sync::{OwnedMutexGuard, mpsc, oneshot, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

pub(crate) use self::metrics::Modes;
pub(crate) use self::mode::{Mode, Phase};
pub use self::reloader::{NewWeights, Reloader, ServedTensors, WeightsSource};
pub(crate) use self::update::Served;
use crate::Worker;

type Reply<T> = Result<Response<T>, Status>;

/// What admins have made of a worker.
pub(crate) struct Control {
    turn: Arc<tokio::sync::Mutex<()>>,
    pub mode: watch::Sender<Mode>,
    served: watch::Sender<Arc<Served>>,
    first_fingerprint: String,
    /// As in `LinkHello.weights_update`.
    latest_update: watch::Sender<Option<v1::LinkWeightsUpdate>>,
    trainer: Mutex<Option<transfer::Trainer>>,
    /// One for each link.
    settled_rounds: Mutex<Vec<Weak<AtomicU64>>>,
}

impl Control {
    pub fn new(served: Served) -> Self {
        let (turn, mode, latest_update, trainer, settled_rounds) = Default::default();
        let first_fingerprint = served.text_files.fingerprint.clone();
        let served = watch::Sender::new(Arc::new(served));
        Self { turn, mode, served, first_fingerprint, latest_update, trainer, settled_rounds }
    }
}

impl Worker {
    /// Keeps other admin calls out until the result is dropped.
    pub(crate) fn admin_turn(&self) -> Result<OwnedMutexGuard<()>, Status> {
        self.control.turn.clone().try_lock_owned().map_err(|_| {
            Status::aborted("another admin call is under way; try again when it has ended")
        })
    }

    /// Runs `task` between two steps. An error from it ends the worker.
    pub(crate) async fn on_step_thread<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Engine) -> Result<T, DeviceError> + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.step_loop.run(|engine| task(engine).map(|value| drop(reply.send(value))));
        tokio::select! {
            biased;
            Ok(value) = answer => Ok(value),
            reason = self.ended() => Err(Status::unavailable(reason.to_string())),
        }
    }
}

#[tonic::async_trait]
impl Admin for Worker {
    async fn load_adapter(
        &self,
        call: Request<v1::LoadAdapterRequest>,
    ) -> Reply<v1::AdaptersChanged> {
        let names = self.aliases().iter().map(String::as_str).chain([self.model()]);
        crate::check_adapter_name(&call.get_ref().name, names).map_err(Status::invalid_argument)?;
        let revision = self.adapters.load(call.into_inner()).await?;
        Ok(Response::new(v1::AdaptersChanged { revision }))
    }

    async fn unload_adapter(
        &self,
        call: Request<v1::UnloadAdapterRequest>,
    ) -> Reply<v1::AdaptersChanged> {
        let revision = self.adapters.unload(&call.get_ref().name)?;
        Ok(Response::new(v1::AdaptersChanged { revision }))
    }

    async fn reset_prefix_cache(
        &self,
        call: Request<v1::ResetPrefixCacheRequest>,
    ) -> Reply<v1::ResetPrefixCacheResponse> {
        let _turn = self.admin_turn()?;
        let held_pages = self.reset_cache(call.get_ref().reset_running_requests).await?;
        Ok(Response::new(v1::ResetPrefixCacheResponse { held_pages }))
    }

    async fn pause(&self, call: Request<v1::PauseRequest>) -> Reply<v1::PauseState> {
        let (_turn, call) = (self.admin_turn()?, call.into_inner());
        self.check_can_sleep(call.sleep_level, call.mode())?;
        self.pause_requests(call.mode(), call.clear_cache).await?;
        Ok(Response::new(self.mode().into()))
    }

    async fn resume(&self, _: Request<v1::ResumeRequest>) -> Reply<v1::PauseState> {
        let _turn = self.admin_turn()?;
        if !self.mode().has_memory_asleep() && self.other_ranks_are_awake().await {
            self.set_paused(false);
        }
        Ok(Response::new(self.mode().into()))
    }

    async fn sleep(&self, call: Request<v1::SleepRequest>) -> Reply<v1::PauseState> {
        let _turn = self.admin_turn()?;
        self.fall_asleep(call.get_ref().level).await?;
        Ok(Response::new(self.mode().into()))
    }

    async fn wake_up(&self, call: Request<v1::WakeUpRequest>) -> Reply<v1::PauseState> {
        let _turn = self.admin_turn()?;
        self.wake(call.into_inner()).await?;
        Ok(Response::new(self.mode().into()))
    }

    async fn get_pause_state(&self, _: Request<v1::GetPauseStateRequest>) -> Reply<v1::PauseState> {
        Ok(Response::new(self.mode().into()))
    }

    type UpdateWeightsStream = ReceiverStream<Result<v1::UpdateProgress, Status>>;

    async fn update_weights(
        &self,
        call: Request<Streaming<v1::UpdateStep>>,
    ) -> Reply<Self::UpdateWeightsStream> {
        let (worker, (progress, answers)) = (self.clone(), mpsc::channel(1));
        tokio::spawn(async move {
            let last = worker.update(call.into_inner(), &progress).await;
            progress.send(last).await.ok();
        });
        Ok(Response::new(ReceiverStream::new(answers)))
    }

    async fn check_can_join(
        &self,
        _: Request<v1::CheckCanJoinRequest>,
    ) -> Reply<v1::TransferStepDone> {
        self.reloader_for_trainers().map(|_| Response::new(v1::TransferStepDone {}))
    }

    async fn join_trainer(
        &self,
        call: Request<v1::JoinTrainerRequest>,
    ) -> Reply<v1::TransferStepDone> {
        let _turn = self.admin_turn()?;
        self.meet_trainer(call.into_inner()).await.map(|()| Response::new(v1::TransferStepDone {}))
    }

    async fn start_transfer(
        &self,
        _: Request<v1::StartTransferRequest>,
    ) -> Reply<v1::TransferStepDone> {
        let _turn = self.admin_turn()?;
        self.begin_transfer().map(|()| Response::new(v1::TransferStepDone {}))
    }

    async fn receive_weights(
        &self,
        call: Request<v1::ReceiveWeightsRequest>,
    ) -> Reply<v1::TransferStepDone> {
        // A refusal would leave the trainer waiting in its broadcast.
        let _turn = self.control.turn.lock().await;
        self.receive_tensors(call.into_inner())
            .await
            .map(|()| Response::new(v1::TransferStepDone {}))
    }

    async fn leave_trainer(
        &self,
        _: Request<v1::LeaveTrainerRequest>,
    ) -> Reply<v1::TransferStepDone> {
        let _turn = self.admin_turn()?;
        self.dismiss_trainer().await;
        Ok(Response::new(v1::TransferStepDone {}))
    }

    async fn note_missed_update(
        &self,
        call: Request<v1::LinkWeightsUpdate>,
    ) -> Reply<v1::NoteMissedUpdateResponse> {
        self.note_missed(call.into_inner());
        Ok(Response::new(v1::NoteMissedUpdateResponse {}))
    }
}
