//! An admin's calls, which go to all of a model's workers at once.

mod adapters;
mod sleep;
mod transfer;
mod update;

use std::collections::BTreeMap;

use baton_net::Channel;
use baton_proto::v1::admin_client::AdminClient;
use futures::future::join_all;
use tonic::{Code, Response, Status};

pub use self::update::{WeightsSource, WeightsUpdate};
use crate::{Error, Gateway};

/// What one worker made of a call.
#[derive(Debug)]
pub struct WorkerReply<T> {
    pub worker: String,
    pub result: Result<T, Status>,
}

impl Gateway {
    /// Gives the whole list of the workers that have registered a language model, each with that
    /// model's name. An admin's call that misses one of them says so.
    pub fn set_registered(&self, workers: impl IntoIterator<Item = (String, String)>) {
        self.fleet.state().registered = workers.into_iter().collect();
    }

    /// Makes a call on every worker of the model with that name, or of the only one: on each rank
    /// and in each role. The replies are ordered by name, and there is at least one.
    pub async fn on_workers<T, F>(
        &self,
        model: Option<&str>,
        call: impl Fn(AdminClient<Channel>) -> F,
    ) -> Result<Vec<WorkerReply<T>>, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let call = |client| {
            let reply = call(client);
            async { reply.await.map(Response::into_inner) }
        };
        Ok(self.advance(self.admin_clients(model)?, call).await)
    }

    fn admin_clients(
        &self,
        model: Option<&str>,
    ) -> Result<Vec<WorkerReply<AdminClient<Channel>>>, Error> {
        let state = self.fleet.state();
        if let Some((name, base)) = model.and_then(|name| Some((name, state.base_of(name)?))) {
            let message = format!(
                "{name:?} is an adapter, and this call is for a whole model, as {base:?} is"
            );
            return Err(Error::invalid("model", message));
        }
        let model = state.model_name(model)?;
        let mut workers = BTreeMap::new();
        for (worker, _) in state.registered.iter().filter(|(_, its)| *its == model) {
            let unlinked = "it is registered, but this gateway has no link to it";
            workers.insert(worker.clone(), Err(Status::unavailable(unlinked)));
        }
        for worker in state.router.workers().filter(|it| it.profile().model == model) {
            let client = AdminClient::new(worker.attached.channel.clone());
            workers.insert(worker.profile().name.clone(), Ok(client));
        }
        if workers.is_empty() {
            return Err(Error::NoWorker);
        }
        Ok(workers.into_iter().map(|(worker, result)| WorkerReply { worker, result }).collect())
    }

    /// Takes the next `step` on each worker that has not failed. A step may take as long as it
    /// likes, while its worker has a link.
    async fn advance<T, U, F>(
        &self,
        replies: Vec<WorkerReply<T>>,
        step: impl Fn(T) -> F,
    ) -> Vec<WorkerReply<U>>
    where
        F: Future<Output = Result<U, Status>>,
    {
        let advance = |WorkerReply { worker, result }: WorkerReply<T>| {
            let next = result.map(&step);
            async move {
                let result = tokio::select! {
                    biased;
                    result = async { next?.await } => result,
                    () = self.unlinked(&worker) => {
                        Err(Status::unavailable("its link ended during the call"))
                    }
                };
                WorkerReply { worker, result }
            }
        };
        join_all(replies.into_iter().map(advance)).await
    }

    async fn unlinked(&self, worker: &str) {
        self.fleet.wait_while(|state| state.member(Some(worker)).is_ok()).await;
    }
}

/// If a worker has refused a step, no other takes the next. One that is out of reach has not refused.
fn halt_on_refusal<T>(mut replies: Vec<WorkerReply<T>>) -> Vec<WorkerReply<T>> {
    let is_lost =
        |it: &Status| matches!(it.code(), Code::Unavailable | Code::Unknown | Code::Cancelled);
    if replies.iter().any(|reply| reply.result.as_ref().is_err_and(|it| !is_lost(it))) {
        for reply in replies.iter_mut().filter(|reply| reply.result.is_ok()) {
            reply.result =
                Err(Status::cancelled("it went no further, since another worker refused"));
        }
    }
    replies
}
