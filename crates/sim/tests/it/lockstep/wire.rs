//! What passes between the simulated ranks. Nothing here blocks: the simulation lets a rank move
//! only when a real one would not have to wait.

use std::sync::{Arc, Mutex};

use baton_core::{BatchExecutionDescriptor, GroupStep, Placement, Proposal, StepOutput};
use baton_engine::{Abort, Collective, DeviceError, Exchange, JoinContext, LockstepAction};
use baton_sim::{RankDevice, VOCAB_SIZE};

/// What happens in a rank's next call that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Error,
    /// The sum comes back with another step's number in it.
    WrongStep,
}

/// One rank's part in the current epoch.
#[derive(Default)]
pub struct Record {
    pub abort: Abort,
    pub fault: Option<Fault>,
    pub proposals: Vec<Proposal>,
    pub launches: Vec<(GroupStep, BatchExecutionDescriptor)>,
    collected: usize,
}

impl Record {
    pub fn has_aborted(&self) -> bool {
        self.abort.check().is_err()
    }
}

#[derive(Default)]
pub struct Wire {
    pub ranks: Vec<Record>,
    /// Under way to each rank, in no order, and perhaps from an earlier epoch.
    pub wakes: Vec<(usize, GroupStep)>,
    pub spoilt_tokens: u64,
}

impl Wire {
    pub fn would_wait(&self, rank: usize, next: LockstepAction) -> bool {
        let own = &self.ranks[rank];
        let waits_for = |other: &Record| match next {
            LockstepAction::Sleep | LockstepAction::Plan => false,
            LockstepAction::Agree(_) => other.proposals.len() < own.proposals.len(),
            LockstepAction::Collect => {
                other.launches.len() <= own.collected && !other.has_aborted()
            }
        };
        !own.has_aborted() && self.ranks.iter().any(waits_for)
    }
}

#[derive(Clone)]
pub struct Port {
    pub wire: Arc<Mutex<Wire>>,
    pub placement: Placement,
}

impl RankDevice for Port {
    fn join(&mut self, _: &JoinContext) -> Result<Box<dyn Collective>, DeviceError> {
        Ok(Box::new(self.clone()))
    }

    /// A rank that aborts before it has finished a step sends the others rubbish for that step.
    fn collect(&mut self, output: &mut StepOutput) -> Result<(), DeviceError> {
        let (wire, rank) = (&mut *self.wire.lock().unwrap(), self.placement.rank as usize);
        if wire.ranks[rank].fault == Some(Fault::Error) {
            return Err(DeviceError("the exchange failed".into()));
        }
        let step = wire.ranks[rank].collected;
        if wire.ranks.iter().any(|other| other.has_aborted() && other.collected <= step) {
            for token in output.rows.iter_mut().flat_map(|row| &mut row.tokens) {
                token.id = (token.id + 1) % VOCAB_SIZE;
                wire.spoilt_tokens += 1;
            }
        }
        wire.ranks[rank].collected += 1;
        Ok(())
    }
}

impl Collective for Port {
    fn sum(&mut self, table: &mut [u64]) -> Result<(), DeviceError> {
        let wire = self.wire.lock().unwrap();
        let own = &wire.ranks[self.placement.rank as usize];
        for rank in self.placement.peers() {
            let mut proposal = wire.ranks[rank as usize].proposals[own.proposals.len() - 1];
            proposal.at.step += u64::from(own.fault == Some(Fault::WrongStep));
            let term = proposal.table(Placement { rank, ..self.placement });
            table.iter_mut().zip(term).for_each(|(sum, word)| *sum += word);
        }
        Ok(())
    }
}

impl Exchange for Port {
    fn all_to_all(&self, _: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, DeviceError> {
        unreachable!("the engine leaves the exchange to the executor")
    }
}
