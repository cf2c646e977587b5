//! An executor whose steps a check sees, and may change, before they run.

use baton_core::{BatchExecutionDescriptor, StepOutput, StepPlan, TokenMask};
use baton_engine::{DeviceError, Executor, ExecutorInfo};

pub(crate) struct Intercepted<E, F> {
    pub executor: E,
    pub before_step: F,
}

impl<E: Executor, F: FnMut(&mut StepPlan) + Send> Executor for Intercepted<E, F> {
    fn info(&self) -> &ExecutorInfo {
        self.executor.info()
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        let mut plan = plan.clone();
        (self.before_step)(&mut plan);
        self.executor.forward(&plan, descriptor)
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        self.executor.sample(masks)
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        self.executor.collect()
    }
}
