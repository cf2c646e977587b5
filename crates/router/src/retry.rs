//! Whether and when a request is sent again.
//!
//! After two crashes in a row a request is a suspect. The gateway keeps other requests away from
//! the emptiest worker, and sends the suspect there once it is empty. If the worker does not empty
//! in time and then crashes, the suspect fails but its prompt is not barred. A suspect is never
//! handed off.

use std::time::Duration;

use crate::{Ticket, WorkerId};

/// The retry budget: workers that one request may lose. A drain spends none of it.
pub const LOSSES_MAX: u32 = 8;
/// A request that is present at this many crashes in a row is refused. It is alone for the last.
pub const CRASHES_MAX: u32 = 3;
/// How long such a request waits for its worker to empty before it is sent all the same.
pub const ALONE_WAIT_MAX: Duration = Duration::from_secs(5);
/// How long a stream waits for a worker that will continue it.
pub const SUCCESSOR_WAIT_MAX: Duration = Duration::from_secs(30);
/// Tokens from one worker that clear a request of the crashes before.
pub(crate) const CLEARING_TOKENS: u32 = 64;
/// Workers that are asked in a row before the cluster counts as full.
const ASKED_MAX: usize = 4;
const RETRY_BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(50), last: Duration::from_secs(1) };

/// Delays that double from `first` to `last`.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    pub last: Duration,
}

impl Backoff {
    /// `jitter`, from 0 to 1, takes off up to half, so that those who failed together come back apart.
    pub fn delay(self, earlier_delays: u32, jitter: f64) -> Duration {
        let whole = self.first.saturating_mul(2_u32.saturating_pow(earlier_delays)).min(self.last);
        whole.mul_f64(1.0 - jitter / 2.0)
    }
}

/// What kept an attempt from finishing its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptFailure {
    /// The router had no worker for it.
    NoRoom,
    /// The worker said that it is full or leaving.
    Refused(WorkerId),
    /// The worker stopped at the end of a drain.
    Drained(WorkerId),
    /// The link ended before the request was written to it.
    Unsent(WorkerId),
    /// The worker died, froze or was cut off after the request was sent, accepted or not.
    Crashed { worker: WorkerId, tokens_generated: u32, alone: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryError {
    NoRoom,
    BudgetSpent,
    /// Its last crash had no other request to blame.
    Poisonous,
}

/// One request's record of failures.
#[derive(Clone, Debug, Default)]
pub struct Retries {
    /// A request that no worker has yet accepted is refused rather than kept waiting.
    admitted: bool,
    /// It belongs to an answer or a batch that has begun, which has to end on the same weights.
    is_under_way: bool,
    losses: u32,
    crashes: u32,
    /// Since the last wait.
    asked: Vec<WorkerId>,
    waits: u32,
    waiting_since: Option<Duration>,
}

impl Retries {
    /// A worker has taken the request.
    pub fn accepted(&mut self) {
        let Self { losses, crashes, .. } = *self;
        *self = Self { admitted: true, is_under_way: true, losses, crashes, ..Self::default() };
    }

    /// For a new request that is a part of one under way.
    pub fn under_way() -> Self {
        Self { is_under_way: true, ..Self::default() }
    }

    pub(crate) fn is_under_way(&self) -> bool {
        self.is_under_way
    }

    /// Takes note of what an attempt has generated so far, which may clear the request.
    pub fn progressed(&mut self, ticket: &Ticket) {
        if ticket.tokens_generated >= CLEARING_TOKENS {
            self.crashes = 0;
        }
    }

    /// The workers not to ask next.
    pub fn avoid(&self) -> &[WorkerId] {
        &self.asked
    }

    /// Whether the next attempt is to have a worker to itself.
    pub fn is_suspect(&self) -> bool {
        self.crashes + 1 == CRASHES_MAX
    }

    /// How long to wait before the next attempt. `jitter` is a random number from 0 to 1.
    pub fn after(
        &mut self,
        failure: AttemptFailure,
        now: Duration,
        jitter: f64,
    ) -> Result<Duration, RetryError> {
        match failure {
            AttemptFailure::Refused(worker) | AttemptFailure::Drained(worker)
                if self.asked.len() + 1 < ASKED_MAX =>
            {
                self.asked.push(worker);
                Ok(Duration::ZERO)
            }
            AttemptFailure::NoRoom | AttemptFailure::Refused(_) | AttemptFailure::Drained(_) => {
                self.wait(now, jitter)
            }
            AttemptFailure::Unsent(worker) => self.lose(worker, jitter),
            AttemptFailure::Crashed { worker, tokens_generated, alone } => {
                self.crashes =
                    1 + if tokens_generated < CLEARING_TOKENS { self.crashes } else { 0 };
                if self.crashes == CRASHES_MAX {
                    return Err(if alone {
                        RetryError::Poisonous
                    } else {
                        RetryError::BudgetSpent
                    });
                }
                self.lose(worker, jitter)
            }
        }
    }

    fn lose(&mut self, worker: WorkerId, jitter: f64) -> Result<Duration, RetryError> {
        if self.losses == LOSSES_MAX {
            return Err(RetryError::BudgetSpent);
        }
        self.losses += 1;
        self.asked.push(worker);
        Ok(RETRY_BACKOFF.delay(self.losses - 1, jitter))
    }

    fn wait(&mut self, now: Duration, jitter: f64) -> Result<Duration, RetryError> {
        let since = *self.waiting_since.get_or_insert(now);
        // A suspect's client would try again, with a clean record.
        if !(self.admitted || self.is_suspect()) || now - since >= SUCCESSOR_WAIT_MAX {
            return Err(RetryError::NoRoom);
        }
        self.asked.clear();
        self.waits += 1;
        Ok(RETRY_BACKOFF.delay(self.waits - 1, jitter))
    }
}
