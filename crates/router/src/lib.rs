//! Which worker gets a request, and what follows when that goes wrong.
//! Invariant: no clock, socket, async runtime or source of randomness. Time is an argument, counted
//! from any fixed moment, so a simulation drives the same code as a gateway.
//!
//! A new request that one version of a model refuses is offered to another. A version's context is
//! the smallest among its workers, so that any of them can take over.
//!
//! The pages of a request that has just been sent count as cached, so a burst with one prefix
//! computes it once. A prefix counts as far as every cache group of the worker can resume. The
//! answers to one prompt stay together while their worker has slots.

mod affinity;
mod choice;
mod handoff;
mod quarantine;
mod retry;
mod router;
mod ticket;
mod watchdog;
mod worker;

pub use affinity::AffinityKey;
pub use handoff::{REMOTE_PREFILL_MIN_TOKENS_DEFAULT, Role};
pub use quarantine::{QUARANTINE_TIME, Quarantine};
pub use retry::{
    ALONE_WAIT_MAX, AttemptFailure, Backoff, CRASHES_MAX, LOSSES_MAX, Retries, RetryError,
    SUCCESSOR_WAIT_MAX,
};
pub use router::{Class, Query, Router};
pub use ticket::Ticket;
pub use watchdog::{SILENCE_MAX, WATCHDOG_TICK, Watchdog};
pub use worker::{ImageProfile, Profile, Report, Worker, WorkerId, WorkerState};
