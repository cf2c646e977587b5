//! Which worker gets a request, and what follows when that goes wrong.
//! Invariant: no clock, socket, async runtime or source of randomness. Time is an argument, counted
//! from any fixed moment, so a simulation drives the same code as a gateway.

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
pub use worker::{Profile, Report, Worker, WorkerId, WorkerState};
