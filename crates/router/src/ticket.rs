//! One attempt's reservation on a worker.

use crate::retry::CLEARING_TOKENS;
use crate::{AttemptFailure, WorkerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// A suspect that waits to be alone.
    Held,
    Unanswered,
    Answered,
}

/// From [`Router::place`](crate::Router::place) to [`Router::release`](crate::Router::release).
#[derive(Debug)]
#[must_use]
pub struct Ticket {
    pub(crate) worker: WorkerId,
    pub(crate) stage: Stage,
    /// The request's tokens when it was placed.
    pub(crate) len: usize,
    /// These two are emptied when prefill ends.
    pub(crate) prefill_tokens: u64,
    pub(crate) pages: Vec<u64>,
    pub(crate) tokens_generated: u32,
    /// Other requests are kept from its worker.
    pub(crate) suspect: bool,
    pub(crate) sent_alone: bool,
    /// For the prefill worker that computes the prompt, until prefill ends.
    pub(crate) prefill: Option<Box<Ticket>>,
}

impl Ticket {
    pub(crate) fn new(worker: WorkerId, len: usize) -> Self {
        Self {
            worker,
            stage: Stage::Unanswered,
            len,
            prefill_tokens: 0,
            pages: Vec::new(),
            tokens_generated: 0,
            suspect: false,
            sent_alone: false,
            prefill: None,
        }
    }

    /// The worker to name for a hand-off.
    pub fn prefill_worker(&self) -> Option<WorkerId> {
        self.prefill.as_ref().map(|ticket| ticket.worker)
    }

    pub fn worker(&self) -> WorkerId {
        self.worker
    }

    /// Whether it is for a suspect whose worker seemed empty. The worker must refuse it if it is not.
    pub fn is_alone(&self) -> bool {
        self.sent_alone
    }

    /// True, at most twice in an attempt, when [`Router::progressed`](crate::Router::progressed) is
    /// due. So a token costs no visit to the router.
    pub fn count_tokens(&mut self, tokens: u32) -> bool {
        let first = self.tokens_generated == 0 && tokens > 0;
        self.tokens_generated += tokens;
        first || (self.suspect && self.tokens_generated >= CLEARING_TOKENS)
    }

    /// The failure of losing its worker after the request was sent.
    pub fn crash(&self) -> AttemptFailure {
        let Self { worker, tokens_generated, sent_alone: alone, .. } = *self;
        AttemptFailure::Crashed { worker, tokens_generated, alone }
    }
}
