//! A request's side of a link.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use baton_core::{Request, RequestId};
use baton_proto::link::End;
use baton_proto::v1;
use tokio::sync::mpsc::{self, OwnedPermit, error::TrySendError};

use super::switchboard::{Event, UNREAD_OUTPUTS_MAX};
use crate::Error;

/// The length of a link's command queue. Each request keeps one place in it for its cancel, so
/// this also bounds the requests in flight; one more is refused as overload.
pub const REQUESTS_IN_FLIGHT_MAX: usize = 1 << 16;

pub enum Command {
    Submit { id: RequestId, request: Box<Request>, events: mpsc::Sender<Event> },
    Cancel(RequestId),
}

/// Sends requests to one worker.
#[derive(Clone)]
pub struct Link {
    commands: mpsc::Sender<Command>,
    /// No id is used twice, so a late output of one attempt cannot reach another.
    next_id: Arc<AtomicU64>,
}

impl Link {
    pub(super) fn new(commands: mpsc::Sender<Command>) -> Self {
        Self { commands, next_id: Arc::default() }
    }

    /// Resolves when the worker has accepted or refused the request.
    pub async fn submit(&self, request: Request) -> Result<Attempt, Error> {
        let (submit, cancel) = (self.reserve()?, self.reserve()?);
        let id = RequestId(self.next_id.fetch_add(1, Ordering::Relaxed));
        // The extra place is for the event that ends the attempt.
        let (sender, events) = mpsc::channel(UNREAD_OUTPUTS_MAX + 1);
        submit.send(Command::Submit { id, request: Box::new(request), events: sender });

        let mut attempt = Attempt { id, events, cancel: Some(cancel) };
        let first = poll_fn(|context| attempt.poll_output(context)).await?;
        match first.end.map(End::from) {
            None if first.accepted => Ok(attempt),
            Some(Err(refusal)) => Err(refusal.into()),
            _ => Err(Error::Internal("the worker neither accepted nor refused the request".into())),
        }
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
    id: RequestId,
    events: mpsc::Receiver<Event>,
    /// Reserved up front, since `drop` can neither wait nor fail.
    cancel: Option<OwnedPermit<Command>>,
}

impl Attempt {
    /// The next output. Nothing follows an error, or an output with an `end`.
    pub fn poll_output(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<v1::LinkOutput, Error>> {
        self.events.poll_recv(context).map(|event| event.unwrap_or_else(|| Err(link_closed())))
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
