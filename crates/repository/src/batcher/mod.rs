//! Decides which requests run together, where and when.
//! Invariant: no clock, thread or process, so any run replays.

mod dynamic;
mod policy;
mod sequence;
#[cfg(test)]
mod simulation;
mod slots;

use std::time::Instant;

use baton_pt2::Tensor;

pub use self::dynamic::DynamicBatcher;
pub use self::policy::Policy;
pub use self::sequence::{SequenceBatcher, SequencePolicy, lost};
use crate::{Error, Sequence};

/// Names a request. A later request has a higher one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// A request that has been checked.
#[derive(Clone, Debug)]
pub struct Job {
    pub ticket: Ticket,
    pub arrived: Instant,
    pub rows: usize,
    /// In the order of the configuration, and in the package's shapes.
    pub inputs: Vec<Tensor>,
    pub sequence: Option<Sequence>,
    /// Its sequence's states, which the batcher fills in.
    pub states: Vec<Tensor>,
    /// The row of the batch that it must take, if the batcher says that this matters.
    pub row: Option<usize>,
}

impl Job {
    /// Whether their tensors can be joined along the first dimension.
    fn fits(&self, other: &Self) -> bool {
        let pairs = self.inputs.iter().zip(&other.inputs);
        let mut pairs = pairs.chain(self.states.iter().zip(&other.states));
        pairs.all(|(ours, theirs)| ours.shape.get(1..) == theirs.shape.get(1..))
    }
}

/// What an instance should do.
#[derive(Debug)]
pub enum Next {
    /// Run these as one batch, in this order.
    Run(Vec<Job>),
    /// Ask again after any other call, and at this time at the latest.
    Wait(Option<Instant>),
}

/// Whether the instance that asks for a batch is running one already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    Idle,
    /// It gets only a batch that can grow no further, to prepare while the other runs.
    Busy,
}

/// Jobs that were waiting and will never run, with the reason for each.
pub type Lost = Vec<(Ticket, Error)>;

/// Every job that is added comes out once: in a batch, as [`Lost`], or by being withdrawn.
/// Instances are numbered from 0, and each is stopped until it is [started](Self::started).
pub trait Batcher: Send {
    /// A job that is refused leaves everything as it was.
    fn add(&mut self, job: Job, now: Instant) -> Result<(), Error>;

    /// Takes out a job that is waiting.
    fn withdraw(&mut self, ticket: Ticket, cause: &str) -> Lost;

    fn next(&mut self, instance: usize, load: Load, now: Instant) -> Next;

    /// Reports on each job of a batch: its sequence's new states, or why there are none.
    fn finish(&mut self, _: &Job, _: Result<Vec<Tensor>, &str>, _now: Instant) -> Lost {
        Lost::new()
    }

    fn started(&mut self, _instance: usize) {}

    /// Comes after the instance's jobs have been finished.
    fn stopped(&mut self, _instance: usize, _cause: &str) -> Lost {
        Lost::new()
    }

    /// Whether a request must be taken even if the queue is full, because a slot waits for it.
    fn is_awaited(&self, _: &Job) -> bool {
        false
    }

    fn live_sequences(&self) -> usize {
        0
    }
}
