//! Keeps a sequence on the worker that has its state, and out of other tenants' reach.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_cluster::etcd::EtcdError;
use baton_cluster::placements::{Placement, Placements, Stored};
use baton_proto::v1::sequence_step::Id;
use baton_proto::v1::{self, TensorOutputs, TensorRequest};

use super::dispatch::{Dispatch, Failure};
use crate::link::RepositoryLink;
use crate::{Error, ErrorKind, Tenant};

/// A sequence's record outlasts its idle time-out by this much, so that the worker ends it first.
const RECORD_MARGIN: Duration = Duration::from_secs(60);

/// Without `placements` there is one worker.
pub async fn run(
    dispatch: Dispatch<'_>,
    placements: Option<&Placements>,
    tenant: &Tenant,
    mut request: TensorRequest,
) -> Result<TensorOutputs, Error> {
    let model = dispatch.fleet.state().tensor_model(&request.model, request.version);
    let idle_limit = match &model {
        Ok(model) => idle_limit(model),
        // The last worker may have taken a sequence with it, which its client has to hear.
        Err(Error::NoWorker) if request.sequence.is_some() => Some(Duration::ZERO),
        Err(error) => return Err(error.clone()),
    };
    // Like Triton, a model that keeps no sequences ignores a request's place in one.
    request.sequence.take_if(|_| idle_limit.is_none());
    if let Some(step) = &mut request.sequence {
        step.owner.clone_from(&tenant.name);
    }
    let id = request.sequence.as_ref().and_then(|step| step.id.as_ref());
    let (Some(placements), Some(id), Some(idle_limit)) = (placements, id, idle_limit) else {
        return Ok(dispatch.to_any(None, &request).await?.1);
    };
    let id = match id {
        Id::Number(number) => serde_json::json!(number),
        Id::Text(text) => serde_json::json!(text),
    };
    let identity = serde_json::json!([tenant.name, request.model, request.version, id]);
    let key = blake3::hash(identity.to_string().as_bytes()).to_hex();
    let ttl = idle_limit.saturating_add(RECORD_MARGIN);
    let sequence = Sequence { dispatch, placements, key: &key, ttl };
    let stored = placements.find(&key).await.map_err(unavailable)?;
    match stored {
        _ if step(&mut request).start => sequence.start(stored, request).await,
        Some(stored) => sequence.resume(stored, request).await,
        None => Err(Error::Invalid {
            field: None,
            message: "the first request of a sequence must specify the START flag; this one has \
                      not started, has ended, was idle for too long or was lost with its worker"
                .into(),
        }),
    }
}

fn idle_limit(model: &v1::TensorModel) -> Option<Duration> {
    let batching = model.config.as_ref()?.sequence_batching.as_ref()?;
    Some(Duration::from_micros(batching.max_sequence_idle_microseconds))
}

struct Sequence<'a> {
    dispatch: Dispatch<'a>,
    placements: &'a Placements,
    key: &'a str,
    ttl: Duration,
}

impl Sequence<'_> {
    /// A live sequence starts again where it is if it can, so that it does not take a second slot.
    async fn start(
        &self,
        stored: Option<Stored>,
        mut request: TensorRequest,
    ) -> Result<TensorOutputs, Error> {
        let earlier = stored.as_ref().map(|stored| &stored.placement);
        let nonce = earlier.map_or_else(rand::random, |placement| placement.nonce);
        let (home, ends) = (earlier.and_then(|it| self.link(it)), own(&mut request, nonce));
        let (link, outputs) = self.dispatch.to_any(home, &request).await?;
        match &stored {
            Some(stored) if ends => self.forget(stored).await,
            None if ends => {}
            _ => {
                let (worker, incarnation) = (link.name.clone(), link.incarnation);
                self.record(&Placement { worker, incarnation, nonce }).await?;
            }
        }
        Ok(outputs)
    }

    async fn resume(
        &self,
        stored: Stored,
        mut request: TensorRequest,
    ) -> Result<TensorOutputs, Error> {
        let (placement, began) = (&stored.placement, Instant::now());
        let ends = own(&mut request, placement.nonce);
        let outcome = match self.link(placement) {
            None if self.dispatch.fleet.state().is_starting() => return Err(Error::NoWorker),
            None => Err(Failure::WorkerLost("this gateway has no link to it".into())),
            // A renewal that fails is made up for by the next.
            Some(link) => {
                tokio::join!(self.dispatch.to(&link, request), self.placements.renew(&stored)).0
            }
        };
        match outcome {
            // Nobody knows whether the request ran, so the sequence must not go on.
            Err(Failure::WorkerLost(cause)) => {
                self.forget(&stored).await;
                let message = format!(
                    "the sequence was lost with its worker ({cause}); start it again with \
                     sequence_start"
                );
                return Err(Error::Repository { kind: ErrorKind::Aborted, message });
            }
            Ok(_) if ends => self.forget(&stored).await,
            Ok(_) if began.elapsed() > RECORD_MARGIN / 2 => self.record(placement).await?,
            _ => {}
        }
        Ok(outcome?)
    }

    fn link(&self, placement: &Placement) -> Option<Arc<RepositoryLink>> {
        let link = self.dispatch.fleet.state().repositories.get(&placement.worker).cloned();
        link.filter(|link| link.incarnation == placement.incarnation)
    }

    async fn record(&self, placement: &Placement) -> Result<(), Error> {
        self.placements.put(self.key, placement, self.ttl).await.map_err(unavailable)
    }

    /// If that fails, the record expires.
    async fn forget(&self, stored: &Stored) {
        self.placements.remove(stored).await.ok();
    }
}

fn step(request: &mut TensorRequest) -> &mut v1::SequenceStep {
    request.sequence.as_mut().expect("the request is part of a sequence")
}

/// Makes the placement's `nonce` part of the sequence's owner. Says whether the request ends it.
fn own(request: &mut TensorRequest, nonce: u64) -> bool {
    let step = step(request);
    step.owner = format!("{nonce:x}/{}", step.owner);
    step.end
}

fn unavailable(error: EtcdError) -> Error {
    let message = format!("cannot keep track of the sequence's worker: {error}");
    Error::Repository { kind: ErrorKind::Unavailable, message }
}
