//! The calls of `baton.v1.Admin`.
//! Invariant: a call that is dropped leaves the worker as it was, or as the call would have.

mod rest;

use baton_engine::{DeviceError, Engine};
use baton_proto::v1;
use baton_proto::v1::admin_server::Admin;
use tokio::sync::{OwnedMutexGuard, oneshot};
use tonic::{Request, Response, Status};

use crate::Worker;

type Reply<T> = Result<Response<T>, Status>;

impl Worker {
    /// Keeps other admin calls out until the result is dropped.
    pub(crate) fn admin_turn(&self) -> Result<OwnedMutexGuard<()>, Status> {
        self.admin_lock.clone().try_lock_owned().map_err(|_| {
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
    async fn reset_prefix_cache(
        &self,
        call: Request<v1::ResetPrefixCacheRequest>,
    ) -> Reply<v1::ResetPrefixCacheResponse> {
        let _turn = self.admin_turn()?;
        let held_pages = self.reset_cache(call.get_ref().reset_running_requests).await?;
        Ok(Response::new(v1::ResetPrefixCacheResponse { held_pages }))
    }
}
