//! Loads and unloads LoRA adapters. When a call returns, this gateway routes by what it did.

use baton_net::Channel;
use baton_proto::v1;
use baton_proto::v1::admin_client::AdminClient;
use tonic::{Response, Status};

use crate::fleet::Member;
use crate::{Error, Gateway, WorkerReply};

type Replies = Result<Vec<WorkerReply<()>>, Error>;

impl Gateway {
    /// `model` may be left out if it is the only one, or has an adapter of that name already.
    pub async fn load_adapter(&self, model: Option<&str>, call: v1::LoadAdapterRequest) -> Replies {
        let (base, name) = (self.base_for(model, &call.name)?, &call.name);
        if self.fleet.state().names_model(name) {
            let message = format!("{name:?} is the name of a model; give the adapter another");
            return Err(Error::invalid("lora_name", message));
        }
        let load = |mut worker: AdminClient<Channel>| {
            let call = call.clone();
            async move { worker.load_adapter(call).await }
        };
        self.change_adapters(&base, load).await
    }

    pub async fn unload_adapter(&self, model: Option<&str>, name: &str) -> Replies {
        let base = self.base_for(model, name)?;
        if self.fleet.state().names_model(name) {
            return Err(Error::invalid(
                "lora_name",
                format!("{name:?} is a model, not an adapter"),
            ));
        }
        if self.fleet.state().base_of(name).is_none() {
            let adapters = self.models().into_iter().filter(|card| card.parent.is_some());
            let served = adapters.map(|card| card.name).collect();
            return Err(Error::UnknownModel { name: name.into(), served });
        }
        let unload = |mut worker: AdminClient<Channel>| async move {
            worker.unload_adapter(v1::UnloadAdapterRequest { name: name.into() }).await
        };
        self.change_adapters(&base, unload).await
    }

    fn base_for(&self, model: Option<&str>, adapter: &str) -> Result<String, Error> {
        let state = self.fleet.state();
        let known = state.base_of(adapter);
        let base = state.model_name(model.or(known))?;
        match known.filter(|&known| known != base) {
            Some(other) => {
                let message = format!("{adapter:?} is an adapter of the model {other:?}");
                Err(Error::invalid("lora_name", message))
            }
            None => Ok(base.to_owned()),
        }
    }

    async fn change_adapters<F>(
        &self,
        base: &str,
        call: impl Fn(AdminClient<Channel>) -> F,
    ) -> Replies
    where
        F: Future<Output = Result<Response<v1::AdaptersChanged>, Status>>,
    {
        let named = |WorkerReply { worker, result }: WorkerReply<_>| WorkerReply {
            result: result.map(|client| (worker.clone(), client)),
            worker,
        };
        let clients = self.admin_clients(Some(base))?.into_iter().map(named).collect();
        // In one step, which ends with the worker's link: after a restart its revisions begin anew.
        let change = |(worker, client): (String, _)| {
            let changed = call(client);
            async move {
                self.hear_of(&worker, changed.await?.get_ref().revision).await;
                Ok(())
            }
        };
        Ok(self.advance(clients, change).await)
    }

    /// Waits until the worker's link has brought that revision of its adapters, or has ended.
    async fn hear_of(&self, worker: &str, revision: u64) {
        let is_behind = |it: &Member| it.adapters.revision < revision;
        self.fleet.wait_while(|state| state.member(Some(worker)).is_ok_and(is_behind)).await;
    }
}
