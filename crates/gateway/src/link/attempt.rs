//! A request's side of a link.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use baton_core::RequestId;
use baton_proto::link::End;
use tokio::sync::mpsc::{self, OwnedPermit, error::TrySendError};

use super::multiplexer::{Event, Submission, UNREAD_OUTPUTS_MAX};
use crate::Error;

/// The length of a link's command queue. Each request keeps one place in it for its cancel, so
/// this also bounds the requests in flight; one more is refused as overload.
pub const REQUESTS_IN_FLIGHT_MAX: usize = 1 << 16;

pub enum Command {
    Submit {
        id: RequestId,
        submission: Box<Submission>,
        events: mpsc::Sender<Event>,
    },
    Cancel(RequestId),
    /// A cancel because the client has left.
    Abandon(RequestId),
}

/// Sends requests to one worker.
#[derive(Clone)]
pub struct Link {
    worker: Arc<str>,
    commands: mpsc::Sender<Command>,
    /// No id is used twice, so a late output of one attempt cannot reach another.
    next_id: Arc<AtomicU64>,
}

/// Why a request did not get into a worker's queue.
pub enum SubmitError {
    Refused(Error),
    /// The link ended before the request was written.
    Unsent(Error),
    /// The link ended after that, so the request may be the cause.
    Lost(Error),
}

impl Link {
    pub fn new(worker: &str, commands: mpsc::Sender<Command>) -> Self {
        Self { worker: worker.into(), commands, next_id: Arc::default() }
    }

    /// Resolves when the worker has accepted or refused the request.
    pub async fn submit(&self, submission: Submission) -> Result<Attempt, SubmitError> {
        let reserve = || self.reserve().map_err(SubmitError::Refused);
        let (submit, cancel) = (reserve()?, reserve()?);
        let id = RequestId(self.next_id.fetch_add(1, Ordering::Relaxed));
        // The extra place is for the event that ends the attempt.
        let (sender, events) = mpsc::channel(UNREAD_OUTPUTS_MAX + 1);
        submit.send(Command::Submit { id, submission: Box::new(submission), events: sender });

        let mut attempt = Attempt { worker: self.worker.clone(), id, events, cancel: Some(cancel) };
        let mut draining = false;
        let first = loop {
            let event = attempt.events.recv().await;
            match event.ok_or_else(|| SubmitError::Unsent(link_closed()))? {
                Event::Output(output) => break output,
                // It is announced again.
                Event::Draining => draining = true,
                Event::Failed(error @ Error::WorkerLost(_)) if !draining => {
                    return Err(SubmitError::Lost(error));
                }
                Event::Failed(error) => return Err(SubmitError::Refused(error)),
            }
        };
        Err(SubmitError::Refused(match first.end.map(End::from) {
            None if first.accepted => return Ok(attempt),
            Some(Err(refusal)) => refusal.into(),
            _ => Error::Internal("the worker neither accepted nor refused the request".into()),
        }))
    }

    fn reserve(&self) -> Result<OwnedPermit<Command>, Error> {
        self.commands.clone().try_reserve_owned().map_err(|error| match error {
            TrySendError::Closed(_) => link_closed(),
            TrySendError::Full(_) => Error::Overloaded(format!(
                "the worker has its limit of {REQUESTS_IN_FLIGHT_MAX} requests; try again shortly"
            )),
        })
    }
}

/// One worker's work on a request. Dropping it cancels that work.
pub struct Attempt {
    worker: Arc<str>,
    id: RequestId,
    events: mpsc::Receiver<Event>,
    /// Reserved up front, since `drop` can neither wait nor fail.
    cancel: Option<OwnedPermit<Command>>,
}

impl Attempt {
    pub fn worker(&self) -> &str {
        &self.worker
    }

    /// Cancels it, and tells the worker that its client has left.
    pub fn abandon(&mut self) {
        if let Some(permit) = self.cancel.take() {
            permit.send(Command::Abandon(self.id));
        }
    }

    /// Nothing follows a failure, or an output with an `end`.
    pub fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        let closed = || Event::Failed(link_closed());
        self.events.poll_recv(context).map(|event| event.unwrap_or_else(closed))
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(permit) = self.cancel.take() {
            permit.send(Command::Cancel(self.id));
        }
    }
}

fn link_closed() -> Error {
    Error::WorkerLost("its link was closed".into())
}
