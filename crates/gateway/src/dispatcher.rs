//! Gets a request accepted by a worker, at first and after every failure. The router and the retry
//! policy decide; this does the waiting and the sending.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use baton_core::Request;
use baton_router::{AffinityKey, AttemptFailure, Class, Query, Retries, RetryError, Ticket};
use tokio::time::{sleep, timeout_at};

use crate::Error;
use crate::fleet::Fleet;
use crate::link::{Attempt, Event, Link, Submission, SubmitError};
use crate::model::Model;
use crate::siblings::Siblings;

/// How often a suspect looks whether its worker has emptied.
const ALONE_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A failure, and what to tell the client if it is the last.
pub type FailedAttempt = (AttemptFailure, Error);

/// All of a request's routing state, which outlives its attempts.
pub struct Dispatcher {
    pub fleet: Arc<Fleet>,
    pub model: Arc<Model>,
    pub affinity: Option<AffinityKey>,
    /// `None` for a request with one answer.
    pub siblings: Option<Arc<Siblings>>,
    pub deadline: Option<Instant>,
    /// Whether workers come and go, so that waiting for one makes sense.
    pub in_cluster: bool,
    pub retries: Retries,
    /// That of the last worker that had the request.
    pub numerics_class: Option<String>,
    /// Empty unless the request is traced.
    pub traceparent: String,
}

impl Dispatcher {
    /// Finds a worker for a new request.
    pub async fn start(&mut self, request: &Request) -> Result<ActiveAttempt, Error> {
        let (fingerprint, now) = (&self.model.card.fingerprint, self.fleet.now());
        if self.fleet.state().quarantine.holds(fingerprint, request, now) {
            return Err(Error::Poisonous);
        }
        self.submit(request).await
    }

    /// Finds a worker for a request that no failure has left without one.
    pub async fn submit(&mut self, request: &Request) -> Result<ActiveAttempt, Error> {
        within(self.deadline, self.send_with_retries(request, None)).await
    }

    /// Finds a worker for a stream that has lost its own.
    pub async fn resume(
        &mut self,
        request: &Request,
        loss: FailedAttempt,
    ) -> Result<ActiveAttempt, Error> {
        if !self.in_cluster {
            return Err(loss.1);
        }
        within(self.deadline, self.send_with_retries(request, Some(loss))).await
    }

    /// Asks one worker to take over from a draining one. The stream loses nothing by a refusal, so
    /// it does not settle for another numerics class.
    pub async fn hand_over(&mut self, request: &Request) -> Option<ActiveAttempt> {
        if self.retries.is_suspect() {
            return None;
        }
        self.send(request, |class| Class::Required(class)).await.ok()?.ok()
    }

    async fn send_with_retries(
        &mut self,
        request: &Request,
        mut last: Option<FailedAttempt>,
    ) -> Result<ActiveAttempt, Error> {
        // A worker's own refusal says more than that no other is left to ask.
        let mut reason = Error::NoWorker;
        loop {
            if let Some((failure, error)) = last {
                if error != Error::NoWorker {
                    reason = error;
                }
                match self.retries.after(failure, self.fleet.now(), rand::random()) {
                    Ok(Duration::ZERO) => {}
                    Ok(delay) => sleep(delay).await,
                    Err(RetryError::NoRoom | RetryError::BudgetSpent) => return Err(reason),
                    Err(RetryError::Poisonous) => return Err(self.quarantine(request)),
                }
            }
            match self.send(request, |class| Class::Preferred(class)).await? {
                Ok(attempt) => return Ok(attempt),
                Err(next) => last = Some(next),
            }
        }
    }

    fn quarantine(&self, request: &Request) -> Error {
        let (fingerprint, now) = (&self.model.card.fingerprint, self.fleet.now());
        self.fleet.state().quarantine.add(fingerprint, request, now);
        Error::Poisonous
    }

