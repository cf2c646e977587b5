//! The fake executor as one rank of a group.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use baton_core::{BatchExecutionDescriptor, Placement, StepOutput, StepPlan, TokenMask};
use baton_engine::{
    Collective, DeviceError, Engine, Executor, ExecutorInfo, JoinContext, MemoryPart, PageStore,
    STEPS_IN_FLIGHT_MAX, SleepLevel, StagedWeights,
};

use crate::Setup;
use crate::executor::FakeExecutor;

/// The part of a rank's executor that deals with the other ranks and with memory. Any call may block or fail.
pub trait RankDevice: Send + 'static {
    fn join(&mut self, context: &JoinContext) -> Result<Box<dyn Collective>, DeviceError>;

    /// May also spoil `output`, as an aborted exchange would.
    fn collect(&mut self, output: &mut StepOutput) -> Result<(), DeviceError>;

    fn leave(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    fn wake(&mut self, _part: MemoryPart) -> Result<(), DeviceError> {
        Ok(())
    }

    fn woken_bytes(&self) -> usize {
        0
    }
}

impl Setup {
    pub fn rank(&self, placement: Placement, device: impl RankDevice) -> Engine {
        let model = FakeExecutor::new(self, Box::new(|| Ok(())), mpsc::channel().0);
        let executor = Rank { placement, device, model, in_flight: None };
        self.engine_over(Box::new(executor)).expect("the set-up is valid")
    }
}

struct Rank<D> {
    placement: Placement,
    device: D,
    model: FakeExecutor,
    /// Whether each step has rows; present from `join` to `leave`.
    in_flight: Option<VecDeque<bool>>,
}

impl<D: RankDevice> Executor for Rank<D> {
    fn info(&self) -> &ExecutorInfo {
        self.model.info()
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        let in_flight = self.in_flight.as_mut().expect("a step outside an epoch");
        assert!(in_flight.len() < STEPS_IN_FLIGHT_MAX, "too many steps in flight");
        in_flight.push_back(!plan.rows.is_empty());
        if plan.rows.is_empty() { Ok(()) } else { self.model.forward(plan, descriptor) }
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        self.model.sample(masks)
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        let has_rows = self.in_flight.as_mut().and_then(VecDeque::pop_front);
        let mut output = match has_rows.expect("a step is in flight") {
            true => self.model.collect()?,
            false => StepOutput::default(),
        };
        self.device.collect(&mut output)?;
        Ok(output)
    }

    fn page_store(&self) -> Option<Arc<dyn PageStore>> {
        self.model.page_store()
    }

    fn is_reloadable(&self) -> bool {
        true
    }

    /// The fake model has no weights.
    fn replace_weights(&mut self, _: StagedWeights) -> Result<(), DeviceError> {
        Ok(())
    }

    fn sleep(&mut self, _: SleepLevel) -> Result<(), DeviceError> {
        self.model.wipe();
        Ok(())
    }

    fn wake(&mut self, part: MemoryPart) -> Result<(), DeviceError> {
        self.device.wake(part)
    }

    fn woken_bytes(&self) -> usize {
        self.device.woken_bytes()
    }

    fn placement(&self) -> Placement {
        self.placement
    }

    fn join(&mut self, context: &JoinContext) -> Result<Box<dyn Collective>, DeviceError> {
        assert_eq!(self.in_flight.replace(VecDeque::new()), None, "it joined twice");
        self.device.join(context)
    }

    /// Wipes the pages, so that a scheduler which still trusted them would give wrong tokens.
    fn leave(&mut self) -> Result<(), DeviceError> {
        assert!(self.in_flight.take().is_some(), "it left without having joined");
        self.model.wipe();
        self.device.leave()
    }
}
