//! Requests for the models of workers' repositories, which take tensors and give tensors.
//! Invariant: the gateway neither reads nor copies a tensor's data.

mod describe;
mod dispatch;
mod link;
mod observation;
mod sequence;
mod statistics;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Instant;

use baton_proto::v1;

pub use self::describe::{TensorModelStatus, TensorModelVersion};
use self::dispatch::Dispatch;
pub use self::link::{link_name, run_remote};
use self::observation::Observation;
use crate::active::Entry;
use crate::dispatcher::within;
use crate::gateway::waiting_room::Visitor;
use crate::link::RepositoryService;
use crate::prepare::request_id;
use crate::{Error, Gateway, LinkError, TraceContext};

#[derive(Clone, Debug, Default)]
pub struct InferRequest {
    pub request_id: Option<String>,
    pub trace: TraceContext,
    pub deadline: Option<Instant>,
    /// The gateway fills in the sequence's owner and the `traceparent`.
    pub tensors: v1::TensorRequest,
}

impl Gateway {
    /// Sends requests to a repository in this process, by plain calls, for as long as the future
    /// runs. The output says why that ended.
    pub async fn use_repository(&self, name: &str, service: Arc<RepositoryService>) -> LinkError {
        link::run(name, service, None, &self.fleet).await
    }

    /// Runs one request. The caller sends a sequence's next request only once this one has ended.
    /// Dropping the future cancels the request.
    pub async fn infer(&self, request: InferRequest) -> Result<v1::TensorOutputs, Error> {
        let InferRequest { request_id: asked, trace, deadline, tensors } = request;
        let metrics = self.fleet.metrics.models.get(&tensors.model);
        let (id, model) = (request_id(asked)?, tensors.model.clone());
        let entry = Arc::new(Entry::new(id, Instant::now(), model, 0));
        let mut observation = Observation::begin(metrics, entry.clone(), &trace);
        let outcome = tokio::select! {
            outcome = within(deadline, self.run(tensors, &observation)) => outcome,
            () = poll_fn(|context| entry.poll_cancelled(context)) => Err(Error::Cancelled),
        };
        observation.end(&outcome);
        outcome
    }

    async fn run(
        &self,
        mut request: v1::TensorRequest,
        observation: &Observation,
    ) -> Result<v1::TensorOutputs, Error> {
        let bytes = request.inputs.iter().map(|input| input.data.len()).sum();
        let visitor = Visitor { model: Some(&request.model), bytes, deadline: None };
        // A live sequence has a worker, which may be draining, or else is lost.
        if request.sequence.as_ref().is_none_or(|step| step.start) {
            self.await_worker(visitor).await?;
        }
        let _listed =
            self.active.insert(observation.entry.clone(), self.limits.acquire(&self.tenant)?);
        request.traceparent = observation.span.traceparent();
        let dispatch = Dispatch { fleet: &self.fleet, observation };
        sequence::run(dispatch, self.placements.get(), &self.tenant, request).await
    }
}