    /// Offers the request to one worker. After the outer error, no other would do better.
    async fn send(
        &mut self,
        request: &Request,
        class: fn(&str) -> Class<'_>,
    ) -> Result<Result<ActiveAttempt, FailedAttempt>, Error> {
        let class = self.numerics_class.as_deref().map_or(Class::Any, class);
        let Some((mut reservation, link, numerics_class)) = self.reserve(request, class) else {
            return Ok(Err((AttemptFailure::NoRoom, Error::NoWorker)));
        };
        let (worker, reserved) = (reservation.ticket().worker(), Instant::now());
        while !self.fleet.state().router.may_send(reservation.ticket(), reserved.elapsed()) {
            sleep(ALONE_POLL_INTERVAL).await;
        }
        let (request, deadline, alone) =
            (request.clone(), self.deadline, reservation.ticket().is_alone());
        let traceparent = self.traceparent.clone();
        let prefill_worker = reservation.prefill_worker().unwrap_or_default();
        let submission = Submission { request, deadline, alone, traceparent, prefill_worker };
        match link.submit(submission).await {
            Ok(attempt) => {
                self.fleet.state().router.answered(reservation.ticket());
                self.retries.accepted();
                self.numerics_class = Some(numerics_class);
                Ok(Ok(ActiveAttempt { attempt, reservation, draining: false }))
            }
            Err(SubmitError::Refused(error @ (Error::Overloaded(_) | Error::WorkerLost(_)))) => {
                Ok(Err((AttemptFailure::Refused(worker), error)))
            }
            Err(SubmitError::Refused(error)) => Err(error),
            Err(SubmitError::Unsent(error)) => Ok(Err((AttemptFailure::Unsent(worker), error))),
            Err(SubmitError::Lost(error)) => Ok(Err((reservation.ticket().crash(), error))),
        }
    }

    fn reserve(&self, request: &Request, class: Class<'_>) -> Option<(Reservation, Link, String)> {
        let card = self.model.base();
        let router = &mut self.fleet.state().router;
        let ticket = router.place(Query {
            request,
            model: &card.name,
            fingerprint: &card.fingerprint,
            image_processor: self.model.vision.as_ref().map_or("", |it| &it.profile.processor),
            max_model_len: card.max_model_len,
            class,
            affinity: self.affinity,
            sibling: self.siblings.as_deref().and_then(Siblings::worker),
            retries: &self.retries,
        })?;
        if let Some(siblings) = &self.siblings {
            siblings.went_to(ticket.worker());
        }
        let worker = router.get(ticket.worker()).expect("it was just chosen");
        let (link, class) = (worker.attached.link.clone(), worker.profile().numerics_class.clone());
        Some((Reservation { fleet: self.fleet.clone(), ticket: Some(ticket) }, link, class))
    }
}

pub async fn within<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let Some(deadline) = deadline else { return work.await };
    timeout_at(deadline.into(), work).await.unwrap_or(Err(Error::DeadlineExceeded))
}

/// Hands its ticket back when dropped.
struct Reservation {
    fleet: Arc<Fleet>,
    ticket: Option<Ticket>,
}

impl Reservation {
    fn ticket(&mut self) -> &mut Ticket {
        self.ticket.as_mut().expect("only drop takes it")
    }

    /// The name of the worker that is to compute the prompt, unless there is none or it has gone.
    fn prefill_worker(&mut self) -> Option<String> {
        let id = self.ticket().prefill_worker()?;
        Some(self.fleet.state().router.get(id)?.profile().name.clone())
    }

    fn count_tokens(&mut self, tokens: usize) {
        if let Some(ticket) = &mut self.ticket
            && ticket.count_tokens(tokens as u32)
        {
            self.fleet.state().router.progressed(ticket);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.fleet.state().router.release(ticket);
        }
    }
}

/// An attempt that a worker has accepted. Dropping it cancels that attempt.
pub struct ActiveAttempt {
    attempt: Attempt,
    reservation: Reservation,
    draining: bool,
}

impl ActiveAttempt {
    pub fn worker(&self) -> &str {
        self.attempt.worker()
    }

    pub fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        let event = std::task::ready!(self.attempt.poll_event(context));
        match &event {
            Event::Output(output) => self.reservation.count_tokens(output.tokens.len()),
            Event::Draining => self.draining = true,
            Event::Failed(_) => {}
        }
        Poll::Ready(event)
    }

    /// Cancels it, and tells the worker that its client has left.
    pub fn abandon(&mut self) {
        self.attempt.abandon();
    }

    /// Puts its progress on the request's record.
    pub fn record_progress(&mut self, retries: &mut Retries) {
        retries.progressed(self.reservation.ticket());
    }

    /// What the loss of its worker counts as.
    pub fn lose(mut self) -> AttemptFailure {
        let ticket = self.reservation.ticket();
        if self.draining { AttemptFailure::Drained(ticket.worker()) } else { ticket.crash() }
    }
}
