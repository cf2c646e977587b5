//! Sends a request to a worker, and to another if it depends on no state of the first.

use std::sync::Arc;

use baton_proto::v1;
use baton_proto::v1::tensor_failure::Kind;
use baton_proto::v1::tensor_response::Outcome;

use super::observation::Observation;
use crate::fleet::Fleet;
use crate::link::RepositoryLink;
use crate::{Error, ErrorKind};

/// Workers that one request is offered to.
const WORKERS_MAX: usize = 4;
/// A request may be what crashes its model, and would then do so on each worker that it reaches.
const CRASHES_MAX: usize = 2;

pub enum Failure {
    Reported(v1::TensorFailure),
    /// With the cause. The request may have run.
    WorkerLost(String),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let failure = match failure {
            Failure::Reported(failure) => failure,
            Failure::WorkerLost(cause) => return Self::WorkerLost(cause),
        };
        let kind = match failure.kind() {
            Kind::Failed => ErrorKind::Internal,
            Kind::Invalid => ErrorKind::InvalidArgument,
            Kind::NotFound => ErrorKind::NotFound,
            Kind::Overloaded => ErrorKind::ResourceExhausted,
            Kind::DeadlineExceeded => ErrorKind::DeadlineExceeded,
            Kind::Crashed | Kind::Draining => ErrorKind::Unavailable,
            Kind::SequenceLost => ErrorKind::Aborted,
        };
        Self::Repository { kind, message: failure.message }
    }
}

#[derive(Clone, Copy)]
pub struct Dispatch<'a> {
    pub fleet: &'a Fleet,
    pub observation: &'a Observation,
}

impl Dispatch<'_> {
    pub async fn to(
        self,
        link: &RepositoryLink,
        request: v1::TensorRequest,
    ) -> Result<v1::TensorOutputs, Failure> {
        self.observation.entry.placed_on(&link.name);
        match link.infer(request).await.map_err(Failure::WorkerLost)? {
            Outcome::Outputs(outputs) => Ok(outputs),
            Outcome::Failure(failure) => Err(Failure::Reported(failure)),
        }
    }

    /// Tries `first`, if there is one, and then the workers with the least to do. Gives the one
    /// that answered, or the last error.
    pub async fn to_any(
        self,
        mut first: Option<Arc<RepositoryLink>>,
        request: &v1::TensorRequest,
    ) -> Result<(Arc<RepositoryLink>, v1::TensorOutputs), Error> {
        let (mut tried, mut crashes, mut last) = (Vec::new(), 0, None);
        while tried.len() < WORKERS_MAX && crashes < CRASHES_MAX {
            let choose = || self.fleet.state().repositories.choose(request, &tried);
            let Some(link) = first.take().or_else(choose) else { break };
            if last.as_ref().is_some_and(|error: &Error| error.kind() == ErrorKind::Unavailable) {
                self.observation.moved(&link.name);
            }
            let failure = match self.to(&link, request.clone()).await {
                Ok(outputs) => return Ok((link, outputs)),
                Err(failure) => failure,
            };
            if let Failure::Reported(reported) = &failure {
                match reported.kind() {
                    Kind::Crashed => crashes += 1,
                    Kind::Overloaded | Kind::Draining => {}
                    _ => return Err(failure.into()),
                }
            }
            tried.push(link.name.clone());
            last = Some(failure.into());
        }
        Err(last.unwrap_or(Error::NoWorker))
    }
}
