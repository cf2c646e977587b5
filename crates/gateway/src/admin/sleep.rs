//! Sleep and waking. A rank computes for the others of its group, so each takes two rounds: no
//! memory is freed until all have paused, and none resumes until all have theirs back.

use baton_net::Channel;
use baton_proto::v1;
use baton_proto::v1::admin_client::AdminClient;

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

    /// The workers resume if none has another part of its memory still asleep.
    pub async fn wake_up(
        &self,
        model: Option<&str>,
        parts: v1::WakeUpRequest,
    ) -> Result<Vec<WorkerReply<v1::PauseState>>, Error> {
        let wake = |mut worker: Client| async move {
            Ok((worker.wake_up(parts).await?.into_inner(), worker))
        };
        let woken = halt_on_refusal(self.advance(self.admin_clients(model)?, wake).await);
        Ok(self.resume_unless_asleep(woken).await)
    }

    /// No worker resumes while any has memory asleep.
    pub async fn resume(
        &self,
        model: Option<&str>,
    ) -> Result<Vec<WorkerReply<v1::PauseState>>, Error> {
        let ask = |mut worker: Client| async move {
            Ok((worker.get_pause_state(v1::GetPauseStateRequest {}).await?.into_inner(), worker))
        };
        let states = self.advance(self.admin_clients(model)?, ask).await;
        Ok(self.resume_unless_asleep(states).await)
    }

    async fn resume_unless_asleep(
        &self,
        states: Vec<WorkerReply<(v1::PauseState, Client)>>,
    ) -> Vec<WorkerReply<v1::PauseState>> {
        let any_is_asleep =
            states.iter().flat_map(|it| &it.result).any(|(state, _)| state.has_memory_asleep);
        let resume = |(state, mut worker): (v1::PauseState, Client)| async move {
            if any_is_asleep {
                return Ok(state);
            }
            Ok(worker.resume(v1::ResumeRequest {}).await?.into_inner())
        };
        self.advance(states, resume).await
    }
}
