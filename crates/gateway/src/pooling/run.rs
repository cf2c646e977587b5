//! Has workers compute the vectors of one request.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use baton_core::Request;
use baton_proto::link::End;
use baton_proto::v1;
use baton_router::Retries;
use futures::{StreamExt, TryStreamExt, stream};

use crate::active::Entry;
use crate::dispatcher::{ActiveAttempt, within};
use crate::link::Event;
use crate::model::Model;
use crate::observation::Observation;
use crate::sync::lock;
use crate::{Error, Gateway};

/// A request's prompts that are under way, for each worker of its model. They keep that worker busy,
/// and the rest wait here, so that a large request neither fills a queue nor holds up later ones.
const WORKER_PROMPTS_MAX: u64 = 64;

pub(super) struct Run<'a> {
    pub gateway: &'a Gateway,
    pub model: &'a Arc<Model>,
    pub entry: &'a Entry,
    pub observation: &'a Mutex<Observation>,
    pub deadline: Option<Instant>,
}

/// An attempt whose worker is told, if it is dropped unfinished, that the client has left.
struct Awaited(Option<ActiveAttempt>);

impl Drop for Awaited {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(ActiveAttempt::abandon);
    }
}

impl Run<'_> {
    /// The first `dimensions` of each request's vector, in order. The first error ends them all.
    pub async fn all(
        &self,
        requests: Vec<Request>,
        dimensions: usize,
    ) -> Result<Vec<Vec<f32>>, Error> {
        let longest = requests.iter().map(|it| u64::from(it.prompt_len)).fold(1, u64::max);
        let queues = self.gateway.fleet.state().queue_limits(&self.model.card);
        let room = queues.iter().map(|tokens| (tokens / longest).clamp(1, WORKER_PROMPTS_MAX));
        let (at_once, mut vectors) = (room.sum::<u64>().max(1), vec![Vec::new(); requests.len()]);
        let mut computed = stream::iter(requests.into_iter().enumerate())
            .map(|(index, request)| async move { self.one(request).await.map(|it| (index, it)) })
            .buffer_unordered(at_once as usize);
        let gather = async {
            while let Some((index, vector)) = computed.try_next().await? {
                let kept = vector.get(..dimensions).filter(|it| it.iter().all(|x| x.is_finite()));
                let unusable = || Error::Internal("the model gave no finite vector".into());
                vectors[index] = kept.ok_or_else(unusable)?.to_vec();
            }
            Ok(vectors)
        };
        tokio::select! {
            vectors = within(self.deadline, gather) => vectors,
            () = poll_fn(|context| self.entry.poll_cancelled(context)) => Err(Error::Cancelled),
        }
    }

    async fn one(&self, request: Request) -> Result<Vec<f32>, Error> {
        let traceparent = lock(self.observation).span.traceparent();
        let mut dispatcher = self.gateway.dispatcher(self.model, self.deadline, traceparent);
        // It has got past the wait for a pause, so a worker that begins one has to finish it.
        dispatcher.retries = Retries::under_way();
        // Once a request is under way, its later prompts wait for a worker as a stream does.
        if lock(self.observation).has_worker() {
            dispatcher.retries.accepted();
        }
        let first = dispatcher.start(&request).await?;
        self.entry.placed_on(first.worker());
        lock(self.observation).placed_on(first.worker());
        let mut awaited = Awaited(Some(first));
        loop {
            let attempt = awaited.0.as_mut().expect("it is replaced whenever it is taken");
            let successor = match poll_fn(|context| attempt.poll_event(context)).await {
                Event::Draining => dispatcher.hand_over(&request).await,
                Event::Output(v1::LinkOutput { end: None, start, .. }) => {
                    start.inspect(|start| lock(self.observation).prompt_scheduled(start));
                    None
                }
                Event::Output(output) if !output.pooled.is_empty() => return Ok(output.pooled),
                failure => {
                    let error = error_of(failure);
                    if !matches!(error, Error::WorkerLost(_)) {
                        return Err(error);
                    }
                    let loss = awaited.0.take().expect("it was just polled").lose();
                    Some(dispatcher.resume(&request, (loss, error)).await?)
                }
            };
            if let Some(attempt) = successor {
                self.entry.placed_on(attempt.worker());
                self.entry.failed_over();
                lock(self.observation).moved(attempt.worker());
                awaited.0 = Some(attempt);
            }
        }
    }
}

/// Of an attempt that has ended with no vector.
fn error_of(last: Event) -> Error {
    let status = match last {
        Event::Failed(error) => return error,
        Event::Output(output) => output.end.map(End::from).and_then(Result::err),
        Event::Draining => None,
    };
    status.map_or_else(|| Error::WorkerLost("it cancelled the request".into()), Error::from)
}
