//! How the ranks of a group talk to each other, as an executor sees it.

use std::sync::Arc;
use std::time::Instant;

use crate::{Abort, DeviceError, ProgressCounter};

/// Carries the ranks' agreement on each step.
pub trait Collective: Send {
    /// Replaces `table` with the sum of every rank's, word by word. Blocks until every rank has
    /// called it or the epoch's abort fires, and never waits for a step in flight.
    ///
    /// It is called on the thread that drives the executor, at the same point in the order of
    /// launches on every rank, with [`baton_core::PROPOSAL_WORDS`] words for each rank.
    fn sum(&mut self, table: &mut [u64]) -> Result<(), DeviceError>;
}

/// Carries bytes between the ranks' hosts, for a device with no transport of its own.
pub trait Exchange: Send + Sync {
    /// Sends `outgoing[r]` to rank `r`, and returns what each rank sent to this one. There is one
    /// message for each rank, this one included, and any may be empty. Every rank makes the same
    /// calls in the same order. Blocks until all have arrived or the epoch's abort fires.
    fn all_to_all(&self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, DeviceError>;
}

/// What a rank needs to join its group for one epoch.
#[derive(Clone)]
pub struct JoinContext {
    /// From 1, and higher each time that the group forms.
    pub epoch: u64,
    /// From rank 0's [`Executor::ticket`](crate::Executor::ticket).
    pub ticket: Vec<u8>,
    /// If the rank has not joined by then, `abort` fires.
    pub deadline: Instant,
    /// Once it fires, every call that waits for another rank must return soon: `join`, `sum` and
    /// `collect`. What they return is discarded, so it need not be an error.
    pub abort: Abort,
    /// A device whose steps can take more than a few seconds advances it as it works.
    pub progress: ProgressCounter,
    pub exchange: Arc<dyn Exchange>,
}

/// A [`Collective`] over an [`Exchange`]: every rank sends its table to every other.
pub struct HostCollective {
    pub exchange: Arc<dyn Exchange>,
    pub ranks: u32,
}

impl Collective for HostCollective {
    fn sum(&mut self, table: &mut [u64]) -> Result<(), DeviceError> {
        let own: Vec<u8> = table.iter().flat_map(|word| word.to_le_bytes()).collect();
        let tables = self.exchange.all_to_all(vec![own; self.ranks as usize])?;
        table.fill(0);
        for (rank, bytes) in tables.iter().enumerate() {
            if bytes.len() != size_of_val(table) {
                return Err(DeviceError(format!("rank {rank} is out of step: it sent no table")));
            }
            for (sum, word) in table.iter_mut().zip(bytes.as_chunks().0) {
                *sum = sum.wrapping_add(u64::from_le_bytes(*word));
            }
        }
        Ok(())
    }
}
