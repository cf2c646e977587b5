//! Weights from a trainer. Each worker is one rank of the trainer's communicator.

use baton_net::Channel;
use baton_proto::v1;
use baton_proto::v1::admin_client::AdminClient;
use tokio::sync::watch;
use tonic::Status;

use super::WorkerReply;
use crate::{Error, Gateway};

type Client = AdminClient<Channel>;
type Replies = Result<Vec<WorkerReply<()>>, Error>;

impl Gateway {
    /// The workers take the ranks from `call.trainer_ranks` on, in the order of their names.
    pub async fn join_trainer(&self, model: Option<&str>, call: v1::JoinTrainerRequest) -> Replies {
        let check = |mut worker: Client| async move {
            worker.check_can_join(v1::CheckCanJoinRequest {}).await.map(|_| worker)
        };
        let workers = self.advance(self.admin_clients(model)?, check).await;
        let wanted = u64::from(call.trainer_ranks) + workers.len() as u64;
        if u64::from(call.world_size) != wanted {
            let message = format!(
                "world_size must be {wanted}: rank_offset, and a rank for each worker, however many \
                 GPUs it has; /get_world_size counts them"
            );
            return Err(Error::invalid("init_info.world_size", message));
        }
        let ranked = |(WorkerReply { worker, result }, rank): (WorkerReply<Client>, u32)| {
            WorkerReply { worker, result: result.map(|client| (client, rank)) }
        };
        let workers = workers.into_iter().zip(call.trainer_ranks..).map(ranked).collect();
        let join = |(mut worker, rank): (Client, u32)| {
            let call = v1::JoinTrainerRequest { rank, ..call.clone() };
            async move { worker.join_trainer(call).await.map(drop) }
        };
        Ok(self.advance_together(workers, join).await)
    }

    pub async fn receive_weights(
        &self,
        model: Option<&str>,
        call: v1::ReceiveWeightsRequest,
    ) -> Replies {
        let receive = |mut worker: Client| {
            let call = call.clone();
            async move { worker.receive_weights(call).await.map(drop) }
        };
        Ok(self.advance_together(self.admin_clients(model)?, receive).await)
    }

    /// For a step in which every rank waits for all others. The first failure calls it off everywhere.
    async fn advance_together<T, F>(
        &self,
        replies: Vec<WorkerReply<T>>,
        step: impl Fn(T) -> F,
    ) -> Vec<WorkerReply<()>>
    where
        F: Future<Output = Result<(), Status>>,
    {
        let failed = watch::Sender::new(replies.iter().any(|reply| reply.result.is_err()));
        let step = |input| {
            let (step, mut watching) = (step(input), failed.subscribe());
            let mut failure = FailsOnDrop(Some(&failed));
            async move {
                tokio::select! {
                    biased;
                    _ = watching.wait_for(|&failed| failed) => {
                        Err(Status::cancelled("it went no further, since another worker failed"))
                    }
                    result = step => result.inspect(|()| failure.disarm()),
                }
            }
        };
        self.advance(replies, step).await
    }
}

/// A step is dropped when its worker's link ends.
struct FailsOnDrop<'a>(Option<&'a watch::Sender<bool>>);

impl FailsOnDrop<'_> {
    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for FailsOnDrop<'_> {
    fn drop(&mut self) {
        self.0.inspect(|failed| _ = failed.send_replace(true));
    }
}
