//! Sleep and waking. A rank computes for the others of its group, so each takes two rounds: no
//! memory is freed until all have paused, and none resumes until all have theirs back.

use baton_net::Channel;
use baton_proto::v1;
use baton_proto::v1::admin_client::AdminClient;
use tonic::Response;

use super::{WorkerReply, halt_on_refusal};
use crate::{Error, Gateway};

type Client = AdminClient<Channel>;

impl Gateway {
    pub async fn sleep(
        &self,
        model: Option<&str>,
        level: u32,
        mode: v1::PauseMode,
    ) -> Result<Vec<WorkerReply<()>>, Error> {
        let pause = v1::PauseRequest { mode: mode.into(), clear_cache: false, sleep_level: level };
        let pause = |mut worker: Client| async move { worker.pause(pause).await.map(|_| worker) };
        let paused = halt_on_refusal(self.advance(self.admin_clients(model)?, pause).await);
        let sleep = |mut worker: Client| async move {
            worker.sleep(v1::SleepRequest { level }).await.map(drop)
        };
        Ok(self.advance(paused, sleep).await)
    }

    /// The workers resume if no other part of their memory is still asleep.
    pub async fn wake_up(
        &self,
        model: Option<&str>,
        parts: v1::WakeUpRequest,
    ) -> Result<Vec<WorkerReply<v1::PauseState>>, Error> {
        let wake = |mut worker: Client| async move { worker.wake_up(parts).await.map(|_| worker) };
        let woken = halt_on_refusal(self.advance(self.admin_clients(model)?, wake).await);
        let resume = |mut worker: Client| async move {
            worker.resume(v1::ResumeRequest {}).await.map(Response::into_inner)
        };
        Ok(self.advance(woken, resume).await)
    }
}
