//! Gives all of a model's workers new weights, or none of them.

use std::time::{Duration, SystemTime};

use baton_net::Channel;
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::{self, update_step::Kind};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::{WorkerReply, halt_on_refusal};
use crate::fleet::RouterState;
use crate::{Error, Gateway};

/// How long the call waits for this gateway's new links, which includes parsing a tokenizer.
const RELINK_TIME_MAX: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub enum WeightsSource {
    /// On each worker's machine.
    Folder(String),
    /// The tensors of the transfer that is under way.
    Trainer,
}

#[derive(Clone, Debug)]
pub struct WeightsUpdate {
    pub source: WeightsSource,
    /// If not, running answers finish on the old weights.
    pub abort_requests: bool,
    pub keep_paused: bool,
}

/// One worker's `UpdateWeights`. Dropping it before the commit calls the update off there.
struct Call {
    steps: mpsc::Sender<v1::UpdateStep>,
    answers: Streaming<v1::UpdateProgress>,
    fingerprint: String,
}

impl Call {
    async fn open(mut worker: AdminClient<Channel>) -> Result<Self, Status> {
        let (steps, outgoing) = mpsc::channel(1);
        let answers = worker.update_weights(ReceiverStream::new(outgoing)).await?.into_inner();
        Ok(Self { steps, answers, fingerprint: String::new() })
    }

    async fn take(mut self, step: Kind) -> Result<Self, Status> {
        // If the call has ended, its answer says why.
        self.steps.send(v1::UpdateStep { kind: Some(step) }).await.ok();
        let done = self.answers.message().await?;
        let done = done.ok_or_else(|| Status::unavailable("it ended the call"))?;
        Ok(Self { fingerprint: done.fingerprint, ..self })
    }
}

impl Gateway {
    /// Each reply has the new fingerprint. If a worker refuses, none changes. A worker that is out
    /// of reach holds nobody up, and is outdated when it comes back.
    pub async fn update_weights(
        &self,
        model: Option<&str>,
        WeightsUpdate { source, abort_requests, keep_paused }: WeightsUpdate,
    ) -> Result<Vec<WorkerReply<String>>, Error> {
        let name = self.model_name(model)?;
        let (model_path, from_trainer) = match source {
            WeightsSource::Folder(path) => (path, false),
            WeightsSource::Trainer => (String::new(), true),
        };
        let stage = Kind::Stage(v1::UpdateStage { model_path, abort_requests, from_trainer });
        let calls = self.advance(self.admin_clients(Some(&name))?, Call::open).await;
        let calls = self.advance(calls, |call| call.take(stage.clone())).await;
        let calls = halt_on_refusal(refuse_if_unequal(calls));
        let calls = self.advance(calls, |call| call.take(Kind::Finish(v1::UpdateFinish {}))).await;

        // The clock orders updates through gateways that have not heard of each other's.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let version = now.max(self.fleet.state().updates.version(&name) + 1);
        let (gateway, commit) = (self.clone(), v1::UpdateCommit { version, keep_paused });
        // A task of its own, so that a caller who hangs up cannot leave it half done.
        let commit = tokio::spawn(async move {
            let commit = async |call: Call| Ok(call.take(Kind::Commit(commit)).await?.fingerprint);
            gateway.advance(calls, commit).await
        });
        let replies = commit.await.map_err(|error| Error::Internal(error.to_string()))?;
        timeout(RELINK_TIME_MAX, self.relinked(&replies, version)).await.ok();
        Ok(replies)
    }

    async fn relinked(&self, replies: &[WorkerReply<String>], version: u64) {
        let is_updated =
            |name: &str| replies.iter().any(|it| it.result.is_ok() && it.worker == name);
        let has_old_link = |state: &RouterState| {
            let mut links = state.router.workers();
            links.any(|it| it.attached.version() < version && is_updated(&it.profile().name))
        };
        self.fleet.wait_while(has_old_link).await;
    }
}

/// The path may lead to other files on another machine, or have been written to meanwhile.
fn refuse_if_unequal(mut calls: Vec<WorkerReply<Call>>) -> Vec<WorkerReply<Call>> {
    let staged = |it: &WorkerReply<Call>| {
        Some((it.worker.clone(), it.result.as_ref().ok()?.fingerprint.clone()))
    };
    let Some((first, fingerprint)) = calls.iter().find_map(staged) else { return calls };
    for call in &mut calls {
        if call.result.as_ref().is_ok_and(|call| call.fingerprint != fingerprint) {
            call.result = Err(Status::failed_precondition(format!(
                "the folder gives it another fingerprint than it gives {first}; all workers need \
                 the same files and the same flags"
            )));
        }
    }
    calls
}
