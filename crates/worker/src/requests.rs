//! The unfinished requests of one link, under the gateway's ids and the step loop's.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use baton_core::{Request, RequestId, RequestOutput};
use baton_engine::{AdmitError, StepLoop, SubmitError};
use baton_proto::link::End;
use baton_proto::v1;
use tonic::Status;

struct Unfinished {
    link_id: u64,
    arrived: Instant,
    cancelled: bool,
}

/// Dropping it cancels them all.
pub(crate) struct Requests {
    step_loop: Arc<StepLoop>,
    unfinished: HashMap<RequestId, Unfinished>,
    ids: HashMap<u64, RequestId>,
}

impl Requests {
    pub fn new(step_loop: Arc<StepLoop>) -> Self {
        Self { step_loop, unfinished: HashMap::new(), ids: HashMap::new() }
    }

    /// Returns the acceptance or refusal. An error is a breach of the protocol.
    pub fn submit(&mut self, request: v1::LinkRequest) -> Result<v1::LinkOutput, Status> {
        let (link_id, arrived) = (request.id, Instant::now());
        if self.ids.contains_key(&link_id) {
            let message = format!("request id {link_id} is already in flight on this link");
            return Err(Status::invalid_argument(message));
        }
        let request = Request::try_from(request).map_err(|error| AdmitError::from(error).into());
        match request.and_then(|request| self.step_loop.submit(request)) {
            Ok(id) => {
                self.ids.insert(link_id, id);
                self.unfinished.insert(id, Unfinished { link_id, arrived, cancelled: false });
                Ok(v1::LinkOutput { id: link_id, accepted: true, ..Default::default() })
            }
            Err(error) => Ok(failure(link_id, refusal(&error))),
        }
    }

    pub fn cancel(&mut self, link_id: u64) {
        if let Some(&id) = self.ids.get(&link_id)
            && let Some(request) = self.unfinished.get_mut(&id)
            && !std::mem::replace(&mut request.cancelled, true)
        {
            self.step_loop.cancel(id);
        }
    }

    /// The wire form of an output, if it is for this link. `began` is when its step did.
    pub fn translate(&mut self, output: &RequestOutput, began: Instant) -> Option<v1::LinkOutput> {
        let &Unfinished { link_id, arrived, .. } = self.unfinished.get(&output.id)?;
        if output.finish.is_some() {
            self.unfinished.remove(&output.id);
            self.ids.remove(&link_id);
        }
        let start = output.cached_tokens.map(|cached_tokens| v1::LinkStart {
            cached_tokens,
            queue_micros: began.duration_since(arrived).as_micros() as u64,
        });
        Some(v1::LinkOutput {
            id: link_id,
            start,
            prompt_logprobs: output.prompt_logprobs.iter().cloned().map(Into::into).collect(),
            tokens: output.tokens.iter().cloned().map(Into::into).collect(),
            end: output.finish.map(|reason| End::Ok(reason).into()),
            accepted: false,
        })
    }

    /// The last output of each request, for when the step loop has ended.
    pub fn fail_all(&mut self, status: &Status) -> Vec<v1::LinkOutput> {
        self.unfinished.clear();
        self.ids.drain().map(|(link_id, _)| failure(link_id, status.clone())).collect()
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        self.unfinished.keys().for_each(|&id| self.step_loop.cancel(id));
    }
}

fn failure(id: u64, status: Status) -> v1::LinkOutput {
    v1::LinkOutput { id, end: Some(End::Err(status).into()), ..Default::default() }
}

fn refusal(error: &SubmitError) -> Status {
    let message = error.to_string();
    match error {
        SubmitError::Refused(AdmitError::QueueFull(_)) => Status::resource_exhausted(message),
        SubmitError::Refused(_) => Status::invalid_argument(message),
        SubmitError::Unavailable(_) => Status::unavailable(message),
    }
}
