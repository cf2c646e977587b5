//! One rank's steps during one epoch of its group.
//!
//! Which action follows which depends only on what was agreed, so every rank makes the same
//! calls of its executor and its collective in the same order.

use std::collections::VecDeque;
use std::mem;

use baton_core::{GroupStep, Proposal, StepPlan, agree, any_drafts};

use crate::stepper::Stepper;
use crate::{Abort, Collective, DeviceError, JoinContext, ProgressCounter, StepReport};

/// Asks every other rank to come to an agreement. It must not block.
pub type WakePeers = Box<dyn Fn(GroupStep) + Send>;

/// What a rank does in its next call of [`Engine::step`](crate::Engine::step).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockstepAction {
    /// Nothing, until it has work or is woken. The ranks all fall asleep after the same agreement.
    Sleep,
    Plan,
    /// Waits for the other ranks' proposals, and launches what they come to.
    Agree(Proposal),
    /// Waits for the oldest step in flight.
    Collect,
}

pub(crate) struct Lockstep {
    collective: Box<dyn Collective>,
    pub abort: Abort,
    progress: ProgressCounter,
    wake_peers: WakePeers,
    pub next: LockstepAction,
    /// The agreement to come.
    at: GroupStep,
    /// The latest agreement that another rank has asked for. The request is remembered by its
    /// number, so it makes no difference whether it arrives before this rank sleeps or after.
    woken_for: Option<GroupStep>,
    /// Between `Plan` and `Agree`.
    plan: StepPlan,
    /// For each step in flight, whether the scheduler knows of it; it does not of padding.
    in_flight: VecDeque<bool>,
    /// How many of them may stay in flight until the next agreement.
    staying: usize,
}

impl Lockstep {
    pub fn new(
        collective: Box<dyn Collective>,
        context: &JoinContext,
        wake_peers: WakePeers,
    ) -> Self {
        Self {
            collective,
            abort: context.abort.clone(),
            progress: context.progress.clone(),
            wake_peers,
            next: LockstepAction::Sleep,
            at: GroupStep { epoch: context.epoch, step: 0 },
            woken_for: None,
            plan: StepPlan::default(),
            in_flight: VecDeque::new(),
            staying: 0,
        }
    }

    pub fn wake(&mut self, at: GroupStep) {
        if at.epoch == self.at.epoch {
            self.woken_for = self.woken_for.max(Some(at));
        }
    }

    fn is_woken(&self) -> bool {
        self.woken_for >= Some(self.at)
    }

    pub fn is_idle(&self, stepper: &Stepper) -> bool {
        self.next == LockstepAction::Sleep && !self.is_woken() && stepper.scheduler.is_idle()
    }

    pub fn advance(&mut self, stepper: &mut Stepper) -> Result<StepReport, DeviceError> {
        self.abort.check()?;
        let mut report = StepReport::default();
        match self.next {
            LockstepAction::Sleep if self.is_idle(stepper) => return Ok(report),
            LockstepAction::Sleep => {
                if !self.is_woken() {
                    (self.wake_peers)(self.at);
                }
                self.plan(stepper)?;
            }
            LockstepAction::Plan => self.plan(stepper)?,
            LockstepAction::Agree(proposal) => report = self.agree(proposal, stepper)?,
            LockstepAction::Collect => self.collect(stepper)?,
        }
        self.progress.advance();
        Ok(report)
    }

    fn plan(&mut self, stepper: &mut Stepper) -> Result<(), DeviceError> {
        self.plan = stepper.plan(self.in_flight.is_empty())?.unwrap_or_default();
        let shape = self.plan.shape();
        let mode = stepper.graphs.dispatch(shape).mode;
        self.next = LockstepAction::Agree(Proposal {
            at: self.at,
            shape,
            mode,
            drafts: stepper.speculates(),
        });
        Ok(())
    }

    /// Only here are results given out. A rank that aborts in mid-step may have sent the others
    /// rubbish, and its coming to the next agreement shows that it did not.
    fn agree(&mut self, own: Proposal, stepper: &mut Stepper) -> Result<StepReport, DeviceError> {
        let mut table = own.table(stepper.executor.placement());
        self.collective.sum(&mut table)?;
        self.abort.check()?;
        let descriptor = agree(&table, self.at, &stepper.graphs)
            .map_err(|disagreement| DeviceError(disagreement.to_string()))?;

        let plan = mem::take(&mut self.plan);
        let launch = descriptor.map(|agreed| stepper.launch(&plan, agreed, self.at)).transpose()?;
        self.in_flight.extend(launch.map(|launch| launch.num_rows > 0));
        self.at.step += 1;
        self.staying = stepper.may_stay_in_flight(launch, any_drafts(&table));
        self.next = match launch {
            _ if self.in_flight.len() > self.staying => LockstepAction::Collect,
            Some(_) => LockstepAction::Plan,
            None => LockstepAction::Sleep,
        };
        Ok(stepper.report(launch))
    }

    fn collect(&mut self, stepper: &mut Stepper) -> Result<(), DeviceError> {
        let output = stepper.executor.collect()?;
        self.abort.check()?;
        if self.in_flight.pop_front().expect("a step is in flight") {
            stepper.commit(output);
        }
        self.next = if self.in_flight.len() > self.staying {
            LockstepAction::Collect
        } else {
            LockstepAction::Plan
        };
        stepper.sample_if_waiting()
    }
}
